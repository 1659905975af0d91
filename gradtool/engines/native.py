"""The default CPU engine, which calls the C kernels. It imports numpy only for jobs that need arrays."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from gradtool.dtypes import F32, F64, DType, FloatFormat, code_values
from gradtool.engines import _kernels
from gradtool.engines.base import L2, Array, Bytes, Engine, Request, Side, Steps, Term
from gradtool.engines.difference import Difference, Tolerance
from gradtool.summary import SPAN, Summary

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from gradtool.engines.distribution import Distribution, SpanToDescribe
    from gradtool.engines.rows import AxisValues

STORAGE = ("F64", "F32", "F16", "BF16", "C64", "TABLE8", "TABLE4", "I16", "U16", "I32", "U32", "I64", "U64")
_MAX_TERMS = 8  # MOST_TERMS in call_combine.h
_BYTE_VALUES = {
    "BOOL": [0] + [1] * 255,
    "U8": list(range(256)),
    "I8": [*range(128), *range(-128, 0)],
}


@cache
def packed_format(dtype: DType) -> bytes:
    """Packs a dtype as the C kernels' Format struct (c/base.h)."""
    table: list[float] = []
    if dtype.bits <= 8:
        table += _BYTE_VALUES.get(dtype.name) or code_values(dtype)
    storage = STORAGE.index(f"TABLE{dtype.bits}" if table else dtype.name)
    encoding = dtype.encoding or FloatFormat(0, 0, 0, None, None)
    fields = [-1 if field is None else field for field in encoding]
    return struct.pack("256d8q", *table, *[0] * (256 - len(table)), storage, dtype.bits, *fields)


def _part_format(dtype: DType) -> bytes:
    """Like `packed_format`, but treats complex values as pairs of F32."""
    return packed_format(F32 if dtype.kind == "complex" else dtype)


def _single_span(side: Side, spans: list[int], at: int) -> Side:
    start = side.dtype.nbytes(sum(spans[:at]))
    return side._replace(data=side.data[start : start + side.dtype.nbytes(spans[at])])


def _l2_summary(numel: int, zeros: int, largest: float, squares: float) -> Summary:
    return Summary(numel, 0, 0, 0, zeros, largest, L2.orders, (1.0, squares))


@cache
def _numpy() -> Any:
    import numpy

    # Freeing a block this large raises glibc's mmap threshold, so that it reuses freed blocks. Otherwise every
    # temporary array takes new page faults, which cost more than the arithmetic on it.
    numpy.empty(30_000_000, "uint8")
    return numpy


