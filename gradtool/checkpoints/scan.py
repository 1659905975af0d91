"""Summarises one pass over a checkpoint: its NaN and Inf, its largest values, and Adam's second moments."""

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
_UNDERFLOWED_SHARE = 0.01  # of a second moment's entries that are 0 where the first moment's are not

# The kinds of tensors whose largest magnitudes are compared.
MATRICES, OTHER_WEIGHTS, MASTER_WEIGHTS = "weight matrices", "weights", "master weights"
_GRADIENTS = "gradients in the optimizer's moments"

Largest = tuple[float, str]  # a magnitude, and the tensor that holds it
_States = dict[tuple[str, str], dict[str, Values]]  # each parameter's state, by kind


class SecondMoment(NamedTuple):
    """The sum of one parameter's `exp_avg_sq`, with what is needed to undo its decay."""

    name: str  # the parameter's name, or its index if the name is not certain
    shape: Shape
    dtype: str
    total: float  # the sum of the entries
    steps: int  # the number of updates
    beta: float


class CheckpointScan(NamedTuple):
    """What reading one file, or a whole checkpoint, found. It holds only plain values, so that it can be cached."""

    damage: str | None = None  # why the file cannot be parsed
    weights: tuple[str, ...] = ()  # these three name the tensors that hold NaN or Inf
    buffers: tuple[str, ...] = ()
    optimizer: tuple[str, ...] = ()
    underflowed: tuple[str, ...] = ()  # second moments whose small entries underflowed to 0
    negative: tuple[str, ...] = ()  # second moments with an entry below 0
    torn: tuple[str, ...] = ()  # weight matrices that are 0 from the middle of a row on
    read: tuple[str, ...] = ()  # the parts found: weights, buffers, optimizer
    unread: tuple[str, ...] = ()  # pickled objects that may hold tensors, and could not be read
    stateless: tuple[str, ...] = ()  # the indices of parameters that never got a gradient
    moments: Mapping[str, tuple[object, ...]] = {}  # SecondMoment tuples, by optimizer and index
    largest: Mapping[str, Largest] = {}  # by the kind of tensor
    zero_tails: Mapping[str, int] = {}  # the number of trailing zeros, by tensor
    flaw: str = ""  # set by an assessment: what is missing, implausible or from a later step

    @property
    def spoiled(self) -> tuple[str, ...]:
        """The names of tensors with NaN or Inf, or else of second moments that underflowed. Weights take precedence."""
        return self.weights or self.buffers or self.optimizer or self.underflowed


def merge_scans(parts: Sequence[CheckpointScan]) -> CheckpointScan:
    """Combines the scans of a checkpoint's files."""
    lists = [field for field, default in CheckpointScan._field_defaults.items() if default == ()]
    joined: dict[str, Any] = {field: sum((getattr(part, field) for part in parts), ()) for field in lists}
    # Unjoined ranks use the same keys for different shards, so their moments cannot be combined.
    moments = [part.moments for part in parts if part.moments]
    return CheckpointScan(
        next((part.damage for part in parts if part.damage), None),
        moments=moments[0] if len(moments) == 1 else {},
        largest=dict(sorted(pair for part in parts for pair in part.largest.items())),
        zero_tails=sum((Counter(part.zero_tails) for part in parts), Counter()),
        **joined,
    )


def measure_source(context: Context, source: Source, role: Role) -> tuple[CheckpointScan, Fingerprint | None]:
    """Scans one file of a checkpoint for NaN, Inf and extreme values. Tensors whose names show no role get `role`."""
    try:
        dump, tensors = values_of(context, source)
        return _figures(dump, tensors, role), dump.fingerprint
    except UnreadableError:  # a disk or network error does not show that the checkpoint is damaged
        raise
    except FileError as error:
        where = "" if error.path == source.root else f"{os.path.basename(error.path)}: "
        return CheckpointScan(where + error.cause.partition("; --salvage")[0]), None


def _figures(dump: Dump, tensors: list[Values], role: Role) -> CheckpointScan:
    parts: dict[str, list[Values]] = {}
    for measured in tensors:
        if part := _part_of(measured, dump, role):
            parts.setdefault(part, []).append(measured)
    weights, buffers, optimizer = (parts.get(part, []) for part in ("weights", "buffers", "optimizer"))
    trained, held = _floats(weights), _floats(optimizer)
    # Beside tensors that are named like parameters, any other may be a mask, a queue or a counter.
    parameters = [measured for measured in trained if _PARAMETER.search(measured.name)] or trained
    second_moments = [measured for measured in held if SECOND_MOMENT.search(measured.name)]
    tails = {
        measured.name: tail for measured in (*parameters, *second_moments) if (tail := zero_tail(measured))
    }
    figures = CheckpointScan(
        weights=_nonfinite_names(weights),
        buffers=_nonfinite_names(buffers),
        optimizer=_nonfinite_names(optimizer),
        negative=tuple(measured.name for measured in second_moments if measured.negative),
        torn=tuple(
            measured.name for measured in parameters if _is_torn(measured, tails.get(measured.name, 0))
        ),
        read=tuple(parts),
        largest=dict(sorted(_sizes(trained, held))),
        zero_tails=tails,
    )
    if not (state := dump.state):
        return figures
    states: _States = {}
    for measured in tensors:
        if moment := state.moments.get(measured.name):
            states.setdefault((moment.optimizer, moment.key), {})[moment.kind] = measured
    return figures._replace(
        underflowed=tuple(kinds["exp_avg_sq"].name for kinds in states.values() if _has_underflowed(kinds)),
        stateless=tuple(slot.key for slot in slots_of(state) if states and slot.shape is None),
        unread=tuple(f"{name} ({kind})" for name, kind in state.objects.items()),
        moments={key: tuple(moment) for key, moment in _second_moments(state, states)},
    )


