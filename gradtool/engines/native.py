"""The default engine on CPU: the C kernels, with numpy imported only by jobs that need arrays."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from gradtool.dtypes import F32, DType, FloatFormat, code_values
from gradtool.engines import _kernels
from gradtool.engines.base import Array, Bytes, Engine, Request, Steps
from gradtool.summary import SPAN, Summary

if TYPE_CHECKING:
    from numpy.typing import NDArray

STORAGE = ("F64", "F32", "F16", "BF16", "C64", "TABLE8", "TABLE4", "I16", "U16", "I32", "U32", "I64", "U64")
_BYTE_VALUES = {
    "BOOL": [0] + [1] * 255,
    "U8": list(range(256)),
    "I8": [*range(128), *range(-128, 0)],
}


@cache
def _packed(dtype: DType) -> bytes:
    """The dtype as the kernels' Format struct."""
    table: list[float] = []
    if dtype.bits <= 8:
        table += _BYTE_VALUES.get(dtype.name) or code_values(dtype)
    storage = STORAGE.index(f"TABLE{dtype.bits}" if table else dtype.name)
    encoding = dtype.encoding or FloatFormat(0, 0, 0, None, None)
    fields = [-1 if field is None else field for field in encoding]
    return struct.pack("256d8q", *table, *[0] * (256 - len(table)), storage, dtype.bits, *fields)


def _part_format(dtype: DType) -> bytes:
    return _packed(F32 if dtype.kind == "complex" else dtype)


@cache
def _numpy() -> Any:
    import numpy

    # Once glibc has seen a block this large freed, it keeps freed blocks for reuse. Otherwise each temporary
    # array is mapped and faulted in anew, which takes longer than the arithmetic on it.
    numpy.empty(30_000_000, "uint8")
    return numpy


class NativeEngine(Engine):
    name = "native"

    def __init__(self, threads: int, instructions: str | None = None) -> None:
        super().__init__(threads)
        self._instructions = instructions or _kernels.instruction_sets()[0]

    @property
    def xp(self) -> Any:
        return _numpy()

    def chunk_elements(self, dtype: DType, small: bool) -> int:
        # Decoded, one span fills the cache. Otherwise `summarize_file` reads one at a time.
        return SPAN if small else 16 * SPAN

    def _allocate(self, nbytes: int) -> memoryview:
        # Page-aligned, unlike a bytearray, so that no vector load straddles two cache lines.
        return memoryview(mmap.mmap(-1, max(nbytes, 1 << 20), flags=mmap.MAP_PRIVATE))

    def upload(self, buffer: memoryview) -> Bytes:
        return buffer

    def download(self, data: Bytes, buffer: memoryview) -> None:
        """They are the same memory."""

    def to_host(self, arrays: Sequence[Array]) -> list[NDArray[Any]]:
        return [self.from_host(array) for array in arrays]

    def from_host(self, values: Any) -> Array:
        return self.xp.asarray(values, dtype="float64")

    def summarize(self, data: Bytes, dtype: DType, spans: list[int], request: Request) -> list[Summary]:
        return list(
            map(Summary._make, _kernels.summarize(self._instructions, _packed(dtype), data, spans, *request))
        )

    def summarize_file(
        self, descriptor: int, offset: int, dtype: DType, spans: list[int], request: Request
    ) -> list[Summary]:
        # The GIL is released once for many spans; taking it back after each would stall the other threads.
        buffer = self.buffer(dtype.nbytes(SPAN))
        fields = _kernels.summarize(
            self._instructions, _packed(dtype), buffer, spans, *request, descriptor, offset
        )
        return list(map(Summary._make, fields))

    def decode(self, data: Bytes, dtype: DType) -> Array:
        values = self.xp.empty(len(data) * 8 // dtype.bits * dtype.parts)
        _kernels.decode(self._instructions, _part_format(dtype), data, values)
        return values

    def encode(self, values: Array, dtype: DType, data: Bytes, *, nearest: bool, keep: bool = False) -> None:
        _kernels.encode(self._instructions, _part_format(dtype), data, values, nearest, keep)

    def bytes_of(self, values: Array) -> Bytes:
        return values.view("uint8")

    def rescale(self, data: Bytes, dtype: DType, steps: Steps, *, nearest: bool) -> None:
        _kernels.rescale(self._instructions, _part_format(dtype), data, steps, nearest)