class NativeEngine(Engine):
    """Runs the C kernels with the given instruction set, or by default the fastest that this CPU has."""

    name = "native"

    def __init__(self, threads: int, instructions: str | None = None) -> None:
        super().__init__(threads)
        self.instructions = instructions or _kernels.instruction_sets()[0]

    @property
    def xp(self) -> Any:
        return _numpy()

    def chunk_elements(self, dtype: DType, small: bool) -> int:
        # One decoded span fills the CPU cache. Large chunks are fine for `summarize_file`, which reads span by span.
        return SPAN if small else 16 * SPAN

    def pass_elements(self, dtype: DType) -> int:
        # 2 MB: smaller chunks add Python overhead, and larger ones fall out of the CPU cache.
        return (16 << 20) // max(dtype.bits, 16)

    def _allocate(self, nbytes: int) -> memoryview:
        # Page-aligned, unlike a bytearray, so that no vector load straddles two cache lines.
        return memoryview(mmap.mmap(-1, max(nbytes, 1 << 20), flags=mmap.MAP_PRIVATE))

    def upload(self, buffer: memoryview) -> Bytes:
        return buffer

    def download(self, data: Bytes, buffer: memoryview) -> None:
        """Does nothing, since `upload` made no copy."""

    def to_host(self, arrays: Sequence[Array]) -> list[NDArray[Any]]:
        return [self.from_host(array) for array in arrays]

    def from_host(self, values: Any) -> Array:
        return self.xp.asarray(values, dtype="float64")

    def summarize(self, data: Bytes, dtype: DType, spans: list[int], request: Request) -> list[Summary]:
        return list(
            map(
                Summary._make,
                _kernels.summarize(self.instructions, packed_format(dtype), data, spans, *request),
            )
        )

    def summarize_file(
        self, descriptor: int, offset: int, dtype: DType, spans: list[int], request: Request
    ) -> list[Summary]:
        # The GIL is released once for many spans; taking it back after each would stall the other threads.
        buffer = self.buffer(dtype.nbytes(SPAN))
        fields = _kernels.summarize(
            self.instructions, packed_format(dtype), buffer, spans, *request, descriptor, offset
        )
        return list(map(Summary._make, fields))

    def compare(self, sides: Sequence[Side], spans: list[int], tolerance: Tolerance) -> list[Difference]:
        # The kernel handles only real values that are exact in float64, and whose squares fit it.
        if any(side.dtype.name in ("C64", "I64", "U64") for side in sides):
            return self._compare_arrays(sides, spans, tolerance)
        a, b = ((packed_format(dtype), data, loss_scale) for data, dtype, loss_scale in sides)
        differences = []
        for at, fields in enumerate(_kernels.compare(self.instructions, *a, *b, spans, *tolerance)):
            summary_a, summary_b, summary_gap = (_l2_summary(spans[at], *figures) for figures in fields[:3])
            if (
                summary_a.squares_fit_float64
                and summary_b.squares_fit_float64
                and summary_gap.squares_fit_float64
            ):
                differences.append(Difference(summary_a, summary_b, summary_gap, *fields[3:]))
            else:
                single = [_single_span(side, spans, at) for side in sides]
                differences += self._compare_arrays(single, [spans[at]], tolerance)
        return differences

    def _compare_arrays(
        self, sides: Sequence[Side], spans: list[int], tolerance: Tolerance
    ) -> list[Difference]:
        from gradtool.engines import array_compare

        return array_compare.compare(self, sides, spans, tolerance)

    def describe(self, side: Side, spans: Sequence[SpanToDescribe]) -> list[tuple[Distribution, AxisValues]]:
        from gradtool.engines import array_describe, native_describe

        described = native_describe.describe(self.instructions, packed_format(side.dtype), side, spans)
        for at, span in enumerate(spans):
            if not (
                span.summary.squares_fit_float64
                and span.summary.unscaled(side.loss_scale).squares_fit_float64
            ):
                single = _single_span(side, [other.summary.numel for other in spans], at)
                (described[at],) = array_describe.describe(self, single, [span])
        return described

    def combine(
        self, terms: Sequence[Term], divisor: float, out: Bytes, dtype: DType, spans: list[int]
    ) -> list[tuple[int, int]]:
        kernel_supports = not {"C64", "F4"} & {dtype.name, *(term.dtype.name for term in terms)}
        if kernel_supports and (loaded := self._load_terms(terms, spans)):
            return _kernels.combine(self.instructions, packed_format(dtype), out, loaded, divisor, spans)
        from gradtool.engines import array_combine

        return array_combine.combine(self, terms, divisor, out, dtype, spans)

    def _load_terms(self, terms: Sequence[Term], spans: list[int]) -> list[tuple[bytes, Bytes, float]]:
        """Loads at most _MAX_TERMS terms for the kernel, replacing earlier ones by their float64 partial sum.

        Returns [] if a partial sum overflows.
        """
        loaded: list[tuple[bytes, Bytes, float]] = []
        slot, spare_slot = _MAX_TERMS + 1, _MAX_TERMS + 2
        for load, dtype, weight in terms:
            if len(loaded) == _MAX_TERMS:
                partial_sum = self.buffer(F64.nbytes(sum(spans)), slot)
                counts = _kernels.combine(
                    self.instructions, packed_format(F64), partial_sum, loaded, 1, spans
                )
                if any(overflowed for overflowed, _ in counts):
                    return []
                loaded, slot, spare_slot = [(packed_format(F64), partial_sum, 1)], spare_slot, slot
            loaded.append((packed_format(dtype), load(1 + len(loaded)), weight))
        return loaded

    def decode(self, data: Bytes, dtype: DType) -> Array:
        values = self.xp.empty(len(data) * 8 // dtype.bits * dtype.parts)
        _kernels.decode(self.instructions, _part_format(dtype), data, values)
        return values

    def encode(self, values: Array, dtype: DType, data: Bytes, *, nearest: bool, keep: bool = False) -> None:
        _kernels.encode(self.instructions, _part_format(dtype), data, values, nearest, keep)

    def bytes_of(self, values: Array) -> Bytes:
        return values.view("uint8")

    def rescale(self, data: Bytes, dtype: DType, steps: Steps, *, nearest: bool) -> None:
        _kernels.rescale(self.instructions, _part_format(dtype), data, steps, nearest)
