"""What one pass over a checkpoint tells: its bad values, their sizes, and what its optimizer remembers."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gradtool.checkpoints.values import SECOND_MOMENT, Values, values_of, zero_tail
from gradtool.dumps.dump import Dump
from gradtool.dumps.roles import Role, is_buffer, is_optimizer_state
from gradtool.dumps.saved_state import SavedState
from gradtool.dumps.slots import slots_of
from gradtool.dumps.source import Source
from gradtool.errors import FileError, UnreadableError
from gradtool.execution.context import Context
from gradtool.formats.header import Shape
from gradtool.storage.freshness import Fingerprint
from gradtool.summary import Summary

_PARAMETER = re.compile(r"(weight|bias|kernel)(_[a-z]\w*)?$")
_MASTER_WEIGHTS = re.compile(r"fp32_(flat_)?groups|\.(fp32_)?param(\.|$)")  # DeepSpeed's and Megatron's
_LOST_SHARE = 0.01  # of a second moment, that is 0 where the first is not

# The kinds of tensors whose largest magnitudes are compared.
MATRICES, OTHER_WEIGHTS, MASTER_WEIGHTS = "weight matrices", "weights", "master weights"
_GRADIENTS = "moments' gradients"

Largest = tuple[float, str]  # a magnitude, and the tensor that holds it
_States = dict[tuple[str, str], dict[str, Values]]  # each parameter's state, by kind


class SecondMoment(NamedTuple):
    name: str  # of its parameter, or its own number if that is not certain
    shape: Shape
    dtype: str
    total: float  # of its entries
    steps: int  # that it has been updated
    beta: float


class Figures(NamedTuple):
    """Of one file, or of a checkpoint's files together. It is made of plain values, for the cache."""

    damage: str | None = None  # why it cannot be read
    weights: tuple[str, ...] = ()  # these three name the tensors that hold NaN or Inf
    buffers: tuple[str, ...] = ()
    optimizer: tuple[str, ...] = ()
    underflowed: tuple[str, ...] = ()  # second moments that have lost their small entries
    negative: tuple[str, ...] = ()  # second moments with an entry below 0
    torn: tuple[str, ...] = ()  # weight matrices that are 0 from the middle of a row on
    read: tuple[str, ...] = ()  # the roles that it holds
    unread: tuple[str, ...] = ()  # what may hold tensors, and could not be read
    stateless: tuple[str, ...] = ()  # the numbers of parameters that never got a gradient
    moments: Mapping[str, tuple[object, ...]] = {}  # SecondMoments, by their optimizer and number
    largest: Mapping[str, Largest] = {}  # by the kind of tensor
    zero_tails: Mapping[str, int] = {}  # how many zeros a weight or second moment ends in, if any
    flaw: str = ""  # what an assessment found missing, implausible or of a later step

    @property
    def spoiled(self) -> tuple[str, ...]:
        return self.weights or self.buffers or self.optimizer or self.underflowed


def together(parts: Sequence[Figures]) -> Figures:
    lists = [field for field, default in Figures._field_defaults.items() if default == ()]
    joined: dict[str, Any] = {field: sum((getattr(part, field) for part in parts), ()) for field in lists}
    # Ranks that were not joined each number or name their own pieces alike.
    moments = [part.moments for part in parts if part.moments]
    return Figures(
        next((part.damage for part in parts if part.damage), None),
        moments=moments[0] if len(moments) == 1 else {},
        largest=dict(sorted(pair for part in parts for pair in part.largest.items())),
        zero_tails=sum((Counter(part.zero_tails) for part in parts), Counter()),
        **joined,
    )


def measured(context: Context, source: Source, role: Role) -> tuple[Figures, Fingerprint | None]:
    """`role` is that of the tensors whose names tell none."""
    try:
        dump, tensors = values_of(context, source)
        return _figures(dump, tensors, role), dump.fingerprint
    except UnreadableError:  # which says nothing about the checkpoint
        raise
    except FileError as error:
        where = "" if error.path == source.root else f"{os.path.basename(error.path)}: "
        return Figures(where + error.cause.partition("; --salvage")[0]), None


def _figures(dump: Dump, tensors: list[Values], role: Role) -> Figures:
    parts: dict[str, list[Values]] = {}
    for one in tensors:
        if part := _part_of(one, dump, role):
            parts.setdefault(part, []).append(one)
    weights, buffers, optimizer = (parts.get(part, []) for part in ("weights", "buffers", "optimizer"))
    trained, held = _floats(weights), _floats(optimizer)
    # Beside tensors that are named as parameters, any other may be a mask, a queue or a counter.
    parameters = [one for one in trained if _PARAMETER.search(one.name)] or trained
    second_moments = [one for one in held if SECOND_MOMENT.search(one.name)]
    tails = {one.name: tail for one in (*parameters, *second_moments) if (tail := zero_tail(one))}
    figures = Figures(
        weights=_spoiled(weights),
        buffers=_spoiled(buffers),
        optimizer=_spoiled(optimizer),
        negative=tuple(one.name for one in second_moments if one.negative),
        torn=tuple(one.name for one in parameters if _is_torn(one, tails.get(one.name, 0))),
        read=tuple(parts),
        largest=dict(sorted(_sizes(trained, held))),
        zero_tails=tails,
    )
    if not (state := dump.state):
        return figures
    states: _States = {}
    for one in tensors:
        if moment := state.moments.get(one.name):
            states.setdefault((moment.optimizer, moment.key), {})[moment.kind] = one
    return figures._replace(
        underflowed=tuple(kinds["exp_avg_sq"].name for kinds in states.values() if _has_underflowed(kinds)),
        stateless=tuple(slot.key for slot in slots_of(state) if states and slot.shape is None),
        unread=tuple(f"{name} ({kind})" for name, kind in state.objects.items()),
        moments={key: tuple(moment) for key, moment in _second_moments(state, states)},
    )


