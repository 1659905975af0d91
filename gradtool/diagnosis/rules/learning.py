"""Checks that the run is learning.

`healthy`: The training loss fell, or the reward rose, by `least_fall` and by `learning_sigmas` standard errors.
Overfitting is not seen, nor is damage from before the first row.

`too_short`: There are under `min_history` rows.

`flat`: The loss has not fallen, but still might.

`unbounded`: The loss falls without bound below 0.

`collapsed_norm`: The norm fell by `collapse_factor`, and the loss settled far from 0.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradtool.diagnosis.curve import Curve, logged_median
from gradtool.diagnosis.events import Doubt, Event, Healthy
from gradtool.diagnosis.facts import RunFacts
from gradtool.diagnosis.thresholds import Thresholds


def detect(facts: RunFacts) -> Iterator[Event]:
    curve, limits, norm = facts.curve, facts.limits, facts.run.norm
    if curve is None:
        return
    values = curve.signal.values
    first, last = float(values[0]), curve.logged(curve.end)
    # One steep drop after the first row, and none later, may be a model that collapsed at once.
    drops_at_once = len(curve) > limits.window and first > limits.spike_factor * values[1] > 0
    if len(curve) < limits.min_history:
        yield Doubt(doubt="too_short", before=first, after=last)
    elif not curve.has_fallen() or (drops_at_once and not curve.has_fallen(1, at_all=True)):
        yield Doubt(doubt="flat", before=first, after=last)
    elif (row := _unrecovered_jump(curve, limits)) is not None:
        yield Doubt(
            doubt="mild_rise", step=int(curve.signal.steps[row]), before=float(values[row - 1]), after=last
        )
    else:
        yield from _false_falls(facts, curve, first, last) if curve.name == "loss" else ()
        yield Healthy(
            witness=curve.name,
            first_loss=first,
            final_loss=last,
            final_rows=curve.end.stop - curve.end.start,
            skipped_steps=int((~np.isfinite(norm.values)).sum()) if norm else 0,
        )


def _unrecovered_jump(curve: Curve, limits: Thresholds) -> int | None:
    """Returns the row where the loss jumped, if it has fallen only from there, and ends worse than its first row.

    A first row is no fair baseline after a smooth climb, which is how a running average fills.
    """
    jumps = np.flatnonzero(np.diff(curve.values[: curve.values.argmax() + 1]) >= limits.large_rise)
    is_still_up = curve.end.value - curve.values[0] > limits.unrecovered_share * (
        curve.values.max() - curve.values[0]
    )
    return int(jumps[0]) + 1 if len(jumps) and is_still_up else None


def _false_falls(facts: RunFacts, curve: Curve, first: float, last: float) -> Iterator[Doubt]:
    """Yields doubts about a loss that fell without learning: it has the wrong sign, or the units have died."""
    limits, norms = facts.limits, facts.norm.values
    if last < -limits.unbounded_factor * max(abs(first), 1) and curve.has_fallen(len(curve) // 2):
        yield Doubt(doubt="unbounded", before=first, after=last)
    elif len(norms) and last > limits.unconverged_loss and curve.has_settled():
        final = logged_median(norms[-curve.span :])
        if limits.collapse_factor * final < norms[0]:
            step = int(curve.signal.steps[0])
            yield Doubt(doubt="collapsed_norm", step=step, before=float(norms[0]), after=final)
