"""Follows NaN and Inf from operation to operation.

Each result that is not finite is marked with the birth of the input that spoiled it, or else as born there. The
birth to blame is then read off the loss or a gradient, so a NaN that is dropped on the way is never named. A
mask's -inf is marked as meant, and what is first made of it is born there.
"""

from __future__ import annotations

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
    Flaws,
    bad_rows,
    cause_of,
    dtype_name,
    flaws_of,
    has_numbers,
    numbers_of,
    operand_of,
)
from gradtool.recorder.trace.operations import Operation, operation_of
from gradtool.runs.incidents import Operand
from gradtool.training.live import PLAIN_TYPES

_MOST_SAMPLES = 8
_WRAPPERS = ("DTensor", "AsyncCollectiveTensor")


class Source(IntEnum):
    """Of several that spoil one result, the lowest is blamed."""

    WEIGHT = 0
    INPUT = 1
    COMPUTED = 2
    BUFFER = 3  # the step itself may have spoiled it, before the replay
    RECEIVED = 4  # from another rank, which names its birth
    MASK = 5


class Place(NamedTuple):
    op: str | None
    site: Site
    modules: tuple[nn.Module, ...]  # outermost first


@dataclass(eq=False)
class Birth:
    source: Source
    phase: str
    place: Place
    value: str
    order: int
    operands: tuple[Operand, ...] = ()
    cause: str | None = None
    count: int | None = None
    name: str | None = None
    tensor: Tensor | None = None  # that came from outside
    samples: tuple[int, ...] | None = None
    then: Place | None = None  # where its Inf became NaN
    own_backward: Site | None = None  # the line of a hook or a custom backward that made it


class _Forward(NamedTuple):
    place: Place
    operands: Sequence[Any]  # tensors and numbers if the operation is singular, else only their shapes


class _External(NamedTuple):
    source: Source
    name: str | None
    tensor: Tensor


class _Allocation(NamedTuple):
    place: Place
    flaws: Flaws  # of the memory as it was given


@dataclass(eq=False)
class TraceContext:
    """What the tracer is told of the code that it runs under."""

    boundary: FrameType | None = None  # frames from here outward are not the step's
    site: Site = field(default_factory=Site)  # that stands for them
    modules: list[nn.Module] = field(default_factory=list)
    batch_size: int | None = None
    is_updating: bool = False
    fill: float | None = None  # for memory that an operation leaves unwritten
    before_op: Callable[[Operation, Sequence[Any]], None] = lambda *_: None
    after_op: Callable[[list[Tensor]], None] = lambda _: None


def _storage(tensor: Tensor) -> Any:
    """Views share it, and so their marks."""
    return (
        private.local_part(tensor) if tensor.layout == torch.strided else numbers_of(tensor)
    ).untyped_storage()


