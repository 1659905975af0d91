"""A loss that ends far above the best level that it had reached: the first witness of a divergence.

In a ruined fine-tune the norm often falls back while the loss stays up, and in a sound run the norm can rise
twentyfold. So the loss decides: 1.3, 6, 24, 17, 12, 9, 9, ... has diverged at its second row. A setback must
stand out from the run's noise, be large beside both the loss and the progress made, and last.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from gradtool.diagnosis.case import Case
from gradtool.diagnosis.events import CannotRun, Diverged, Doubt, Event, Lack
from gradtool.diagnosis.loss_curve import LossCurve
from gradtool.diagnosis.onset import diverged_at, rate_jump_row
from gradtool.diagnosis.progress import is_falling, last_level, level_of
from gradtool.diagnosis.setback import Setback, onset_of
from gradtool.series import median

# In standard errors: what each further sign of a divergence counts for, and what the loss must show in any case.
_SIGN = 1.25
_LEAST_SIGMAS = 1.25
_NEW_CYCLE = 3  # the rise of the rate
_HUGE = math.log(5)
_SUSPECT_SIGMAS = 2.0  # too few for a verdict, but too many for a clean bill


def detect(case: Case) -> Iterator[Event]:
    if not case.run.loss:
        raise CannotRun(Lack.LOSS)
    if not case.loss_shows_progress:
        raise CannotRun(Lack.PROGRESS)
    if len(case.loss) < 2:
        raise CannotRun(Lack.STEPS)
    curve = LossCurve(case)
    if event := _setback(case, curve) or _blow_up_to_no_end(case, curve):
        yield event


def _setback(case: Case, curve: LossCurve) -> Event | None:
    limits = case.limits

    def counts(setback: Setback) -> bool:
        if not curve.gave_back_much(setback):
            matters = curve.gave_back_some(setback) or curve.is_far_from_0(setback)
            return matters and setback.sigmas >= 2 * limits.noise_sigmas
        # A few rows of heavy-tailed noise can be far out.
        return setback.sigmas >= (
            _LEAST_SIGMAS if setback.final.size >= limits.lasting_steps else limits.noise_sigmas
        )

    def is_long(setback: Setback) -> bool:
        return curve.is_long_from(setback.final.start, setback)

    def weight(setback: Setback) -> tuple[bool, bool, float]:
        """The surest speaks for them all, unless it is only the brief or the mild part of one that is plain."""
        is_sure = setback.sigmas >= limits.noise_sigmas
        return is_sure and is_long(setback), is_sure and curve.is_large(setback), setback.sigmas

    if not (found := list(filter(counts, curve.setbacks))):
        return None
    setback = max(found, key=weight)
    alike = (
        other
        for other in found
        if other.final.start == setback.final.start
        and other.sigmas >= min(setback.sigmas / 2, setback.sigmas)
    )
    row = onset_of(curve.values, min(alike, key=lambda other: other.best.value), limits.window)
    step = int(case.loss.steps[row])
    before, after = (level_of(case.loss.values, start, start + size).value for _, start, size in setback[:2])
    upsets = _norm_spiked(case, step) + _norm_collapsed(case, step) + curve.overshot(row, setback)
    upsets += (rate_jump_row(case, step) is not None) + curve.ends_at_chance() + (case.death is not None)
    # A loss that is flat wanders up as readily as down. One that has been falling does not.
    had_learned = (
        curve.progress_before(setback) >= max(setback.height / 2, curve.mild / 2) and setback.best.size > 2
    )
    stayed_away = curve.never_came_back(row) * (1 + (setback.height >= _HUGE))
    sigmas = setback.sigmas + _SIGN * (upsets + had_learned + stayed_away)
    if sigmas < limits.noise_sigmas:
        is_suspect = setback.sigmas >= _SUSPECT_SIGMAS and curve.is_large(setback) and is_long(setback)
        return Doubt(doubt="noisy_rise", step=step, before=before, after=after) if is_suspect else None
    if not (is_long(setback) and curve.is_long_from(row, setback)) or curve.may_pass(row, setback):
        return Doubt(doubt="late_rise", step=step, before=before, after=after)
    is_below_start = curve.progress_before(setback) > setback.height + curve.mild
    if _is_new_cycle(case, step) and (is_below_start or is_falling(case.loss.values[row:], limits)):
        return Doubt(doubt="new_cycle", step=step, before=before, after=after)
    # A change of data or of objective can raise the loss mildly, but does not come in a run's first rows.
    lost_progress = curve.gave_back_some(setback) and curve.progress_before(setback) >= curve.mild
    is_explained = upsets or row < limits.window / 2 or lost_progress or _norm_ran_away(case, step)
    if not (curve.is_large(setback) or is_explained):
        return Doubt(doubt="mild_rise", step=step, before=before, after=after)
    if earlier := _earlier_setback(case, step):
        return diverged_at(case, earlier.step, "loss", earlier.loss_before)
    return diverged_at(case, _as_the_norm_shows(case, step), "loss", before)


def _earlier_setback(case: Case, step: int) -> Diverged | None:
    """A run can fall back to guessing, and blow up only later. It died the first time."""
    run = case.run
    before = Case(
        replace(run, loss=case.loss.before(step), norm=run.norm and run.norm.before(step)), case.limits
    )
    event = _setback(before, LossCurve(before)) if len(before.loss) >= case.limits.window else None
    return event if isinstance(event, Diverged) else None


def _blow_up_to_no_end(case: Case, curve: LossCurve) -> Event | None:
    """A model that is ruined before it has learned anything has no progress to lose."""
    rows, losses = curve.fruitless_rows(), case.loss.values
    if len(rows) >= case.limits.lasting_steps and rows[0]:
        step = int(case.loss.steps[rows[0]])
        if curve.ends_at_chance() or _norm_collapsed(case, step):
            return replace(diverged_at(case, step, "loss"), never_learned=True)
    if (row := curve.began_badly() or curve.blew_up_in_vain()) is None:
        return None
    return Doubt(doubt="bad_start", step=int(case.loss.steps[row]), before=losses[0], after=losses.max())


def _is_new_cycle(case: Case, step: int) -> bool:
    """Whether the rate went back up there to where it had been before, as in a warm restart or a second stage."""
    lr, reach = case.run.lr, case.limits.lasting_steps
    if not lr or (row := lr.row_at(step)) <= reach:
        return False
    around = lr.values[row - reach : row + reach]
    lowest = int(around.argmin())
    return bool(_NEW_CYCLE * around[lowest] < around[lowest:].max() <= 1.05 * lr.values[: row - reach].max())


def _norm_spiked(case: Case, step: int) -> bool:
    norms, limits = case.norm.values, case.limits
    start = max(case.norm.row_at(step) - 1, 1)
    before = norms[:start][-limits.window :]
    peak = norms[start : start + limits.lasting_steps + 1].max(initial=0)
    return len(before) > 0 and bool(peak > max(limits.spike_factor * median(before), 2 * before.max()))


def _norm_ran_away(case: Case, step: int) -> bool:
    norms, row = case.norm.values, case.norm.row_at(step)
    if not 0 < row < len(norms):
        return False
    return bool(last_level(norms[row:]) > case.limits.runaway_factor * median(norms[:row]))


def _norm_collapsed(case: Case, step: int) -> bool:
    """A sound model with a higher loss has larger gradients. One whose units have died has smaller ones."""
    norms, limits, row = case.norm.values, case.limits, case.norm.row_at(step)
    if not 0 < row < len(norms):
        return False
    # The norm of a run's first steps is often several times that of the later ones.
    factor = limits.spike_factor ** (1 if row >= limits.min_history else 2)
    return bool(last_level(norms[row:]) * factor < median(norms[:row][-limits.min_history :]))


def _as_the_norm_shows(case: Case, step: int) -> int:
    """The update that does the damage comes before the loss that shows it, and its norm often stands out."""
    norm, limits = case.norm, case.limits
    row = first = norm.row_at(step)
    if row < limits.min_history:
        return step
    bar = limits.spike_factor * median(norm.values[:row][-limits.window :])
    while first > max(row - limits.lasting_steps, 1) and norm.values[first - 1] > bar:
        first -= 1
    return step if first == row else int(norm.steps[first])
