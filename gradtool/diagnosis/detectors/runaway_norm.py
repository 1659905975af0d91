"""A gradient norm that leapt and left the run disturbed to its end. It judges only where there is no loss.

The norm is a poor witness: it rises in sound runs too, as a model leaves a plateau, and falls again in ruined
ones, as units die. So a rise counts only if it is sudden, huge or still climbing, and afterwards more zeros or a
norm that is shared out differently count as disturbed too.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradtool.diagnosis.case import Case
from gradtool.diagnosis.events import CannotRun, Diverged, Doubt, Event, Lack
from gradtool.diagnosis.onset import diverged_at
from gradtool.diagnosis.rise import Rise
from gradtool.runs.spikes import baselines_at, spikes_in
from gradtool.series import median
from gradtool.signals import Signal

_MOST_RISES = 40
_BASELINES_SAMPLED = 400


def detect(case: Case) -> Iterator[Event]:
    if not case.run.norm:
        raise CannotRun(Lack.NORM)
    norm = case.norm if case.death is None else case.norm.before(case.death)
    unwatched_from = _unwatched_from(case, norm)
    if unwatched_from >= len(norm) or not case.loss_shows_progress:
        return
    # Between dumps that are far apart the peak may pass unseen, so lesser rises are looked at too.
    rows, factors = spikes_in(norm.values, case.limits.spike_factor**0.5, case.limits.window)
    largest = rows[np.argsort(-factors, kind="stable")]
    for row in sorted(largest[largest >= unwatched_from][:_MOST_RISES].tolist()):
        rise = Rise(case, norm, row)
        if rise.stands_out() and rise.has_lasted() and rise.is_violent():
            event = diverged_at(case, rise.onset(), "grad_norm")
            if _may_be_sound(case, event):
                yield Doubt(
                    doubt="norm_rise", step=event.step, before=event.norm_before, after=event.final_norm
                )
            else:
                yield event
            return
    if (step := _crept_from(case, norm, unwatched_from) or _leapt_into_nan(case, norm)) is not None:
        yield diverged_at(case, step, "grad_norm")


def _may_be_sound(case: Case, event: Diverged) -> bool:
    """With no NaN and no dying units to confirm it, a rise proves little if it is mild, or to norms seen before."""
    if case.death is not None or event.final_zeros is not None:
        return False
    peak, seen = event.peak_norm or 0, case.norm.before(event.step).values.max(initial=0)
    factor = case.limits.runaway_factor if case.run.gradients is None else 0
    return bool(peak < max(factor * (event.norm_before or 0), 2 * seen))


def _unwatched_from(case: Case, norm: Signal) -> int:
    """The first row of the norm that the loss does not cover."""
    loss, limits = case.loss, case.limits
    if len(loss) < min(limits.min_history + limits.lasting_steps, len(norm) - 1) or not len(loss):
        return 0
    gap = int(np.diff(loss.steps).max(initial=1))
    return norm.row_at(loss.steps[-1] + 1) if norm and norm.steps[-1] > loss.steps[-1] + gap else len(norm)


def _crept_from(case: Case, norm: Signal, first_row: int) -> int | None:
    """A rise so slow that the moving baseline kept up with it."""
    limits = case.limits
    rows = np.unique(
        np.linspace(max(first_row, limits.min_history), len(norm), _BASELINES_SAMPLED).astype(int)
    )
    if len(norm) < rows[0] + limits.lasting_steps:
        return None
    lowest = baselines_at(norm.values, rows, limits.window).level.min()
    needed = limits.creep_factor if case.death is None else limits.creep_factor**0.5
    if median(norm.values[-limits.lasting_steps :]) < needed * lowest:
        return None
    calm = np.flatnonzero(norm.values <= limits.spike_factor * lowest)
    return int(norm.steps[min(calm.max(initial=0) + 1, len(norm) - 1)])


def _leapt_into_nan(case: Case, norm: Signal) -> int | None:
    """A fault in backward leaves the layers after it as they were. A blow-up has raised them all."""
    gradients, limits = case.run.gradients, case.limits
    if gradients is None or case.death not in gradients.steps or not norm:
        return None
    row = gradients.row_at(case.death or 0)
    norms = case.tensor_norms(row)
    rise = median(np.where(gradients.table.spoiled[row], np.nan, norms) / case.usual_tensor_norms(row))
    is_huge = np.sqrt(np.nansum(np.square(norms))) > limits.runaway_factor * median(
        norm.values[-limits.window :]
    )
    return case.death if is_huge and limits.spike_factor < rise < np.inf else None
