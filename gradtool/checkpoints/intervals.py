"""What happened between two checkpoints, for a run that saved no gradient.

Adam's second moment v is a saved history. After n steps more, (v_b - beta^n v_a) / (1 - beta^n) is the mean of g^2
over them, weighted toward the latest, and after clipping. That is linear, so each tensor's sum is enough.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradtool.checkpoints.checkpoint import Checkpoint
from gradtool.checkpoints.figures import SecondMoment
from gradtool.formats.header import Shape
from gradtool.layers.order import forward_order

SMALL_RUN_BYTES = 4 << 30  # of checkpoints, that a timeline or a page reads unasked
# How far a sum can be from beta^n times itself after n steps with no gradient: once, and for each step.
_ROUNDING = {"F64": (1e-12, 1e-15), "F32": (1e-6, 6e-8)}
_COARSE_ROUNDING = 0.02


class Change(NamedTuple):
    shape: Shape
    rms_gradient: float | None  # 0 if it is lost in the moment's rounding; None if there is no second moment
    relative_update: float | None  # the norm of the weights' change over the norm that they had


class Interval(NamedTuple):
    first_step: int
    last_step: int
    path: str  # of the later checkpoint
    tensors: dict[str, Change]  # in forward order

    @property
    def norm(self) -> float | None:
        """The joint L2 norm of the RMS gradients."""
        known = [
            (one.rms_gradient, one.shape) for one in self.tensors.values() if one.rms_gradient is not None
        ]
        return math.hypot(*(rms * math.sqrt(math.prod(shape)) for rms, shape in known)) if known else None


def interval_between(
    earlier: Checkpoint | None, later: Checkpoint, *, with_updates: bool = True
) -> Interval | None:
    """With no earlier one it is from the start, when the moments are 0 and the weights unknown."""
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
    if steps <= 0:  # it had no gradient at all, or the optimizer was started anew
        return 0.0 if steps == 0 and later.total == before else None
    kept = later.beta**steps
    gained = later.total - kept * before
    if not math.isfinite(gained):
        return gained if later.total == math.inf else math.nan
    once, each = _ROUNDING.get(later.dtype, (_COARSE_ROUNDING, 0))
    rounding = (once + each * steps) * kept * before
    if gained <= rounding:
        # In 16 bits the decay itself is rounded away, so nothing can be told from so little.
        return 0.0 if later.dtype in _ROUNDING and gained >= -rounding else None
    return math.sqrt(gained / (1 - kept) / max(math.prod(later.shape), 1))


def all_intervals(checkpoints: Sequence[Checkpoint]) -> list[Interval]:
    """One that cannot be read is bridged."""
    usable = [
        one for one in checkpoints if one.step is not None and not (one.is_abandoned or one.figures.damage)
    ]
    usable = list({checkpoint.step: checkpoint for checkpoint in usable}.values())
    found = map(interval_between, [None, *usable], usable)
    return [interval for interval in found if interval]
