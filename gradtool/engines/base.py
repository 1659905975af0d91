"""The `Engine` interface. Code outside the hot loops is written once for numpy and torch, through `Engine.xp`."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from gradtool.dtypes import DType
from gradtool.engines.difference import Difference, Tolerance
from gradtool.summary import Summary

if TYPE_CHECKING:  # these import numpy, which `gradtool norm` does without
    from numpy.typing import NDArray

    from gradtool.engines.distribution import Distribution, SpanToDescribe
    from gradtool.engines.rows import AxisValues

Array = Any  # a numpy array or a torch tensor, used only through the API that they share
Bytes = Any  # stored values on the engine's device: a memoryview, or a uint8 tensor
Steps = tuple[float, float, float, float]  # from `Scale.steps`


class Request(NamedTuple):
    """Which power sums a Summary must hold, and how they may be computed."""

    orders: tuple[float, ...]  # from `summed_orders`
    portable: bool = False  # bit-identical on every engine; a little slower for p = 1 and 2

    @property
    def is_plain(self) -> bool:
        """Whether p is only 1 or 2 and no portable result is needed, so |x|^p can simply be added up in float64."""
        return not self.portable and all(p in (1, 2) for p in self.orders)


L2 = Request((2.0,))


class Side(NamedTuple):
    """A chunk of one dump's stored values, and the loss scale to divide them by."""

    data: Bytes
    dtype: DType
    loss_scale: float


class Term(NamedTuple):
    """One input of a weighted sum. There can be thousands, so the engine loads each only when it needs it."""

    load: Callable[[int], Bytes]  # reads the values into the given slot of `Engine.buffer`
    dtype: DType
    weight: float


class Engine(ABC):
    """Computes on chunks of stored values. Several threads may share an engine; each has its own buffers."""

    name: str

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._local = threading.local()

    @property
    @abstractmethod
    def xp(self) -> Any:
        """The engine's array library: numpy or torch."""

    @abstractmethod
    def chunk_elements(self, dtype: DType, small: bool) -> int:
        """The number of elements per chunk. Pass `small` if the chunk will be decoded to float64 arrays."""

    def pass_elements(self, dtype: DType) -> int:
        """The number of elements per chunk for `compare` and `describe`, which may need no decoded arrays."""
        return self.chunk_elements(dtype, small=True)

    def lane(self) -> AbstractContextManager[object]:
        """A context manager that each thread enters around its work. On CUDA it selects the thread's stream."""
        return nullcontext()

    def buffer(self, nbytes: int, slot: int = 0) -> memoryview:
        """Host memory to read a chunk into, valid until this thread asks for the same slot again."""
        buffers: dict[int, memoryview] = self._local.__dict__.setdefault("buffers", {})
        if slot not in buffers or len(buffers[slot]) < nbytes:
            buffers[slot] = self._allocate(nbytes)
        return buffers[slot][:nbytes]

    @abstractmethod
    def _allocate(self, nbytes: int) -> memoryview: ...

    @abstractmethod
    def upload(self, buffer: memoryview) -> Bytes:
        """Makes a host buffer's contents available on the engine's device."""

    @abstractmethod
    def download(self, data: Bytes, buffer: memoryview) -> None:
        """Copies `data` back to the host buffer that it was uploaded from."""

    @abstractmethod
    def to_host(self, arrays: Sequence[Array]) -> list[NDArray[Any]]:
        """Converts engine arrays to float64 numpy arrays, in one transfer."""

    @abstractmethod
    def from_host(self, values: Any) -> Array:
        """Converts numbers to a float64 array on the engine's device."""

    @abstractmethod
    def summarize(self, data: Bytes, dtype: DType, spans: list[int], request: Request) -> list[Summary]:
        """One Summary per span (tensor slice). `spans` lists the lengths of the consecutive slices in `data`."""

    def summarize_file(
        self, descriptor: int, offset: int, dtype: DType, spans: list[int], request: Request
    ) -> list[Summary]:
        """Like `summarize`, but reads the file itself. Returns [] if the engine cannot, or if the read failed."""
        return []

    @abstractmethod
    def compare(self, sides: Sequence[Side], spans: list[int], tolerance: Tolerance) -> list[Difference]:
        """Compares two inputs, and returns one Difference per span (tensor slice), indexed from the span's start."""

    @abstractmethod
    def describe(self, side: Side, spans: Sequence[SpanToDescribe]) -> list[tuple[Distribution, AxisValues]]:
        """For each span (tensor slice), its Distribution and the L2 norms of the finite entries of its rows."""

    @abstractmethod
    def combine(
        self, terms: Sequence[Term], divisor: float, out: Bytes, dtype: DType, spans: list[int]
    ) -> list[tuple[int, int]]:
        """Stores sum(weight * term) / divisor in `out`, added in order in float64 and rounded once, to nearest.

        The terms are never loaded into buffer slot 0, so `out` may use it. Returns two counts per span: the entries
        that overflowed though every term was finite, and the nonzero sums that underflowed to zero.
        """

    @abstractmethod
    def decode(self, data: Bytes, dtype: DType) -> Array:
        """Decodes to a new flat float64 array. Complex values come as interleaved real and imaginary parts."""

    @abstractmethod
    def encode(self, values: Array, dtype: DType, data: Bytes, *, nearest: bool, keep: bool = False) -> None:
        """Stores float64 values in `data` with one rounding, to nearest or toward zero.

        An overflow becomes Inf, or NaN in a dtype with no Inf, or the largest value in a dtype with neither. With
        `keep`, a nonfinite value leaves the stored entry unchanged.
        """

    @abstractmethod
    def bytes_of(self, values: Array) -> Bytes:
        """Views a flat float64 array as stored F64 data, without a copy."""

    def rescale(self, data: Bytes, dtype: DType, steps: Steps, *, nearest: bool) -> None:
        """Scales finite values in place by `Scale.steps`, rounding to nearest or toward zero."""
        values = self.decode(data, dtype)
        apply_steps(values, self.from_host(steps))
        self.encode(values, dtype, data, nearest=nearest)


def apply_steps(values: Array, steps: Array) -> None:
    """Scales in place by `Scale.steps`, given as an array: CUDA divides by a Python number inexactly."""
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