def _part_of(measured: Values, dump: Dump, role: Role) -> str | None:
    """Returns `weights`, `buffers` or `optimizer`, or None for another tensor, such as a history of losses."""
    state = dump.state
    if state and (measured.name in state.bookkeeping or (state.roles and measured.name not in state.roles)):
        return None
    role = dump.role_of(measured.tensor) or (Role.OPTIMIZER if is_optimizer_state(measured.name) else role)
    return "buffers" if role is Role.WEIGHTS and is_buffer(measured.name) else role.value


def _floats(tensors: list[Values]) -> list[Values]:
    return [
        measured for measured in tensors if measured.tensor.dtype.kind == "float" and measured.tensor.numel
    ]


def _nonfinite_names(tensors: list[Values]) -> tuple[str, ...]:
    """The tensors with NaN or Inf. Inf is allowed in buffers such as masks and an unused quantizer's bounds."""

    def may_be_infinite(name: str) -> bool:
        return is_buffer(name) and not name.endswith(("running_mean", "running_var"))

    bad = (measured for measured in tensors if measured.summary.nonfinite)
    return tuple(
        measured.name for measured in bad if measured.summary.nan or not may_be_infinite(measured.name)
    )


def _sizes(weights: list[Values], optimizer: list[Values]) -> Iterator[tuple[str, Largest]]:
    for measured in weights:
        if measured.name.endswith(("weight", "kernel")) and len(measured.tensor.shape) > 1:
            yield MATRICES, (measured.summary.max_abs, measured.name)
        elif not _is_constant(measured.summary):
            yield OTHER_WEIGHTS, (measured.summary.max_abs, measured.name)
    for measured in optimizer:
        if SECOND_MOMENT.search(measured.name) or measured.name.endswith(("exp_avg", "momentum_buffer")):
            yield _GRADIENTS, (size_of(measured.name, measured.summary), measured.name)
        elif _MASTER_WEIGHTS.search(measured.name):
            yield MASTER_WEIGHTS, (measured.summary.max_abs, measured.name)


def size_of(name: str, summary: Summary) -> float:
    """A tensor's largest magnitude. For a second moment, its square root, which is on the scale of the gradient."""
    return math.sqrt(summary.max_abs) if SECOND_MOMENT.search(name) else summary.max_abs


def _is_constant(summary: Summary) -> bool:
    """Whether a tensor is a scalar, or a mask of zeros and one other magnitude. Either may be huge by design."""
    has_one_magnitude = math.isclose(summary.finite_norm(1), summary.max_abs * summary.finite_norm(0))
    return summary.numel == 1 or (has_one_magnitude and 0 < summary.zeros < summary.numel)


def _is_torn(measured: Values, tail: int) -> bool:
    """Whether a matrix's trailing zeros begin mid-row, as after an interrupted save. Padding would be whole rows."""
    return (
        len(measured.tensor.shape) > 1
        and measured.tensor.shape[0] > 1
        and tail % math.prod(measured.tensor.shape[1:]) > 0
    )


def _has_underflowed(kinds: dict[str, Values]) -> bool:
    """Whether the second moment is 0 where the first is not. Adam then divides the update by epsilon alone."""
    if not {"exp_avg", "exp_avg_sq"} <= kinds.keys():
        return False
    first, second = kinds["exp_avg"].summary, kinds["exp_avg_sq"].summary
    # A gradient that is mere rounding noise has a square that even float32 cannot hold.
    return second.zeros - first.zeros > _UNDERFLOWED_SHARE * first.numel and first.max_abs > 1e-7


def _second_moments(state: SavedState, states: _States) -> Iterator[tuple[str, SecondMoment]]:
    groups = {(slot.optimizer, slot.key): slot.group for slot in slots_of(state)}
    betas = {value for name, value in state.values.items() if name.endswith("betas.1")}
    for (optimizer, key), kinds in states.items():
        beta = state.values.get(f"{optimizer}param_groups.{groups.get((optimizer, key))}.betas.1")
        beta = next(iter(betas)) if beta is None and len(betas) == 1 else beta
        counter, measured = kinds.get("step"), kinds.get("exp_avg_sq")
        steps = counter.summary.max_abs if counter else state.values.get(f"{optimizer}state.{key}.step")
        if measured and isinstance(beta, float) and 0 < beta < 1 and isinstance(steps, int | float):
            name = measured.name.removesuffix(".exp_avg_sq") if key.isdecimal() else key
            shape, dtype = measured.tensor.shape, measured.tensor.dtype.name
            yield (
                f"{optimizer}{key}",
                SecondMoment(name, shape, dtype, measured.summary.norm(1), int(steps), beta),
            )