class Tracer(private.TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, context: TraceContext) -> None:
        super().__init__()
        self.context = context
        self.leaves: dict[int, Tensor] = {}  # that require a gradient
        self.last_read: Birth | None = None  # of the latest nonfinite value that was tested or made a number
        self.is_listening = True
        self._marks: WeakKeyDictionary[Any, Birth] = WeakKeyDictionary()
        self._externals: WeakKeyDictionary[Any, _External] = WeakKeyDictionary()
        # The storages that were made within the trace.
        self._made: WeakKeyDictionary[Any, _Allocation | None] = WeakKeyDictionary()
        self._spreading: Birth | None = None  # the latest that was seen, until an operation drops its values
        self.operations = 0
        self.has_unwritten_memory = False
        self._forwards: dict[int, _Forward] = {}
        self._sequence = private.next_node_number()
        self._order = 0

    def introduce(self, tensor: Tensor, source: Source, name: str | None) -> None:
        """Names a tensor from outside, in case it turns out to be nonfinite."""
        if (
            tensor.layout == torch.strided
            and type(private.local_part(tensor)) in PLAIN_TYPES
            and flaws_of(tensor)
        ):
            self._externals.setdefault(_storage(tensor), _External(source, name, tensor))

    def has_made(self, tensor: Tensor) -> bool:
        return _storage(tensor) in self._made

    def birth_of(self, tensor: Tensor) -> Birth | None:
        flaws = flaws_of(tensor)
        return self._birth_of(tensor, flaws, self._place(None)) if flaws else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_listening or private.is_faking():
            return func(*args, **kwargs)
        self.operations += 1
        operation = operation_of(func)
        values = operation.values(args, kwargs)
        read = operation.read(values)
        self.leaves.update((id(one), one) for one in tensors_in(values) if one.is_leaf and one.requires_grad)
        if any(kind.__name__ in _WRAPPERS for kind in types):
            self._note_node(operation, read, {})
            return NotImplemented  # its class takes over, and calls operations on the local tensors
        self.context.before_op(operation, values)
        written = tensors_in(operation.written(values))
        # What an operation overwrites is gone by the time that its result is known.
        before = {id(tensor): tensor.clone() for tensor in written if any(tensor is one for one in read)}
        self._note_node(operation, read, before)
        if operation.is_test:
            self._note_test(read)
        try:
            result = func(*args, **kwargs)
        except Exception:
            self._note_test(read)
            raise
        if operation.is_collective:
            private.wait_for(result)
        returned = tensors_in(result)
        self.context.after_op(returned or written)
        if not operation.is_view:
            self._note_storages(operation, values, returned)
            if not operation.name.startswith("empty"):
                self._mark(operation, values, before, returned, written)
        return result

    def _note_storages(self, operation: Operation, values: Sequence[Any], returned: list[Tensor]) -> None:
        given = [_storage(tensor) for tensor in tensors_in(values) if tensor.layout == torch.strided]
        for tensor in returned:
            if tensor.layout != torch.strided or any(_storage(tensor) is storage for storage in given):
                continue
            allocation = None
            if has_numbers(tensor) and (unwritten := operation.unwritten(values, tensor)) is not None:
                self.note_arguments(values)  # of `empty_like`: a kernel may be about to read them
                self.has_unwritten_memory = True
                if self.context.fill is not None:
                    unwritten.fill_(self.context.fill)
                allocation = _Allocation(self._place(operation.name), flaws_of(unwritten))
            self._made[_storage(tensor)] = allocation

    def _mark(
        self,
        operation: Operation,
        values: Sequence[Any],
        before: dict[int, Tensor],
        returned: list[Tensor],
        written: list[Tensor],
    ) -> None:
        read, is_clean = operation.read(values), True
        for at, tensor in enumerate({id(one): one for one in (*returned, *written)}.values()):
            flaws, allocation = flaws_of(tensor), self._made.get(_storage(tensor))
            if not flaws:
                continue
            if allocation and not written and allocation.flaws == flaws:
                birth = self._birth_of(tensor, flaws, allocation.place)
            elif is_clean and 0 < at < len(returned) and not flaws.nan and not self._node():
                # A kernel pads what it saves for backward, as attention does its logsumexp.
                birth = Birth(Source.MASK, "forward", self._place(operation.name), flaws.value, self._order)
            else:
                birth = self._spoiled(operation, values, read, before, tensor, flaws)
            self._marks[_storage(tensor)] = birth
            if birth.source is not Source.MASK:
                self._spreading, is_clean = birth, False
                birth.samples = self._samples(tensor) if birth.samples is None else birth.samples
        is_dropped = is_clean and self._spreading and any(map(has_numbers, returned))
        if is_dropped and any(self._marks.get(_storage(one)) is self._spreading for one in tensors_in(read)):
            self._spreading = None

    def note_arguments(self, values: Sequence[Any]) -> None:
        """Of a call that may hand them to a kernel outside torch."""
        for tensor in tensors_in(values):
            if (birth := self.birth_of(tensor)) and birth.source is not Source.MASK:
                self._spreading = birth

    def _place(self, op: str | None) -> Place:
        site = site_of_caller(self.context.boundary).within(self.context.site)
        return Place(op, site, tuple(self.context.modules))

    def _node(self) -> Any:
        """That of the backward pass which is running, unless it only runs a checkpointed forward again."""
        node = private.current_node()
        return None if node is None or (torch.is_grad_enabled() and is_in_checkpoint()) else node

    def _note_node(self, operation: Operation, read: Sequence[Any], before: dict[int, Tensor]) -> None:
        """Autograd makes an operation's node just before the operation, so the latest number is this one's."""
        sequence = private.next_node_number()
        if sequence <= self._sequence:
            return
        first, self._sequence = max(self._sequence, sequence - 4), sequence
        node = self._node()
        forward = self._forwards.get(private.node_number(node)) if node else None
        if forward is None:
            operands = [
                before.get(id(one), one) if operation.name in SINGULAR else _outline(one) for one in read
            ]
            forward = _Forward(self._place(operation.name), operands)
        self._forwards.update(dict.fromkeys(range(min(first, sequence - 1), sequence), forward))

    def note_custom_node(self, name: str) -> None:
        """Just before a custom Function is applied."""
        self._sequence = private.next_node_number() + 1
        self._forwards[self._sequence - 1] = _Forward(self._place(name), ())

    def _note_test(self, read: Sequence[Any]) -> None:
        for tensor in tensors_in(read):
            if (birth := self.birth_of(tensor)) and birth.source is not Source.MASK:
                self.last_read = birth

    def _birth_of(self, tensor: Tensor, flaws: Flaws, place: Place) -> Birth:
        """Of a tensor that is not finite."""
        storage = _storage(tensor)
        if birth := self._marks.get(storage):
            return birth
        if storage in self._made:
            self._marks[storage] = birth = self._written_unseen(tensor, flaws, place)
            return birth
        unknown = Source.WEIGHT if isinstance(tensor, nn.Parameter) else Source.INPUT
        source, name, whole = self._externals.get(storage) or (unknown, None, tensor)
        operand = operand_of(whole)
        if not (flaws.nan or flaws.posinf) and (source is Source.BUFFER or not (operand.min or operand.max)):
            source = Source.MASK
        self._order += 1
        birth = self._marks[storage] = Birth(
            source,
            "input" if source is Source.INPUT else "weights",
            place._replace(op=None),
            flaws.value,
            self._order,
            (operand,),
            count=operand.nan + operand.posinf + operand.neginf,
            name=name,
            tensor=whole.detach(),
            samples=self._samples(whole) if source is Source.INPUT else (),
        )
        return birth

    def _written_unseen(self, tensor: Tensor, flaws: Flaws, place: Place) -> Birth:
        """No operation of torch's made these values: a kernel wrote them by pointer, as Triton's do, or nothing did."""
        allocation = self._made[_storage(tensor)]
        if self._spreading and not (allocation and allocation.flaws and self.context.fill is not None):
            return self._spreading
        self._order += 1
        place = allocation.place if allocation else place
        is_unwritten = bool(allocation and allocation.flaws)
        blamed, forward = self._blamed(place if is_unwritten else place._replace(op="a custom kernel"))
        phase, cause = (
            "backward" if self._node() else "forward",
            "uninitialised" if is_unwritten else "kernel",
        )
        own_code = place.site if forward else None
        return Birth(
            Source.COMPUTED,
            phase,
            blamed,
            flaws.value,
            self._order,
            (),
            cause,
            sum(flaws),
            own_backward=own_code,
        )

    def _spoiled(
        self,
        operation: Operation,
        values: Sequence[Any],
        read: Sequence[Any],
        before: dict[int, Tensor],
        result: Tensor,
        flaws: Flaws,
    ) -> Birth:
        place = self._place(operation.name)
        parents = [
            (self._birth_of(tensor, found, place), found)
            for tensor, taken in _taken(operation, values, read, before)
            if (found := flaws_of(taken))
        ]
        operands = [before.get(id(one), one) for one in read]
        rows = (
            _masked_rows(operands[0], values) if operation.name in SOFTMAXES and flaws.nan and parents else 0
        )
        faults = [(birth, found) for birth, found in parents if birth.source is not Source.MASK]
        if faults and not (rows and not any(found.nan or found.posinf for _, found in faults)):
            birth, found = min(
                faults, key=lambda pair: (bool(flaws.nan) > bool(pair[1].nan), pair[0].source, pair[0].order)
            )
            if flaws.nan and not found.nan and birth.then is None:
                birth.then = self._blamed(place)[0]
            return birth
        is_filled = operation.fills and any(isinstance(one, float) and math.isinf(one) for one in values)
        is_filled |= operation.is_literal
        is_carried = bool(parents) and result.numel() > 1
        is_carried &= not flaws.posinf or any(one.posinf for _, one in parents)
        self._order += 1
        if not flaws.nan and (is_filled or is_carried):
            return Birth(Source.MASK, "forward", place, flaws.value, self._order)
        if operation.is_collective:
            return Birth(Source.RECEIVED, "forward", place, flaws.value, self._order)
        birth = self._born(place, operands, result, flaws)
        return replace(birth, cause="all_masked", count=rows) if rows else birth

    def _blamed(self, place: Place) -> tuple[Place, _Forward | None]:
        """In the backward pass, the place is that of the forward call."""
        node = self._node()
        forward = self._forwards.get(private.node_number(node)) if node else None
        if forward is None:
            return place, None
        return forward.place, forward

    def _born(self, place: Place, operands: Sequence[Any], result: Tensor, flaws: Flaws) -> Birth:
        phase = "backward" if self._node() else "optimizer" if self.context.is_updating else "forward"
        blamed, forward = self._blamed(place)
        own_code = site_of_caller(self.context.boundary, in_backward=True) if phase == "backward" else Site()
        # A hook's or a custom Function's own arithmetic says more than its forward call's inputs do.
        is_own_code = any(own_code)
        shown = operands if forward is None or is_own_code else forward.operands
        described = tuple(one if isinstance(one, Operand) else operand_of(one, result) for one in shown)
        op = place.op if is_own_code else blamed.op
        cause = cause_of(op or "", described, result, is_backward=forward is not None and not is_own_code)
        return Birth(
            Source.COMPUTED,
            phase,
            blamed,
            flaws.value,
            self._order,
            described,
            cause,
            sum(flaws),
            own_backward=own_code if is_own_code and forward else None,
        )

    def _samples(self, tensor: Tensor) -> tuple[int, ...] | None:
        """None if this tensor's shape does not tell, as a later one's may. No sample is named if all are bad."""
        size, shape = self.context.batch_size, numbers_of(tensor).shape
        if not size or tensor.layout != torch.strided or size not in shape[:2]:
            return None
        rows = bad_rows(tensor, shape.index(size))
        return tuple(rows) if len(rows) < size and len(rows) <= _MOST_SAMPLES else ()


def _outline(value: Any) -> Any:
    return Operand(tuple(value.shape), dtype_name(value)) if isinstance(value, Tensor) else value


def _taken(
    operation: Operation, values: Sequence[Any], read: Sequence[Any], before: dict[int, Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each input, with those of its entries that went into the result."""
    for tensor in tensors_in(read):
        taken = before.get(id(tensor), tensor)
        if operation.name == "where" and tensor is not values[0]:
            taken = torch.where(values[0] if tensor is values[1] else ~values[0], taken, 0)
        elif operation.name == "masked_fill" and tensor is values[0]:
            taken = taken.masked_fill(values[1], 0)
        yield tensor, taken


def _masked_rows(scores: Tensor, values: Sequence[Any]) -> int:
    return int(scores.amax(values[1]).isneginf().sum())
