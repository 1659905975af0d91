"""The engine for CUDA, and for CPUs without the C kernels. Pinning, streams and Triton differ between them."""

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

# Device bytes per element at the peak of each kind of work, with room for the allocator's slack.
_PLAIN_SUM_COST = 32
_ARRAY_COST = 128
_PLAIN_TYPES = ("F32", "F16", "BF16")
MIN_LANE_MEMORY = 2 * SPAN * _ARRAY_COST  # one span of complex values


class TypedSpans(NamedTuple):
    """Consecutive spans of one dtype, on the device."""

    values: Tensor  # flat, as `torch_codec.typed` gives them
    dtype: DType
    spans: list[int]


class Batch(NamedTuple):
    """Spans whose summaries are still on the device."""

    places: list[int]
    orders: tuple[float, ...]
    rows: Tensor  # of a SummaryTable


class TorchEngine(Engine):
    """Each thread is a lane, with its own pinned buffers and stream: it reads while the others compute."""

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

    def _elements(self, cost: int) -> int:
        return max(1, self._lane_memory // cost // SPAN) * SPAN

    def chunk_elements(self, dtype: DType, small: bool) -> int:
        # Undecoded, a chunk takes a quarter of the lane's memory, and is reduced a batch at a time.
        return self._elements(_ARRAY_COST * dtype.parts if small else max(dtype.bits, 16) // 2)

    @contextmanager
    def lane(self) -> Iterator[None]:
        if self._on_gpu and not hasattr(self._local, "stream"):
            self._local.stream = torch.cuda.Stream(self.device)
        try:
            # A lane's tensors are made, used and freed on its one stream, so none needs record_stream.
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
        # From pageable memory CUDA stages the bytes before it returns, so the source may be freed at once.
        return torch.tensor(values, dtype=torch.float64, device="cpu").to(self.device, non_blocking=True)

    def summarize(self, data: Tensor, dtype: DType, spans: list[int], request: Request) -> list[Summary]:
        inputs = [TypedSpans(torch_codec.typed(data, dtype), dtype, spans)]
        return self.completed(self.collect([self.launch(inputs, request)])[0], inputs, request)

    def completed(
        self, summaries: list[Summary], inputs: Sequence[TypedSpans], request: Request
    ) -> list[Summary]:
        """The quick sums assume finite values. Spans that turn out to hold others are measured again."""
        failed = [at for at, summary in enumerate(summaries) if not math.isfinite(summary.max_abs)]
        if failed:
            singles = [
                TypedSpans(values, typed.dtype, [count])
                for typed in inputs
                for values, count in zip(
                    typed.values.split([count * typed.dtype.parts for count in typed.spans]),
                    typed.spans,
                    strict=True,
                )
            ]
            (again,) = self.collect(
                [self.launch([singles[at] for at in failed], request._replace(portable=True))]
            )
            for at, summary in zip(failed, again, strict=True):
                summaries[at] = summary
        return summaries

    def launch(self, inputs: Sequence[TypedSpans], request: Request) -> list[Batch]:
        """Queues the work without waiting for it. Only a portable request is right for nonfinite values."""
        kinds: dict[DType, tuple[list[TypedSpans], list[int]]] = {}
        count = 0
        for typed in inputs:
            alike, places = kinds.setdefault(typed.dtype, ([], []))
            alike.append(typed)
            places += range(count, count + len(typed.spans))
            count += len(typed.spans)
        return [
            batch for alike, places in kinds.values() for batch in self._launch_alike(alike, places, request)
        ]

    def _launch_alike(self, inputs: list[TypedSpans], places: list[int], request: Request) -> Iterator[Batch]:
        dtype = inputs[0].dtype
        if self._triton:
            addresses = [
                values.data_ptr() + dtype.nbytes(start)
                for values, _, spans in inputs
                for start in accumulate(spans[:-1], initial=0)
            ]
            sizes = [size for typed in inputs for size in typed.spans]
            if kernels := self._triton.list_of(dtype, addresses, sizes, request):
                yield Batch(places, request.orders, kernels.launch().rows)
                return
        matrices = [one for values, _, spans in inputs for one in span_matrices(values, spans, dtype.parts)]
        plain = request.is_plain and dtype.name in _PLAIN_TYPES
        for rows, matrix in batched(
            torch, matrices, self._elements(_PLAIN_SUM_COST if plain else _ARRAY_COST)
        ):
            table = _plain_sums(matrix, request) if plain else _any_sums(matrix, dtype, request)
            yield Batch([places[row] for row in rows], request.orders, table)

    def collect(self, launches: Sequence[list[Batch]]) -> list[list[Summary]]:
        """For each launch, its spans' summaries."""
        tables = iter(self.to_host([batch.rows for batches in launches for batch in batches]))
        found = [
            dict(
                pair
                for batch in batches
                for pair in zip(batch.places, SummaryTable(next(tables), batch.orders), strict=True)
            )
            for batches in launches
        ]
        return [[summaries[place] for place in range(len(summaries))] for summaries in found]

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
            # The last two steps are powers of two, and these dtypes cannot take float64 out of its range.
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
    largest = torch.linalg.vector_norm(matrix, math.inf, 1)
    nonzero = torch.linalg.vector_norm(matrix, 0, 1, dtype=torch.float32)  # exact, as SPAN is under 2^24
    totals = {}
    if request.orders:
        wide = matrix.double()
        for p in sorted(request.orders):
            totals[p] = (wide.square_() if p == 2 else wide.abs_()).sum(1)
    sizes = torch.full_like(nonzero, matrix.shape[1], dtype=torch.float64)
    return plain_rows(sizes, nonzero, largest, [totals[p] for p in request.orders])


def _any_sums(matrix: Tensor, dtype: DType, request: Request) -> Tensor:
    """Rows of a SummaryTable."""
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
