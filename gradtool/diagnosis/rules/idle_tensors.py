"""Finds tensors that stopped learning while the rest of the model trains on.

`dead`: A tensor's gradient is all zero, unchanged or missing for at least the last `stalled_steps` rows. `tensor`
is the last such layer in forward order.

`vanishing`: A weight's mean gradient magnitude stays under `vanishing_magnitude` and under `vanishing_ratio`
of the largest weight's.

The last layer is named because the gradient stops there. If all weights are under `vanishing_magnitude`, that is
vanishing too. LoRA's A is judged only after it has had a gradient: it gets one through B, which starts at 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gradtool.checkpoints.intervals import Interval
from gradtool.diagnosis.events import Dead, Event, Vanishing
from gradtool.diagnosis.facts import RunFacts
from gradtool.layers.parts import is_adapter_input, layer_of
from gradtool.series import stretches
from gradtool.signals import Flags, Steps


class _IdlePeriod(NamedTuple):
    first_row: int
    last_row: int
    column: int  # the tensor to report
    others: tuple[str, ...]


def detect(facts: RunFacts) -> Iterator[Event]:
    until = facts.readings.failed_at
    interval = facts.readings.last_sound
    events = _from_checkpoints(facts, interval) if interval else _from_gradients(facts)
    return (event for event in events if (event.step or 0) < until)


def _from_checkpoints(facts: RunFacts, interval: Interval) -> Iterator[Event]:
    """Finds tensors that stopped learning from the checkpoints' second moments, when no gradients were recorded."""
    changes, limits = interval.tensors, facts.limits
    sizes = {
        name: change.rms_gradient
        for name, change in changes.items()
        if change.rms_gradient is not None and len(change.shape) > 1
    }
    if not (strongest := max(sizes.values(), default=0)):
        return
    span: dict[str, Any] = {"step": interval.first_step, "last_step": interval.last_step, "is_mean": True}
    still = {
        name
        for name, change in changes.items()
        if change.rms_gradient is None and change.relative_update == 0
    }
    # If more weights are unchanged than lack optimizer state, some are frozen, and there is no telling which.
    never = still if len(still) <= facts.readings.stateless else set()
    if dead := [name for name in reversed(changes) if sizes.get(name) == 0 or name in never]:
        yield Dead(tensor=dead[0], state="zero", others=tuple(dead[1:]), **span)
    threshold = min(limits.vanishing_magnitude, limits.vanishing_ratio * strongest)
    if too_small := [name for name in reversed(sizes) if 0 < sizes[name] < threshold]:
        yield Vanishing(
            tensor=too_small[0],
            magnitude=sizes[too_small[0]],
            strongest=strongest,
            others=tuple(too_small[1:]),
            **span,
        )


def _from_gradients(facts: RunFacts) -> Iterator[Event]:
    gradients, limits = facts.gradients(), facts.limits
    table, tensors = gradients.table, gradients.tensors
    # A step with no gradient at all says nothing of any one tensor.
    rows = np.flatnonzero(gradients.whole & (gradients.stored_norms > 0))
    if not len(rows):
        return

    def stale(column: int) -> Flags:
        # A scalar or two can repeat by chance. The first of the equal steps counts too.
        repeated = table.repeated[rows, column] & (math.prod(tensors.shapes[column]) > 2)
        return np.asarray((repeated | np.append(repeated[1:], False)) & (len(rows) >= limits.stalled_steps))

    def missing(column: int) -> Flags:
        absent = np.isnan(table.norms[rows, column])
        return np.asarray(absent & np.logical_or.accumulate(~absent))

    states = {"zero": lambda column: table.norms[rows, column] == -np.inf, "stale": stale, "missing": missing}
    periods = [
        (period, state) for state, flags in states.items() if (period := _longest_period(facts, rows, flags))
    ]
    if periods:
        period, state = max(periods, key=lambda pair: (pair[0].last_row, -pair[0].first_row))
        yield Dead(
            step=int(gradients.steps[period.first_row]),
            tensor=tensors.names[period.column],
            state=state,
            last_step=int(gradients.steps[period.last_row]),
            others=period.others,
        )
    yield from _vanishing(facts, rows)


def _vanishing(facts: RunFacts, rows: Steps) -> Iterator[Event]:
    gradients, limits = facts.gradients(), facts.limits
    sizes, tensors, drift = gradients.table.magnitudes, gradients.tensors, np.log10(facts.run.precision.drift)
    # A bias before a normalisation or a softmax has only rounding noise for a gradient, so weights decide.
    weights = tensors.is_weight | (not tensors.is_weight.any())
    strongest = np.fmax.reduce(sizes, axis=1, initial=-np.inf, where=weights) - drift
    tiny, ratio = math.log10(limits.vanishing_magnitude), math.log10(limits.vanishing_ratio)
    threshold = np.where(strongest < tiny, np.inf, np.minimum(tiny, ratio + strongest))
    # Far enough below the others, the absolute size does not matter: it may carry an unknown loss scale.
    threshold = (np.maximum(threshold, math.log10(limits.negligible_ratio) + strongest) + drift)[rows]

    def too_small(column: int) -> Flags:
        size = sizes[rows, column]
        return np.asarray((size > -np.inf) & (size < threshold) & weights[column])

    if period := _longest_period(facts, rows, too_small):
        yield Vanishing(
            step=int(gradients.steps[period.first_row]),
            tensor=tensors.names[period.column],
            magnitude=10 ** float(sizes[period.last_row, period.column] - drift[period.last_row]),
            strongest=10 ** float(strongest[period.last_row]),
            last_step=int(gradients.steps[period.last_row]),
            others=period.others,
        )


def _longest_period(facts: RunFacts, rows: Steps, flags_of: Callable[[int], Flags]) -> _IdlePeriod | None:
    """Returns the longest period, lasting to the run's end, in which some tensor is flagged as idle, or None."""
    names, shortest = facts.gradients().tensors.names, min(facts.limits.stalled_steps, len(rows))
    groups: dict[int, list[int]] = {}
    for column, name in enumerate(names):
        flags = flags_of(column)
        if not flags[-shortest:].all():
            continue
        start = stretches(flags)[-1].start
        if start > 1 or not is_adapter_input(name):
            groups.setdefault(start, []).append(column)
    if not groups:
        return None
    # Prefer a tensor that stopped in mid-run: one that never had a gradient is often unused on purpose.
    start = max(groups, key=lambda start: (start > 0, len(rows) - start))
    layer = layer_of(names[groups[start][-1]])
    column = next(column for column in groups[start] if layer_of(names[column]) == layer)
    others = sorted((other for group in groups.values() for other in group if other != column), reverse=True)
    return _IdlePeriod(int(rows[start]), int(rows[-1]), column, tuple(names[other] for other in others))
