"""Detects a divergence from the loss, or from the reward in reinforcement learning.

`diverged`: The loss rose at `step`, or the reward fell, and never recovered. Its rolling median must end
`noise_sigmas` standard errors and `loss_factor` times above its best, undo `lost_share` of the progress, and stay
up for `lasting_steps` rows. A loss that is meant to rise, as in a curriculum, looks the same.

`late_rise`: The loss rose too recently to judge.

`mild_rise`: The loss rose for good by less than `loss_factor`, or jumped and is still above its first value.

`new_cycle`: The loss rose at a warm restart.

So 1.3, 6, 24, 17, 12, 9, 9... diverged at its second row. A steep rise needs only two rows, or one if NaN follows.
A run that blows up in its first `window` rows has no progress to undo, and has diverged if it never learns
afterwards. The gradient norm is not consulted: it often falls back in a ruined fine-tune, and can rise twentyfold
in a healthy run.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from gradtool.diagnosis.curve import Curve, Rise
from gradtool.diagnosis.events import CannotRun, Doubt, Event, SkipReason
from gradtool.diagnosis.facts import RunFacts, begins_at_the_start
from gradtool.diagnosis.onset import diverged_at
from gradtool.series import median, stretches
from gradtool.signals import Floats


def detect(facts: RunFacts) -> Iterator[Event]:
    curve = facts.curve
    if curve is None:
        raise CannotRun(SkipReason.PROGRESS if len(facts.loss) else SkipReason.LOSS)
    if curve.name == "loss" and facts.run.logging.has_moving_target and facts.nonfinite_from is None:
        raise CannotRun(SkipReason.PROGRESS)
    if len(curve) < 2:
        raise CannotRun(SkipReason.STEPS)
    if (row := _early_blowup(facts, curve)) is not None:
        yield diverged_at(facts, int(curve.signal.steps[row]), curve.name, never_learned=True)
    for rise in _rises_to_the_end(facts, curve):
        if rise and curve.is_setback(rise) and (event := _classify(facts, curve, rise)):
            yield event
            return


def _rises_to_the_end(facts: RunFacts, curve: Curve) -> Iterator[Rise | None]:
    """Yields candidate rises from the best level to the end of the curve, the most reliable first."""
    limits, end = facts.limits, curve.last(curve.span)
    yield curve.rise_to(end)
    # After a significant blow-up, an end that is still high needs only half as many standard errors.
    peak = curve.highest_rise
    if peak and peak.height >= math.log(limits.spike_factor) and curve.span >= limits.stalled_steps:
        error = math.hypot(curve.error(peak.best.stop - peak.best.start), curve.error(curve.span))
        if end.value - peak.best.value >= max(limits.large_rise, limits.noise_sigmas / 2 * error):
            yield Rise(peak.best, end)
    # Shorter windows show a rise that is too recent to move the rolling median.
    yield from (curve.rise_to(curve.last(rows)) for rows in (limits.lasting_steps, 1) if rows < curve.span)


def _classify(facts: RunFacts, curve: Curve, rise: Rise) -> Event | None:
    """Classifies a rise as a divergence or as inconclusive. Returns None if ordinary variation explains it."""
    limits, row = facts.limits, curve.onset_of(rise)
    step, since = int(curve.signal.steps[row]), curve.values[row:] - rise.best.value
    ends_in_nan, is_steep = facts.nonfinite_from is not None, rise.height >= math.log(limits.spike_factor)
    is_large, has_recovered_before = (
        _is_large(facts, curve, rise, since),
        _has_recovered_before(curve, rise, row),
    )
    is_lasting = len(since) >= (1 if ends_in_nan else 2 if is_steep else limits.lasting_steps)
    if not is_steep and (
        has_recovered_before or len(since) < (limits.stalled_steps if is_large else limits.lasting_steps)
    ):
        return None
    if not is_large and rise.best.stop - rise.best.start < curve.span:  # the first rows may have been easy
        return None
    is_recent = len(since) < max(limits.level_share * len(curve), 2 * limits.lasting_steps)
    has_levelled_off = len(since) > limits.window and not curve.has_fallen(row + len(since) // 2)
    is_coming_down = is_recent and since[-1] < since.max() / 2 and not (ends_in_nan or has_levelled_off)
    if has_recovered_before or is_coming_down or not is_lasting:
        doubt = "late_rise"
    elif _is_new_cycle(facts, step):
        doubt = "new_cycle"
    elif not is_large:
        doubt = "mild_rise"
    else:
        return diverged_at(
            facts,
            _with_norm_spike(facts, step),
            curve.name,
            levels=(curve.logged(rise.best), curve.logged(rise.later)),
        )
    return Doubt(doubt=doubt, step=step, before=curve.logged(rise.best), after=curve.logged(rise.later))


def _is_large(facts: RunFacts, curve: Curve, rise: Rise, since: Floats) -> bool:
    """Whether the loss rose by `loss_factor`, at the end or in an overshoot, or lost all that it had gained."""
    limits, best = facts.limits, rise.best
    if rise.height >= limits.large_rise or not begins_at_the_start(curve.signal.steps):
        return rise.height >= limits.large_rise
    if since[: limits.window].max() >= max(
        limits.large_rise, rise.height + limits.noise_sigmas * curve.noise
    ):
        return True
    learned = curve.level(0, curve.span).value - best.value
    has_learned = learned > limits.learning_sigmas * math.sqrt(2) * float(curve.error(curve.span))
    return has_learned and best.start >= curve.span and rise.height >= limits.all_progress_share * learned


def _has_recovered_before(curve: Curve, rise: Rise, row: int) -> bool:
    """Whether the run has already recovered from a rise that was as high and as long."""
    earlier = curve.values[:row]
    arrived = int(np.argmax(earlier <= rise.best.value + rise.height / 2))
    spans = stretches(earlier > rise.best.value + rise.height / 2)
    return any(
        arrived < span.start
        and span.stop < row
        and len(span) >= len(curve) - row
        and earlier[span].max() >= rise.later.value
        for span in spans
    )


def _is_new_cycle(facts: RunFacts, step: int) -> bool:
    """Whether the learning rate went back up at `step` to a level it had before, as in a warm restart."""
    lr, reach = facts.run.lr, facts.limits.lasting_steps
    if not lr or (row := lr.row_at(step)) <= reach:
        return False
    around = lr.values[row - reach : row + reach]
    lowest = int(around.argmin())
    return bool(
        facts.limits.spike_factor * around[lowest] < around[lowest:].max() <= lr.values[: row - reach].max()
    )


def _with_norm_spike(facts: RunFacts, step: int) -> int:
    """Moves the onset back to a norm spike just before it: the bad update precedes the loss that shows it."""
    norm, limits = facts.norm, facts.limits
    row = first = norm.row_at(step)
    if row < limits.min_history:
        return step
    threshold = limits.spike_factor * median(norm.values[:row][-limits.window :])
    while first > max(row - limits.lasting_steps, 1) and norm.values[first - 1] > threshold:
        first -= 1
    return step if first == row else int(norm.steps[first])


def _early_blowup(facts: RunFacts, curve: Curve) -> int | None:
    """Returns the onset row of a blow-up in the first `window` rows, if the run never learned afterwards."""
    limits = facts.limits
    threshold = max(math.log(limits.spike_factor), limits.noise_sigmas * curve.noise)
    high = np.flatnonzero(curve.values[: limits.window] > curve.values[0] + threshold)
    if len(high) < limits.stalled_steps or not begins_at_the_start(curve.signal.steps):
        return None
    if curve.values[0] - curve.rolling[0].min() > limits.large_rise / 2 or len(curve) < 2 * limits.window:
        return None
    # If the loss is still falling, the low first row came from a running average that was not yet full.
    if curve.has_fallen(len(curve) // 2):
        return None
    return int(np.argmax(curve.values > curve.values[0] + threshold / 2))
