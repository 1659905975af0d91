"""Follows NaN and Inf from one ATen operation to the next.

Each nonfinite result is tagged with the NanSource of the input that made it so, or with a new one if its inputs were
finite. The source to blame is then read off the loss or a gradient, so a NaN that is dropped on the way is never
reported. A mask's -inf is tagged as intended, and the first NaN computed from it gets a new source.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gradtool.recorder.hooks import private
from gradtool.recorder.hooks.frames import Site, is_in_checkpoint, site_of_caller
from gradtool.recorder.trace.nests import tensors_in
from gradtool.recorder.trace.operands import (
    SINGULAR,
    SOFTMAXES,
    NonfiniteCounts,
    cause_of,
    count_nonfinite,
    dtype_name,
    has_float_values,
    nonfinite_rows,
    operand_of,
    real_entries,
)
from gradtool.recorder.trace.operations import Operation, operation_of
from gradtool.runs.incidents import Operand
from gradtool.training.live import PLAIN_TYPES

_MAX_SAMPLES = 8
_WRAPPERS = ("DTensor", "AsyncCollectiveTensor")


class SourceKind(IntEnum):
    """Where a NaN or Inf came from. If several reach one result, the lowest is blamed."""

    WEIGHT = 0
    INPUT = 1
    COMPUTED = 2
    BUFFER = 3  # the real step may have written the NaN, before the replay
    RECEIVED = 4  # from another rank, which reports its origin
    MASK = 5


class Location(NamedTuple):
    op: str | None
    site: Site
    modules: tuple[nn.Module, ...]  # outermost first


@dataclass(eq=False)
class NanSource:
    """The place where a NaN or Inf first appeared."""

    kind: SourceKind
    phase: str
    location: Location
    value: str
    operands: tuple[Operand, ...] = ()
    cause: str | None = None
    count: int | None = None
    name: str | None = None
    tensor: Tensor | None = None  # the weight, buffer or input that held it
    samples: tuple[int, ...] | None = None
    became_nan: Location | None = None  # where its Inf became NaN
    backward_code: Site | None = None  # the line of the hook or custom backward that computed it
    order: int = field(default_factory=itertools.count().__next__)  # earlier sources are blamed first


class _ForwardOp(NamedTuple):
    location: Location
    operands: Sequence[Any]  # tensors and numbers if the operation is singular, else only their shapes


class _External(NamedTuple):
    kind: SourceKind
    name: str | None
    tensor: Tensor


class _Allocation(NamedTuple):
    location: Location
    counts: NonfiniteCounts  # of the uninitialised memory


@dataclass(eq=False)
class TraceContext:
    """What the tracer needs to know about the code that it traces."""

    boundary: FrameType | None = None  # frames from here outward are not the step's
    site: Site = field(default_factory=Site)  # the line that replaces those frames
    modules: list[nn.Module] = field(default_factory=list)
    batch_size: int | None = None
    is_updating: bool = False
    fill: float | None = None  # the value to put in uninitialised memory
    before_op: Callable[[Operation, Sequence[Any]], None] = lambda *_: None
    after_op: Callable[[list[Tensor]], None] = lambda _: None


def _storage(tensor: Tensor) -> Any:
    """The key by which a tensor is tagged. Views share their storage, and so their tag."""
    dense = private.local_part(tensor) if tensor.layout == torch.strided else real_entries(tensor)
    return dense.untyped_storage()


class Tracer(private.TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, context: TraceContext) -> None:
        super().__init__()
        self.context = context
        self.leaves: dict[int, Tensor] = {}  # by id, those that require a gradient
        self.last_checked: NanSource | None = None  # of the last nonfinite value that the script checked
        self.is_enabled = True
        self._sources: WeakKeyDictionary[Any, NanSource] = WeakKeyDictionary()
        self._externals: WeakKeyDictionary[Any, _External] = WeakKeyDictionary()
        # The storages that were allocated during the trace. Those with uninitialised memory have an _Allocation.
        self._allocations: WeakKeyDictionary[Any, _Allocation | None] = WeakKeyDictionary()
        self._latest_source: NanSource | None = None  # until an operation drops its values
        self.operations = 0
        self.has_unwritten_memory = False
        self._forward_ops: dict[int, _ForwardOp] = {}
        self._node_number = private.next_node_number()

    def name_external(self, tensor: Tensor, kind: SourceKind, name: str | None) -> None:
        """Gives a name to a weight, buffer or input, if it is nonfinite."""
        is_dense = tensor.layout == torch.strided and type(private.local_part(tensor)) in PLAIN_TYPES
        if is_dense and count_nonfinite(tensor):
            self._externals.setdefault(_storage(tensor), _External(kind, name, tensor))

    def is_new(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory was allocated during the trace."""
        return _storage(tensor) in self._allocations

    def source_of(self, tensor: Tensor) -> NanSource | None:
        """Where the tensor's NaN or Inf first appeared, or None if the tensor is finite."""
        counts = count_nonfinite(tensor)
        return self._source_of(tensor, counts, self._location(None)) if counts else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_enabled or private.is_faking():
            return func(*args, **kwargs)
        self.operations += 1
        operation = operation_of(func)
        values = operation.values(args, kwargs)
        read = operation.read(values)
        self.leaves |= {id(leaf): leaf for leaf in tensors_in(values) if leaf.is_leaf and leaf.requires_grad}
        if any(kind.__name__ in _WRAPPERS for kind in types):
            self._note_node(operation, read, {})
            return NotImplemented  # the subclass then runs operations on its local tensors
        self.context.before_op(operation, values)
        written = tensors_in(operation.written(values))
        # Copy the inputs that the operation overwrites, since they may be needed to explain its result.
        before = {id(tensor): tensor.clone() for tensor in written if id(tensor) in map(id, read)}
        self._note_node(operation, read, before)
        if operation.is_test:
            self._note_check(read)
        try:
            result = func(*args, **kwargs)
        except Exception:
            self._note_check(read)
            raise
        if operation.is_collective:
            private.wait_for(result)
        returned = tensors_in(result)
        self.context.after_op(returned or written)
        if not operation.is_view:
            self._note_storages(operation, values, returned)
            if not operation.name.startswith("empty"):
                self._tag_results(operation, values, before, returned, written)
        return result

    def _note_storages(self, operation: Operation, values: Sequence[Any], returned: list[Tensor]) -> None:
        given = [_storage(tensor) for tensor in tensors_in(values) if tensor.layout == torch.strided]
        for tensor in returned:
            if tensor.layout != torch.strided or any(_storage(tensor) is storage for storage in given):
                continue
            allocation = None
            if has_float_values(tensor) and (unwritten := operation.unwritten(values, tensor)) is not None:
                self.note_arguments(values)  # a custom kernel may be about to read `empty_like`'s input
                self.has_unwritten_memory = True
                if self.context.fill is not None:
                    unwritten.fill_(self.context.fill)
                allocation = _Allocation(self._location(operation.name), count_nonfinite(unwritten))
            self._allocations[_storage(tensor)] = allocation

    def _tag_results(
        self,
        operation: Operation,
        values: Sequence[Any],
        before: dict[int, Tensor],
        returned: list[Tensor],
        written: list[Tensor],
    ) -> None:
        read, is_clean = operation.read(values), True
        for index, tensor in enumerate({id(result): result for result in (*returned, *written)}.values()):
            counts, allocation = count_nonfinite(tensor), self._allocations.get(_storage(tensor))
            if not counts:
                continue
            if allocation and not written and allocation.counts == counts:
                source = self._source_of(tensor, counts, allocation.location)
            elif is_clean and 0 < index < len(returned) and not counts.nan and not self._backward_node():
                # A kernel may pad what it saves for backward with Inf, as attention does its logsumexp.
                source = NanSource(SourceKind.MASK, "forward", self._location(operation.name), counts.value)
            else:
                source = self._source_of_result(operation, values, read, before, tensor, counts)
            self._sources[_storage(tensor)] = source
            if source.kind is not SourceKind.MASK:
                self._latest_source, is_clean = source, False
                source.samples = self._nonfinite_samples(tensor) if source.samples is None else source.samples
        is_dropped = is_clean and self._latest_source and any(map(has_float_values, returned))
        if is_dropped and self._latest_source in map(self._sources.get, map(_storage, tensors_in(read))):
            self._latest_source = None

    def note_arguments(self, values: Sequence[Any]) -> None:
        """Notes any nonfinite argument of a call that may pass it to a kernel outside torch."""
        for tensor in tensors_in(values):
            if (source := self.source_of(tensor)) and source.kind is not SourceKind.MASK:
                self._latest_source = source

    def _location(self, op: str | None) -> Location:
        site = site_of_caller(self.context.boundary).within(self.context.site)
        return Location(op, site, tuple(self.context.modules))

    def _backward_node(self) -> Any:
        """The autograd node that is running. None in a forward pass, even one that a checkpoint recomputes."""
        node = private.current_node()
        return None if node is None or (torch.is_grad_enabled() and is_in_checkpoint()) else node

    def _note_node(self, operation: Operation, read: Sequence[Any], before: dict[int, Tensor]) -> None:
        """Links the newest autograd nodes to this operation. Autograd creates a node just before its operation."""
        number = private.next_node_number()
        if number <= self._node_number:
            return
        first, self._node_number = max(self._node_number, number - 4), number
        if (forward := self._forward_op()) is None:
            operands = [
                before.get(id(operand), operand) if operation.name in SINGULAR else _shape_only(operand)
                for operand in read
            ]
            forward = _ForwardOp(self._location(operation.name), operands)
        self._forward_ops.update(dict.fromkeys(range(min(first, number - 1), number), forward))

    def note_custom_node(self, name: str) -> None:
        """Links the next autograd node to a custom Function that is about to be applied."""
        self._node_number = private.next_node_number() + 1
        self._forward_ops[self._node_number - 1] = _ForwardOp(self._location(name), ())

    def _note_check(self, read: Sequence[Any]) -> None:
        for tensor in tensors_in(read):
            if (source := self.source_of(tensor)) and source.kind is not SourceKind.MASK:
                self.last_checked = source

    def _source_of(self, tensor: Tensor, counts: NonfiniteCounts, location: Location) -> NanSource:
        storage = _storage(tensor)
        if storage not in self._sources:
            find = self._source_outside_torch if storage in self._allocations else self._external_source
            self._sources[storage] = find(tensor, counts, location)
        return self._sources[storage]

    def _external_source(self, tensor: Tensor, counts: NonfiniteCounts, location: Location) -> NanSource:
        """The source for a weight, buffer or input that was nonfinite before the trace."""
        unnamed = SourceKind.WEIGHT if isinstance(tensor, nn.Parameter) else SourceKind.INPUT
        kind, name, whole = self._externals.get(_storage(tensor)) or (unnamed, None, tensor)
        operand, has_only_neginf = operand_of(whole), not (counts.nan or counts.posinf)
        if has_only_neginf and (kind is SourceKind.BUFFER or not (operand.min or operand.max)):
            kind = SourceKind.MASK
        return NanSource(
            kind,
            "input" if kind is SourceKind.INPUT else "weights",
            location._replace(op=None),
            counts.value,
            (operand,),
            count=operand.nan + operand.posinf + operand.neginf,
            name=name,
            tensor=whole.detach(),
            samples=self._nonfinite_samples(whole) if kind is SourceKind.INPUT else (),
        )

    def _source_outside_torch(self, tensor: Tensor, counts: NonfiniteCounts, location: Location) -> NanSource:
        """The source for values that no ATen operation wrote: uninitialised memory, or a Triton kernel's output."""
        allocation = self._allocations[_storage(tensor)]
        is_unwritten = bool(allocation and allocation.counts)
        if self._latest_source and not (is_unwritten and self.context.fill is not None):
            return self._latest_source  # the kernel probably passed it on
        location = allocation.location if allocation else location
        forward = self._forward_op()
        blamed = location if is_unwritten else location._replace(op="a custom kernel")
        return NanSource(
            SourceKind.COMPUTED,
            "backward" if self._backward_node() else "forward",
            forward.location if forward else blamed,
            counts.value,
            cause="uninitialised" if is_unwritten else "kernel",
            count=sum(counts),
            backward_code=location.site if forward else None,
        )

    def _source_of_result(
        self,
        operation: Operation,
        values: Sequence[Any],
        read: Sequence[Any],
        before: dict[int, Tensor],
        result: Tensor,
        counts: NonfiniteCounts,
    ) -> NanSource:
        """The source for an operation's nonfinite result: that of a nonfinite input, or else a new one."""
        location = self._location(operation.name)
        parents = [
            (self._source_of(tensor, found, location), found)
            for tensor, taken in _used_entries(operation, values, read, before)
            if (found := count_nonfinite(taken))
        ]
        operands = [before.get(id(operand), operand) for operand in read]
        may_be_masked = operation.name in SOFTMAXES and counts.nan and parents
        rows = int(operands[0].amax(values[1]).isneginf().sum()) if may_be_masked else 0  # that are all -inf
        faults = [(source, found) for source, found in parents if source.kind is not SourceKind.MASK]
        if faults and not (rows and not any(found.nan or found.posinf for _, found in faults)):
            # A NaN is blamed on an input's NaN before an input's Inf.
            source, found = min(
                faults, key=lambda pair: (bool(counts.nan) > bool(pair[1].nan), pair[0].kind, pair[0].order)
            )
            if counts.nan and not found.nan and source.became_nan is None:
                source.became_nan = forward.location if (forward := self._forward_op()) else location
            return source
        has_inf = any(isinstance(value, float) and math.isinf(value) for value in values)
        is_filled = (operation.fills and has_inf) or operation.is_literal
        is_carried = bool(parents) and result.numel() > 1
        is_carried &= not counts.posinf or any(found.posinf for _, found in parents)
        if not counts.nan and (is_filled or is_carried):
            return NanSource(SourceKind.MASK, "forward", location, counts.value)
        if operation.is_collective:
            return NanSource(SourceKind.RECEIVED, "forward", location, counts.value)
        source = self._new_source(location, operands, result, counts)
        return replace(source, cause="all_masked", count=rows) if rows else source

    def _forward_op(self) -> _ForwardOp | None:
        """The forward operation whose backward is running, which takes the blame for it."""
        node = self._backward_node()
        return self._forward_ops.get(private.node_number(node)) if node else None

    def _new_source(
        self, location: Location, operands: Sequence[Any], result: Tensor, counts: NonfiniteCounts
    ) -> NanSource:
        phase = "optimizer" if self.context.is_updating else "forward"
        phase = "backward" if self._backward_node() else phase
        forward = self._forward_op()
        code = site_of_caller(self.context.boundary, in_backward=True) if phase == "backward" else Site()
        # In a hook or a custom backward, the operation's own inputs say more than the forward call's do.
        builtin = None if any(code) else forward
        op, shown = (builtin.location.op, builtin.operands) if builtin else (location.op, operands)
        inputs = tuple(value if isinstance(value, Operand) else operand_of(value, result) for value in shown)
        return NanSource(
            SourceKind.COMPUTED,
            phase,
            forward.location if forward else location,
            counts.value,
            inputs,
            cause_of(op or "", inputs, result, is_backward=builtin is not None),
            sum(counts),
            backward_code=code if any(code) and forward else None,
        )

    def _nonfinite_samples(self, tensor: Tensor) -> tuple[int, ...] | None:
        """The indices of the nonfinite samples: empty if there are too many, and None with no batch axis."""
        size, shape = self.context.batch_size, real_entries(tensor).shape
        if not size or tensor.layout != torch.strided or size not in shape[:2]:
            return None
        rows = nonfinite_rows(tensor, shape.index(size))
        return tuple(rows) if len(rows) < size and len(rows) <= _MAX_SAMPLES else ()


def _shape_only(value: Any) -> Any:
    return Operand(tuple(value.shape), dtype_name(value)) if isinstance(value, Tensor) else value


def _used_entries(
    operation: Operation, values: Sequence[Any], read: Sequence[Any], before: dict[int, Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each input, and its values with the entries that `where` or `masked_fill` discards set to 0."""
    for tensor in tensors_in(read):
        used = before.get(id(tensor), tensor)
        if operation.name == "where" and tensor is not values[0]:
            used = torch.where(values[0] if tensor is values[1] else ~values[0], used, 0)
        elif operation.name == "masked_fill" and tensor is values[0]:
            used = used.masked_fill(values[1], 0)
        yield tensor, used
