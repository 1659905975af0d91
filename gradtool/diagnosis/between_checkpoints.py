"""The layers of a run that saved no gradient, from the one or two checkpoints around the step that matters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradtool.checkpoints.choice import Assessment, resume_point
from gradtool.checkpoints.intervals import Interval, interval_between
from gradtool.diagnosis.case import Case
from gradtool.diagnosis.checkpoints import are_placed
from gradtool.diagnosis.events import Dead, Diverged, Event, Vanishing
from gradtool.layers.parts import layer_of

_MOST_LAYERS = 3
_LEAST_RISE = 1.5


def with_layers(case: Case, cause: Diverged, assessments: Sequence[Assessment]) -> Diverged:
    """Those whose mean gradient rose most over the onset, or else whose weights moved most."""
    before = resume_point(assessments)
    after = next(
        (one for one in case.run.checkpoints if (one.step or 0) >= cause.step and not one.is_abandoned), None
    )
    if before is None or after is None or not are_placed(case):
        return cause
    usual, across = interval_between(None, before), interval_between(before, after, with_updates=False)
    rises = _rises(usual, across, case.limits.runaway_factor) if usual and across else {}
    witness = "gradients"
    if not rises and (across := interval_between(before, after)):
        witness = "weights"
        # A vector that begins near 0 moves by large shares of itself for nothing.
        updates = {name: one.relative_update for name, one in across.tensors.items() if len(one.shape) > 1}
        rises = {name: update for name, update in updates.items() if update and math.isfinite(update)}
    if not rises or across is None:
        return cause
    names = sorted(rises, key=lambda name: -rises[name])
    layers = tuple(dict.fromkeys(map(layer_of, names)))[:_MOST_LAYERS]
    interval = (across.first_step, across.last_step)
    return replace(cause, tensor=names[0], layers=layers, layers_interval=interval, layers_witness=witness)


def _rises(usual: Interval, across: Interval, floor: float) -> dict[str, float]:
    before = {name: one.rms_gradient for name, one in usual.tensors.items() if one.rms_gradient}
    if not before:
        return {}
    # A tensor with next to no gradient moves by large factors for nothing.
    least = sorted(before.values())[len(before) // 2] / floor
    rises = {
        name: (one.rms_gradient or 0) / max(before[name], least)
        for name, one in across.tensors.items()
        if name in before
    }
    return {name: rise for name, rise in rises.items() if _LEAST_RISE < rise < math.inf}


def idle_findings(case: Case, assessments: Sequence[Assessment]) -> Iterator[Event] | None:
    """Over the last interval that is safe. None if there are no second moments to judge by."""
    last = resume_point(assessments)
    if last is None or not last.figures.moments:
        return None
    earlier = last.earlier if last.earlier and last.earlier.figures.moments else None
    stateless = len(last.figures.stateless)
    interval = interval_between(earlier, last, with_updates=stateless > 0)
    return None if interval is None else _idle(case, interval, stateless)


def _idle(case: Case, interval: Interval, stateless: int) -> Iterator[Event]:
    # A bias before a normalisation or a softmax has only rounding noise for a gradient, so matrices decide.
    sizes = {
        name: one.rms_gradient
        for name, one in interval.tensors.items()
        if one.rms_gradient is not None and len(one.shape) > 1
    }
    strongest = max(sizes.values(), default=0)
    if not strongest:
        return
    step, last_step = interval.first_step, interval.last_step
    # The last in forward order is where the gradient stops.
    still = [
        name
        for name, one in interval.tensors.items()
        if one.rms_gradient is None and one.relative_update == 0
    ]
    # If more stood still than the optimizer is waiting for, some are frozen, and there is no telling which.
    never = set(still) if len(still) <= stateless else set()
    if dead := [name for name in interval.tensors if sizes.get(name) == 0 or name in never][::-1]:
        yield Dead(
            step=step, tensor=dead[0], state="zero", last_step=last_step, others=tuple(dead[1:]), is_mean=True
        )
    bar = min(case.limits.vanishing_magnitude, case.limits.vanishing_ratio * strongest)
    if faint := [name for name, size in sizes.items() if 0 < size < bar][::-1]:
        yield Vanishing(
            step=step,
            tensor=faint[0],
            magnitude=sizes[faint[0]],
            strongest=strongest,
            last_step=last_step,
            others=tuple(faint[1:]),
            is_mean=True,
        )
