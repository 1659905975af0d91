"""Computes a Summary of each live tensor, with the fastest path that its layout, dtype and device allow."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from gradtool.dtypes import DType
from gradtool.engines import torch_codec
from gradtool.engines.base import Request
from gradtool.engines.summary_table import MAX_ABS, SummaryTable
from gradtool.engines.torch_engine import Batch, TorchEngine, TypedSpans
from gradtool.execution.chunks import spans_of
from gradtool.formats.torch_tensors import STORED_TYPES, as_bytes
from gradtool.summary import SPAN, Summary, merge
from gradtool.training import live
from gradtool.training.eager import eager
from gradtool.training.lists import group_tensors
from gradtool.training.ranks import merge_over_mesh

Key = TypeVar("Key")
_MAX_COPY = 4 * SPAN  # the most elements that are copied at once from a non-contiguous tensor
_MAX_TASK = 16 * SPAN  # the most elements of a contiguous tensor in one CPU task


def _blocks(values: Tensor) -> Iterable[Tensor]:
    """Splits a tensor into views that an engine processes in one call each."""
    if not values.is_contiguous():
        return live.blocks(values, _MAX_COPY)
    return [values] if values.is_cuda else live.blocks(values, _MAX_TASK)


def _as_spans(block: Tensor) -> tuple[Tensor, DType, list[int]]:
    """A block's bytes, its dtype, and the lengths of the spans (fixed-size slices) that it is summarized in."""
    values = live.measurable(block)
    dtype = STORED_TYPES[values.dtype]
    return as_bytes(values), dtype, spans_of(values.nbytes * 8 // dtype.bits)


def _typed(block: Tensor) -> TypedSpans:
    data, dtype, spans = _as_spans(block)
    return TypedSpans(torch_codec.typed(data, dtype), dtype, spans)


def summarize(tensors: Sequence[Tensor], request: Request) -> SummaryTable:
    """The summary of each whole tensor. If any is a DTensor, every rank of its mesh must call this."""
    if distributed := live.dtensor_positions(tensors):
        tensors = [live.reduced(tensor) for tensor in tensors]
    table = launch_summaries(tensors, request)()
    if distributed:
        merge_over_mesh(tensors, table)
    return table


def launch_summaries(tensors: Sequence[Tensor], request: Request) -> Callable[[], SummaryTable]:
    """Starts measuring this rank's shard of each tensor. Returns a function that waits for the results."""
    table = SummaryTable.empty(len(tensors), request.orders)
    alike, rest = group_tensors(tensors)
    launches = []
    for group in alike:
        if native := group.native():
            table.rows[group.places] = native.summarize(request).rows
        elif queued := group.queued(request):
            launch = queued.launch()
            launches.append((group.places, launch, live.host_copy(launch.rows)))
        else:
            rest += group.places
    table.put(rest, _one_by_one([tensors[at] for at in rest], request))

    def result() -> SummaryTable:
        for places, launch, rows in launches:
            table.rows[places] = launch.table(rows().numpy()).rows
        # The foreach path does not count NaN and Inf, so tensors that hold them are measured again.
        uncounted = np.flatnonzero(~np.isfinite(table.rows[:, MAX_ABS])).tolist() if launches else []
        table.put(uncounted, _one_by_one([tensors[at] for at in uncounted], request))
        return table

    return result


def _one_by_one(tensors: Sequence[Tensor], request: Request) -> list[Summary]:
    """The general path: summarizes this rank's shard of each tensor, whatever its layout and dtype."""
    if live.has_meta(tensors):
        raise RuntimeError("a meta tensor has no values to measure")
    parts: list[list[Summary]] = [[] for _ in tensors]
    by_device: dict[torch.device, list[tuple[int, Tensor]]] = {}
    for index, tensor in enumerate(tensors):
        shard = live.local(tensor)
        values = live.in_memory_order(live.stored_values(shard))
        if zeros := shard.numel() - values.numel():  # those that a sparse tensor does not store
            parts[index].append(merge([], request.orders)._replace(numel=zeros, zeros=zeros))
        if values.numel():
            by_device.setdefault(values.device, []).extend((index, block) for block in _blocks(values))
    for device, indexed in by_device.items():
        indices, blocks = zip(*indexed, strict=True)
        measure = _on_gpu if device.type == "cuda" else _on_cpu
        for index, summaries in zip(indices, measure(blocks, request), strict=True):
            parts[index] += summaries
    return [merge(spans, request.orders) for spans in parts]


def _on_cpu(blocks: Sequence[Tensor], request: Request) -> list[list[Summary]]:
    runner = live.runner_for(torch.device("cpu"))

    def work(block: Tensor) -> list[Summary]:
        data, dtype, spans = _as_spans(block)
        return runner.engine.summarize(runner.engine.upload(data.numpy().data), dtype, spans, request)

    return [summaries for _, summaries in runner.map(work, blocks, sum(block.nbytes for block in blocks))]


def _on_gpu(blocks: Sequence[Tensor], request: Request) -> list[list[Summary]]:
    """Summarizes contiguous blocks in one launch, and each other block alone, so that its copy is freed at once."""
    engine, request = _gpu_engine(blocks[0]), request._replace(portable=True)
    views = {
        at: _typed(block)
        for at, block in enumerate(blocks)
        if block.is_contiguous() and block.dtype in STORED_TYPES
    }
    copies = {
        at: engine.launch([_typed(block)], request) for at, block in enumerate(blocks) if at not in views
    }
    of_views, *of_copies = engine.collect([engine.launch(list(views.values()), request), *copies.values()])
    by_block, spans = dict(zip(copies, of_copies, strict=True)), iter(of_views)
    by_block |= {at: [next(spans) for _ in view.spans] for at, view in views.items()}
    return [by_block[at] for at in range(len(blocks))]


def _gpu_engine(tensor: Tensor) -> TorchEngine:
    engine = live.runner_for(tensor.device).engine
    assert isinstance(engine, TorchEngine)
    return engine


class DeferredSummaries(Generic[Key]):
    """Measures tensors now and reads the results later, so that a backward hook need not wait for the GPU."""

    def __init__(self, request: Request) -> None:
        self._request = request._replace(portable=True)
        self._done: dict[Key, Summary] = {}
        self._launched: dict[Key, tuple[TorchEngine, list[Batch]]] = {}

    @eager
    def add(self, key: Key, values: Tensor) -> None:
        """Measures the tensor's current values, on a GPU without a sync."""
        if values.is_cuda and values.layout == torch.strided and values.numel():
            engine = _gpu_engine(values)
            typed = _typed(live.in_memory_order(values.detach()))
            self._launched[key] = engine, engine.launch([typed], self._request)
        else:
            (self._done[key],) = summarize([values], self._request._replace(portable=False))

    def take(self) -> dict[Key, Summary]:
        """Returns and clears the latest summary of each key. This waits for the GPU."""
        done, launched, self._done, self._launched = self._done, self._launched, {}, {}
        for engine in {engine for engine, _ in launched.values()}:
            queued = {key: batches for key, (used, batches) in launched.items() if used is engine}
            for key, spans in zip(queued, engine.collect(list(queued.values())), strict=True):
                done[key] = merge(spans, self._request.orders)
        return done
