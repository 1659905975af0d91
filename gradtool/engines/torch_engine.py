"""The torch engine: for CUDA, and for CPUs where the C kernels are not built."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradtool.dtypes import DType
from gradtool.engines import array_combine, array_compare, array_describe, torch_codec
from gradtool.engines.base import L2, Engine, Request, Side, Steps, Term
from gradtool.engines.difference import Difference, Tolerance
from gradtool.engines.distribution import Distribution, SpanToDescribe
from gradtool.engines.matrices import batched, span_matrices
from gradtool.engines.power_sums import finite_magnitudes, power_sum
from gradtool.engines.rows import AxisValues
from gradtool.engines.summary_table import SummaryTable
from gradtool.engines.torch_lists import plain_rows
from gradtool.engines.triton_check import TritonKernels
from gradtool.errors import EngineError
from gradtool.summary import SPAN, Summary

# Peak device bytes per element for each kind of work, including the allocator's overhead.
_PLAIN_SUM_BYTES = 32
_ARRAY_BYTES = 128
_PLAIN_TYPES = ("F32", "F16", "BF16")
MIN_LANE_MEMORY = 2 * SPAN * _ARRAY_BYTES  # one span of complex values


class TypedSpans(NamedTuple):
    """Consecutive spans (tensor slices) of one dtype, on the device."""

    values: Tensor  # flat, from `torch_codec.typed`
    dtype: DType
    spans: list[int]


class Batch(NamedTuple):
    """Queued summaries of some spans (tensor slices), still on the device."""

    positions: list[int]  # each span's position in the launch
    orders: tuple[float, ...]
    rows: Tensor  # SummaryTable rows


class TorchEngine(Engine):
    """Computes with torch operations, or with Triton kernels where they apply.

    Each thread is a "lane", with its own pinned buffers, CUDA stream and `lane_memory` bytes of device memory. So
    one lane reads from storage while the others compute.
    """

    name = "torch"

    def __init__(
        self, threads: int, device: torch.device, lane_memory: int, triton: TritonKernels | None = None
    ) -> None:
        super().__init__(threads)
        self.device, self._triton = device, triton
        self._on_gpu = device.type == "cuda"
        self._lane_memory = lane_memory

    @property
    def xp(self) -> Any:
        return torch

    def _elements(self, bytes_per_element: int) -> int:
        """The number of elements that fit in one thread's device memory, as a multiple of SPAN."""
        return max(1, self._lane_memory // bytes_per_element // SPAN) * SPAN

    def chunk_elements(self, dtype: DType, small: bool) -> int:
        # A large chunk takes a quarter of the lane's memory as stored, and is decoded one batch at a time.
        return self._elements(_ARRAY_BYTES * dtype.parts if small else max(dtype.bits, 16) // 2)

    @contextmanager
    def lane(self) -> Iterator[None]:
        if self._on_gpu and not hasattr(self._local, "stream"):
            self._local.stream = torch.cuda.Stream(self.device)
        try:
            # A lane's tensors are allocated, used and freed on one stream, so none needs record_stream.
            with torch.cuda.stream(self._local.stream) if self._on_gpu else torch.no_grad():
                yield
        except torch.cuda.OutOfMemoryError as error:
            raise EngineError(
                f"{self.device} ran out of memory; lower --device-memory, or use --device cpu"
            ) from error

    def buffer(self, nbytes: int, slot: int = 0) -> memoryview:
        # An upload only queues its copy. Refilling the buffer before that ends would change what arrives.
        if self._on_gpu and slot in (uploaded := self._local.__dict__.setdefault("slots_in_use", set())):
            torch.cuda.current_stream(self.device).synchronize()
            uploaded.clear()
        self._local.__dict__.setdefault("slots_in_use", set()).add(slot)
        return super().buffer(nbytes, slot)

    def _allocate(self, nbytes: int) -> memoryview:
        return torch.empty(nbytes, dtype=torch.uint8, pin_memory=self._on_gpu).numpy().data

    def upload(self, buffer: memoryview) -> Tensor:
        return torch.frombuffer(buffer, dtype=torch.uint8).to(self.device, non_blocking=True)

    def download(self, data: Tensor, buffer: memoryview) -> None:
        torch.frombuffer(buffer, dtype=torch.uint8).copy_(data)

    def to_host(self, arrays: Sequence[Tensor]) -> list[NDArray[Any]]:
        if not arrays:
            return []
        flat = torch.cat([array.reshape(-1).double() for array in arrays]).cpu().numpy()
        pieces = np.split(flat, np.cumsum([array.numel() for array in arrays[:-1]], dtype=int))
        return [piece.reshape(array.shape) for piece, array in zip(pieces, arrays, strict=True)]

    def from_host(self, values: Any) -> Tensor:
        # CUDA copies pageable memory to a staging buffer before it returns, so the source may be freed at once.
        return torch.tensor(values, dtype=torch.float64, device="cpu").to(self.device, non_blocking=True)

    def summarize(self, data: Tensor, dtype: DType, spans: list[int], request: Request) -> list[Summary]:
        values = torch_codec.typed(data, dtype)
        (summaries,) = self.collect([self.launch([TypedSpans(values, dtype, spans)], request)])
        # The plain sums assume finite values, so spans that turn out to hold NaN or Inf are measured again.
        if failed := [at for at, summary in enumerate(summaries) if not math.isfinite(summary.max_abs)]:
            pieces = values.split([count * dtype.parts for count in spans])
            inputs = [TypedSpans(pieces[at], dtype, [spans[at]]) for at in failed]
            (again,) = self.collect([self.launch(inputs, request._replace(portable=True))])
            for at, summary in zip(failed, again, strict=True):
                summaries[at] = summary
        return summaries

    def launch(self, inputs: Sequence[TypedSpans], request: Request) -> list[Batch]:
        """Queues a summary of each tensor slice, without waiting. Only a portable request counts NaN and Inf."""
        by_dtype: dict[DType, tuple[list[TypedSpans], list[int]]] = {}
        count = 0
        for typed in inputs:
            same_dtype, positions = by_dtype.setdefault(typed.dtype, ([], []))
            same_dtype.append(typed)
            positions += range(count, count + len(typed.spans))
            count += len(typed.spans)
        return [
            batch
            for same_dtype, positions in by_dtype.values()
            for batch in self._launch_dtype(same_dtype, positions, request)
        ]

    def _launch_dtype(
        self, inputs: list[TypedSpans], positions: list[int], request: Request
    ) -> Iterator[Batch]:
        dtype = inputs[0].dtype
        if self._triton:
            addresses = [
                values.data_ptr() + dtype.nbytes(start)
                for values, _, spans in inputs
                for start in accumulate(spans[:-1], initial=0)
            ]
            sizes = [size for typed in inputs for size in typed.spans]
            if kernels := self._triton.list_of(dtype, addresses, sizes, request):
                yield Batch(positions, request.orders, kernels.launch().rows)
                return
        matrices = [view for values, _, spans in inputs for view in span_matrices(values, spans, dtype.parts)]
        plain = request.is_plain and dtype.name in _PLAIN_TYPES
        for rows, matrix in batched(
            torch, matrices, self._elements(_PLAIN_SUM_BYTES if plain else _ARRAY_BYTES)
        ):
            table = _plain_sums(matrix, request) if plain else _general_sums(matrix, dtype, request)
            yield Batch([positions[row] for row in rows], request.orders, table)

    def collect(self, launches: Sequence[list[Batch]]) -> list[list[Summary]]:
        """Waits for the queued launches, and returns each one's summaries, copied to the host in one transfer."""
        tables = iter(self.to_host([batch.rows for batches in launches for batch in batches]))
        results = []
        for batches in launches:
            by_span: dict[int, Summary] = {}
            for batch in batches:
                by_span.update(zip(batch.positions, SummaryTable(next(tables), batch.orders), strict=True))
            results.append([by_span[at] for at in range(len(by_span))])
        return results

    def compare(self, sides: Sequence[Side], spans: list[int], tolerance: Tolerance) -> list[Difference]:
        return array_compare.compare(self, sides, spans, tolerance)

    def describe(self, side: Side, spans: Sequence[SpanToDescribe]) -> list[tuple[Distribution, AxisValues]]:
        return array_describe.describe(self, side, spans)

    def combine(
        self, terms: Sequence[Term], divisor: float, out: Tensor, dtype: DType, spans: list[int]
    ) -> list[tuple[int, int]]:
        return array_combine.combine(self, terms, divisor, out, dtype, spans)

    def rescale(self, data: Tensor, dtype: DType, steps: Steps, *, nearest: bool) -> None:
        size = len(data) * 8 // dtype.bits
        if self._triton and (kernels := self._triton.list_of(dtype, [data.data_ptr()], [size], L2)):
            # The last two steps are powers of two, and products of these dtypes stay within float64.
            kernels.clip_(steps[0] * steps[2] * steps[3], self.from_host(steps[1]), nearest=nearest)
        else:
            super().rescale(data, dtype, steps, nearest=nearest)

    def decode(self, data: Tensor, dtype: DType) -> Tensor:
        return torch_codec.widened(torch_codec.typed(data, dtype), dtype)

    def encode(
        self, values: Tensor, dtype: DType, data: Tensor, *, nearest: bool, keep: bool = False
    ) -> None:
        torch_codec.encode(values, dtype, data, nearest=nearest, keep=keep)

    def bytes_of(self, values: Tensor) -> Tensor:
        return values.view(torch.uint8)


def _plain_sums(matrix: Tensor, request: Request) -> Tensor:
    """One SummaryTable row per matrix row. The fast path, for finite F32, F16 or BF16 values and p = 1 or 2."""
    largest = torch.linalg.vector_norm(matrix, math.inf, 1)
    nonzero = torch.linalg.vector_norm(matrix, 0, 1, dtype=torch.float32)  # exact, as SPAN is under 2^24
    totals = {}
    if request.orders:
        wide = matrix.double()
        for p in sorted(request.orders):
            totals[p] = (wide.square_() if p == 2 else wide.abs_()).sum(1)
    sizes = torch.full_like(nonzero, matrix.shape[1], dtype=torch.float64)
    return plain_rows(sizes, nonzero, largest, [totals[p] for p in request.orders])


def _general_sums(matrix: Tensor, dtype: DType, request: Request) -> Tensor:
    """One SummaryTable row per matrix row, for any dtype, norm order and values."""
    values = torch_codec.widened(matrix, dtype)
    if dtype.kind == "complex":
        values.square_()
        values = values[:, 0::2] + values[:, 1::2]
        # torch's square root is exactly rounded on CUDA, but not on the CPU.
        values = torch.from_numpy(np.sqrt(values.numpy())) if values.is_cpu else values.sqrt_()
    counts = [
        mask.sum(1, dtype=torch.float32).double()
        for mask in (values.isnan(), values.isposinf(), values.isneginf(), values == 0)
    ]
    values = finite_magnitudes(torch, values)
    largest = values.amax(1)
    sums = [column for p in request.orders for column in power_sum(torch, values, largest, p)]
    return torch.stack([torch.full_like(largest, values.shape[1]), *counts, largest, *sums], 1)
