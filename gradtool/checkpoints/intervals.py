"""Estimates the gradients and updates between two checkpoints, for a run that saved no gradients.

Adam's second moment v is a moving average of g^2. After n more steps, (v_b - beta^n v_a) / (1 - beta^n) is the mean
of g^2 over those steps, after clipping and weighted toward the latest. The formula is linear, so each tensor's sum
is enough.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradtool.checkpoints.checkpoint import Checkpoint
from gradtool.checkpoints.scan import SecondMoment
from gradtool.formats.header import Shape
from gradtool.layers.order import forward_order

SMALL_RUN_BYTES = 4 << 30  # a timeline or page reads all checkpoints by default up to this size
# The relative rounding error of a moment's sum, by dtype: a fixed part, and a part for each step.
_ROUNDING = {"F64": (1e-12, 1e-15), "F32": (1e-6, 6e-8)}
_COARSE_ROUNDING = 0.02


class Change(NamedTuple):
    """One tensor's gradient and update over an interval."""

    shape: Shape
    rms_gradient: float | None  # 0 if below the moment's rounding error; None without a second moment
    relative_update: float | None  # the norm of the weight's change over its earlier norm


class Interval(NamedTuple):
    """The steps between two checkpoints."""

    first_step: int
    last_step: int
    path: str  # of the later checkpoint
    tensors: dict[str, Change]  # in forward order

    @property
    def norm(self) -> float | None:
        """The joint L2 norm of the RMS gradients."""
        known = [
            (change.rms_gradient, change.shape)
            for change in self.tensors.values()
            if change.rms_gradient is not None
        ]
        return math.hypot(*(rms * math.sqrt(math.prod(shape)) for rms, shape in known)) if known else None


def interval_between(
    earlier: Checkpoint | None, later: Checkpoint, *, with_updates: bool = True
) -> Interval | None:
    """The changes between two checkpoints. With no `earlier`, the moments start at 0 and the updates are unknown."""
    if later.figures.damage or (earlier and earlier.figures.damage):
        return None
    updates = later.updates_since(earlier) if earlier and with_updates else {}
    changes = {name: Change(shape, None, update) for name, (shape, update) in updates.items()}
    # A distributed checkpoint has `model.` before its weights' names, but not before its moments'.
    by_ending = {name.partition(".")[2]: name for name in updates} | {name: name for name in updates}
    before = earlier.figures.moments if earlier else {}
    for key, fields in later.figures.moments.items():
        moment = SecondMoment._make(fields)
        if earlier and not before:
            break
        rms = _rms_gradient(SecondMoment._make(before[key]) if key in before else None, moment)
        name = by_ending.get(moment.name, moment.name)
        changes[name] = Change(moment.shape, rms, updates[name][1] if name in updates else None)
    tensors = {name: changes[name] for name in forward_order(list(changes))}
    return (
        Interval((earlier and earlier.step) or 0, later.step or 0, later.path, tensors) if tensors else None
    )


def _rms_gradient(earlier: SecondMoment | None, later: SecondMoment) -> float | None:
    steps, before = later.steps - (earlier.steps if earlier else 0), earlier.total if earlier else 0.0
    if steps <= 0:  # the parameter had no gradient, or the optimizer was reset
        return 0.0 if steps == 0 and later.total == before else None
    kept = later.beta**steps
    gained = later.total - kept * before
    if not math.isfinite(gained):
        return gained if later.total == math.inf else math.nan
    once, each = _ROUNDING.get(later.dtype, (_COARSE_ROUNDING, 0))
    rounding = (once + each * steps) * kept * before
    if gained <= rounding:
        # In 16 bits the decay itself is rounded away, so a gain this small says nothing.
        return 0.0 if later.dtype in _ROUNDING and gained >= -rounding else None
    return math.sqrt(gained / (1 - kept) / max(math.prod(later.shape), 1))


def all_intervals(checkpoints: Sequence[Checkpoint]) -> list[Interval]:
    """The intervals between consecutive checkpoints, skipping those that are damaged or abandoned."""
    by_step = {
        checkpoint.step: checkpoint
        for checkpoint in checkpoints
        if checkpoint.step is not None and not (checkpoint.is_abandoned or checkpoint.figures.damage)
    }
    usable = list(by_step.values())
    found = map(interval_between, [None, *usable], usable)
    return [interval for interval in found if interval]
