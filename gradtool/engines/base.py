"""What an engine does. Whatever is not a hot loop is written once, over `Engine.xp`."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from gradtool.dtypes import DType
from gradtool.engines.difference import Difference, Tolerance
from gradtool.summary import Summary

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from gradtool.engines.distribution import Distribution, SpanToDescribe
    from gradtool.engines.rows import AxisValues

Array = Any  # a numpy array or a torch tensor, used only in ways that the two share
Bytes = Any  # stored values, where the engine works on them: a memoryview, or a uint8 tensor
Steps = tuple[float, float, float, float]


class Request(NamedTuple):
    """What a Summary must hold."""

    orders: tuple[float, ...]  # from `summed_orders`
    portable: bool = False  # give the same bits on every engine; a little slower for p = 1 and 2

    @property
    def is_plain(self) -> bool:
        """Whether the terms of F32, F16 and BF16 values can simply be added in float64, with no scale."""
        return not self.portable and all(p in (1, 2) for p in self.orders)


L2 = Request((2.0,))


class Side(NamedTuple):
    """One dump's part of a chunk."""

    data: Bytes
    dtype: DType
    loss_scale: float


class Term(NamedTuple):
    """An input of a weighted sum. There can be thousands, so the engine loads each when it has room."""

    load: Callable[[int], Bytes]  # into this slot of the engine's buffers
    dtype: DType
    weight: float


class Engine(ABC):
    name: str

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._local = threading.local()

    @property
    @abstractmethod
    def xp(self) -> Any:
        """numpy or torch."""

    @abstractmethod
    def chunk_elements(self, dtype: DType, small: bool) -> int:
        """How many elements to take at once. Ask for a `small` chunk to decode it to float64 arrays."""

    def pass_elements(self, dtype: DType) -> int:
        """The same for the jobs that an engine may do in one pass, with no arrays, such as `compare`."""
        return self.chunk_elements(dtype, small=True)

    def lane(self) -> AbstractContextManager[object]:
        """The context that a thread works in."""
        return nullcontext()

    def buffer(self, nbytes: int, slot: int = 0) -> memoryview:
        """Memory to read a chunk into. It is this thread's until it asks for the same slot again."""
        buffers: dict[int, memoryview] = self._local.__dict__.setdefault("buffers", {})
        if slot not in buffers or len(buffers[slot]) < nbytes:
            buffers[slot] = self._allocate(nbytes)
        return buffers[slot][:nbytes]

    @abstractmethod
    def _allocate(self, nbytes: int) -> memoryview: ...

    @abstractmethod
    def upload(self, buffer: memoryview) -> Bytes: ...

    @abstractmethod
    def download(self, data: Bytes, buffer: memoryview) -> None:
        """Brings changes to `data` back to the buffer that it was uploaded from."""

    @abstractmethod
    def to_host(self, arrays: Sequence[Array]) -> list[NDArray[Any]]:
        """As float64 numpy arrays, in one transfer."""

    @abstractmethod
    def from_host(self, values: Any) -> Array:
        """Numbers as a float64 array of the engine's."""

    @abstractmethod
    def summarize(self, data: Bytes, dtype: DType, spans: list[int], request: Request) -> list[Summary]:
        """One Summary for each of the consecutive spans, none longer than SPAN, that make up the data."""

    def summarize_file(
        self, descriptor: int, offset: int, dtype: DType, spans: list[int], request: Request
    ) -> list[Summary]:
        """A shortcut past `buffer` and `upload`. Empty if the engine has none, or if the read failed."""
        return []

    @abstractmethod
    def compare(self, sides: Sequence[Side], spans: list[int], tolerance: Tolerance) -> list[Difference]:
        """One Difference for each span of the two sides. Its indices count from the span's start."""

    @abstractmethod
    def describe(self, side: Side, spans: Sequence[SpanToDescribe]) -> list[tuple[Distribution, AxisValues]]:
        """For each span, its Distribution and the L2 norms of the finite entries of its rows."""

    @abstractmethod
    def combine(
        self, terms: Sequence[Term], divisor: float, out: Bytes, dtype: DType, spans: list[int]
    ) -> list[tuple[int, int]]:
        """Stores sum(weight * term) / divisor, added in order in float64 and rounded to nearest, in `out`.

        That may be slot 0, which is left alone. For each span, it returns how many entries were finite in
        every term but too large to store, and how many nonzero numbers were stored as zero.
        """

    @abstractmethod
    def decode(self, data: Bytes, dtype: DType) -> Array:
        """A new flat float64 array. Complex values come as their real and imaginary parts in turn."""

    @abstractmethod
    def encode(self, values: Array, dtype: DType, data: Bytes, *, nearest: bool, keep: bool = False) -> None:
        """Stores float64 values in `data` with one rounding, to nearest or toward zero.

        What is too large becomes Inf, or NaN in a type with no Inf, or the largest value in a type with
        neither. With `keep`, a nonfinite value leaves the stored entry as it is.
        """

    @abstractmethod
    def bytes_of(self, values: Array) -> Bytes:
        """A flat float64 array as F64 data, without a copy."""

    def rescale(self, data: Bytes, dtype: DType, steps: Steps, *, nearest: bool) -> None:
        """Scales finite data in place."""
        values = self.decode(data, dtype)
        apply_steps(values, self.from_host(steps))
        self.encode(values, dtype, data, nearest=nearest)


def apply_steps(values: Array, steps: Array) -> None:
    """Scales in place by `Scale.steps`. Given a Python number, CUDA would multiply by its inverse."""
    values *= steps[0]
    values /= steps[1]
    values *= steps[2]
    values *= steps[3]


def finite_entries(xp: Any, values: Array, dtype: DType) -> Array:
    """A boolean column that marks the finite elements. A complex element is finite if both its parts are."""
    finite = xp.isfinite(values).reshape(-1, dtype.parts)
    return finite if dtype.parts == 1 else finite[:, :1] & finite[:, 1:]


def real_values(xp: Any, values: Array, dtype: DType) -> Array:
    """One real number per element: the value itself, or the modulus of a complex value."""
    return values if dtype.parts == 1 else xp.hypot(values[..., 0::2], values[..., 1::2])