def _part_of(one: Values, dump: Dump, role: Role) -> str | None:
    """None for what is no part of the model or its optimizer, such as a history of losses."""
    state = dump.state
    if state and (one.name in state.bookkeeping or (state.roles and one.name not in state.roles)):
        return None
    role = dump.role_of(one.tensor) or (Role.OPTIMIZER if is_optimizer_state(one.name) else role)
    return "buffers" if role is Role.WEIGHTS and is_buffer(one.name) else role.value


def _floats(tensors: list[Values]) -> list[Values]:
    return [one for one in tensors if one.tensor.dtype.kind == "float" and one.tensor.numel]


def _spoiled(tensors: list[Values]) -> tuple[str, ...]:
    """Masks, and the bounds of a quantizer that has seen nothing, are infinite by design."""

    def may_be_infinite(name: str) -> bool:
        return is_buffer(name) and not name.endswith(("running_mean", "running_var"))

    bad = (one for one in tensors if one.summary.nonfinite)
    return tuple(one.name for one in bad if one.summary.nan or not may_be_infinite(one.name))


def _sizes(weights: list[Values], optimizer: list[Values]) -> Iterator[tuple[str, Largest]]:
    for one in weights:
        if one.name.endswith(("weight", "kernel")) and len(one.tensor.shape) > 1:
            yield MATRICES, (one.summary.max_abs, one.name)
        elif not _is_constant(one.summary):
            yield OTHER_WEIGHTS, (one.summary.max_abs, one.name)
    for one in optimizer:
        if SECOND_MOMENT.search(one.name) or one.name.endswith(("exp_avg", "momentum_buffer")):
            yield _GRADIENTS, (size_of(one.name, one.summary), one.name)
        elif _MASTER_WEIGHTS.search(one.name):
            yield MASTER_WEIGHTS, (one.summary.max_abs, one.name)


def size_of(name: str, summary: Summary) -> float:
    """Its largest magnitude. For a second moment, that of the gradient."""
    return math.sqrt(summary.max_abs) if SECOND_MOMENT.search(name) else summary.max_abs


def _is_constant(summary: Summary) -> bool:
    """Whether it is a scalar, or a mask: zeros and one other magnitude. Either may be huge by design."""
    has_one_magnitude = math.isclose(summary.finite_norm(1), summary.max_abs * summary.finite_norm(0))
    return summary.numel == 1 or (has_one_magnitude and 0 < summary.zeros < summary.numel)


def _is_torn(one: Values, tail: int) -> bool:
    """Padding is whole rows."""
    return (
        len(one.tensor.shape) > 1 and one.tensor.shape[0] > 1 and tail % math.prod(one.tensor.shape[1:]) > 0
    )


def _has_underflowed(kinds: dict[str, Values]) -> bool:
    """Where the first moment is above 0 and the second is not, an update is divided by epsilon alone."""
    if not {"exp_avg", "exp_avg_sq"} <= kinds.keys():
        return False
    first, second = kinds["exp_avg"].summary, kinds["exp_avg_sq"].summary
    # A gradient that is mere rounding noise has a square that even float32 cannot hold.
    return second.zeros - first.zeros > _LOST_SHARE * first.numel and first.max_abs > 1e-7


def _second_moments(state: SavedState, states: _States) -> Iterator[tuple[str, SecondMoment]]:
    groups = {(slot.optimizer, slot.key): slot.group for slot in slots_of(state)}
    betas = {value for name, value in state.values.items() if name.endswith("betas.1")}
    for (optimizer, key), kinds in states.items():
        beta = state.values.get(f"{optimizer}param_groups.{groups.get((optimizer, key))}.betas.1")
        beta = next(iter(betas)) if beta is None and len(betas) == 1 else beta
        counter, one = kinds.get("step"), kinds.get("exp_avg_sq")
        steps = counter.summary.max_abs if counter else state.values.get(f"{optimizer}state.{key}.step")
        if one and isinstance(beta, float) and 0 < beta < 1 and isinstance(steps, int | float):
            name = one.name.removesuffix(".exp_avg_sq") if key.isdecimal() else key
            shape, dtype = one.tensor.shape, one.tensor.dtype.name
            yield f"{optimizer}{key}", SecondMoment(name, shape, dtype, one.summary.norm(1), int(steps), beta)
