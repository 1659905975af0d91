"""What one pass over a checkpoint tells: whether it is sound, and what its optimizer remembers of the gradients."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gradtool.dumps.roles import Role, is_buffer
from gradtool.dumps.saved_state import SavedState
from gradtool.dumps.slots import slots_of
from gradtool.dumps.source import Source
from gradtool.engines.base import Request
from gradtool.errors import FileError, UnreadableError
from gradtool.execution.context import Context
from gradtool.execution.dispatch import scan_sources
from gradtool.execution.measure import Norms
from gradtool.execution.scan import Scan
from gradtool.formats.header import Shape
from gradtool.storage.freshness import Fingerprint
from gradtool.summary import Summary

_LISTS = ("weights", "buffers", "optimizer", "underflowed", "read", "objects", "stateless")
_LOST_SHARE = 0.01  # of a second moment, that is 0 where the first is not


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
    read: tuple[str, ...] = ()  # the roles that it holds
    objects: tuple[str, ...] = ()  # pickled objects that may hold tensors, and were not read
    stateless: tuple[
        str, ...
    ] = ()  # the numbers of parameters that the optimizer has, but never got a gradient for
    moments: Mapping[str, tuple[object, ...]] = {}  # SecondMoments, by their optimizer and number

    @property
    def spoiled(self) -> tuple[str, ...]:
        return self.weights or self.buffers or self.optimizer or self.underflowed


def together(parts: Sequence[Figures]) -> Figures:
    names: dict[str, Any] = {field: sum((getattr(part, field) for part in parts), ()) for field in _LISTS}
    # Each of ZeRO's ranks numbers its own pieces from 0.
    moments = [part.moments for part in parts if part.moments]
    damage = next((part.damage for part in parts if part.damage), None)
    return Figures(damage, **names, moments=moments[0] if len(moments) == 1 else {})


def measured(context: Context, source: Source, role: Role) -> tuple[Figures, Fingerprint | None]:
    """`role` is that of the tensors whose names tell none."""
    (scan,) = scan_sources(context, [source], lambda _: Norms(Request((1.0,))))
    if isinstance(scan, UnreadableError):  # which says nothing about the checkpoint
        raise scan
    if isinstance(scan, FileError):
        where = "" if scan.path == source.root else f"{os.path.basename(scan.path)}: "
        return Figures(where + scan.cause.partition("; --salvage")[0]), None
    state, spoiled = scan.dump.state, dict[str, list[str]]()
    for tensor, summary in zip(scan.tensors, scan.results, strict=True):
        if not (
            state and (tensor.name in state.bookkeeping or (state.roles and tensor.name not in state.roles))
        ):
            names = spoiled.setdefault(_part_of(tensor.name, scan.dump.role_of(tensor) or role), [])
            names += [tensor.name] * _is_spoiled(tensor.name, summary)
    weights, buffers, optimizer = (
        tuple(spoiled.get(part, ())) for part in ("weights", "buffers", "optimizer")
    )
    figures = Figures(None, weights, buffers, optimizer, read=tuple(spoiled))
    if state:
        states = _states_in(scan, state)
        figures = figures._replace(
            underflowed=tuple(kinds["exp_avg_sq"][0] for kinds in states.values() if _has_underflowed(kinds)),
            stateless=tuple(slot.key for slot in slots_of(state) if states and slot.shape is None),
            objects=tuple(state.objects),
            moments={key: tuple(moment) for key, moment in _second_moments(scan, state, states)},
        )
    return figures, scan.dump.fingerprint


def _part_of(name: str, role: Role) -> str:
    return "buffers" if role is Role.WEIGHTS and is_buffer(name) else role.value


def _is_spoiled(name: str, summary: Summary) -> bool:
    """Masks, and the bounds of a quantizer that has seen nothing, are infinite by design."""
    may_be_infinite = is_buffer(name) and not name.endswith(("running_mean", "running_var"))
    return bool(summary.nan or (summary.nonfinite and not may_be_infinite))


_Kinds = dict[str, tuple[str, Summary]]  # one parameter's state: each tensor's name and figures


def _states_in(scan: Scan[Summary], state: SavedState) -> dict[tuple[str, str], _Kinds]:
    states: dict[tuple[str, str], _Kinds] = {}
    for tensor, summary in zip(scan.tensors, scan.results, strict=True):
        if moment := state.moments.get(tensor.name):
            states.setdefault((moment.optimizer, moment.key), {})[moment.kind] = tensor.name, summary
    return states


def _has_underflowed(kinds: _Kinds) -> bool:
    """Where the first moment is above 0 and the second is not, an update is divided by epsilon alone."""
    if not {"exp_avg", "exp_avg_sq"} <= kinds.keys():
        return False
    first, second = kinds["exp_avg"][1], kinds["exp_avg_sq"][1]
    # A gradient that is mere rounding noise has a square that even float32 cannot hold.
    return second.zeros - first.zeros > _LOST_SHARE * first.numel and first.max_abs > 1e-7


def _second_moments(
    scan: Scan[Summary], state: SavedState, states: dict[tuple[str, str], _Kinds]
) -> Iterator[tuple[str, SecondMoment]]:
    groups = {(slot.optimizer, slot.key): slot.group for slot in slots_of(state)}
    betas = {value for name, value in state.values.items() if name.endswith("betas.1")}
    tensors = {tensor.name: tensor for tensor in scan.tensors}
    for (optimizer, key), kinds in states.items():
        beta = state.values.get(f"{optimizer}param_groups.{groups.get((optimizer, key))}.betas.1")
        beta = next(iter(betas)) if beta is None and len(betas) == 1 else beta
        steps = (
            kinds["step"][1].max_abs if "step" in kinds else state.values.get(f"{optimizer}state.{key}.step")
        )
        if (
            "exp_avg_sq" in kinds
            and isinstance(beta, float)
            and 0 < beta < 1
            and isinstance(steps, int | float)
        ):
            name, summary = kinds["exp_avg_sq"]
            tensor = tensors[name]
            name = name.removesuffix(".exp_avg_sq") if key.isdecimal() else key
            yield (
                f"{optimizer}{key}",
                SecondMoment(name, tensor.shape, tensor.dtype.name, summary.norm(1), int(steps), beta),
            )
