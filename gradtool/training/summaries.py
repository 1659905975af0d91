"""A Summary for each live tensor."""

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
from gradtool.training.lists import lists_of
from gradtool.training.ranks import merged_over_mesh

Key = TypeVar("Key")
_COPIED = 4 * SPAN  # elements: the most that is copied at once from a tensor that is not contiguous
_VIEWED = 16 * SPAN  # and the most that one CPU thread takes from one that is


def _blocks(values: Tensor) -> Iterable[Tensor]:
    """Views that an engine takes whole. Spans are cut from the start of each, as from a stored slice."""
    if not values.is_contiguous():
        return live.blocks(values, _COPIED)
    return [values] if values.is_cuda else live.blocks(values, _VIEWED)


def _as_spans(block: Tensor) -> tuple[Tensor, DType, list[int]]:
    """Its bytes, their dtype and their spans."""
    values = live.measurable(block)
    dtype = STORED_TYPES[values.dtype]
    return as_bytes(values), dtype, spans_of(values.nbytes * 8 // dtype.bits)


def _typed(block: Tensor) -> TypedSpans:
    data, dtype, spans = _as_spans(block)
    return TypedSpans(torch_codec.typed(data, dtype), dtype, spans)


def summarize(tensors: Sequence[Tensor], request: Request) -> SummaryTable:
    """Of the whole of each tensor. With DTensors among them, every rank of their meshes must call it."""
    if spread := live.distributed_among(tensors):
        tensors = [live.reduced(tensor) for tensor in tensors]
    table = launch_summaries(tensors, request)()
    if spread:
        parts = list(table.pick(spread))
        table.put(spread, merged_over_mesh([tensors[at] for at in spread], parts, request.orders))
    return table


def launch_summaries(tensors: Sequence[Tensor], request: Request) -> Callable[[], SummaryTable]:
    """Measures this rank's part of each. What a GPU can queue is only queued, and the result waits for that."""
    table = SummaryTable.of_nothing(len(tensors), request.orders)
    alike, rest = lists_of(tensors)
    launches = []
    for members in alike:
        if memory := members.memory():
            table.rows[members.places] = memory.summarize(request).rows
        elif queued := members.queued(request):
            launch = queued.launch()
            launches.append((members.places, launch, live.host_copy(launch.rows)))
        else:
            rest += members.places
    table.put(rest, _one_by_one([tensors[at] for at in rest], request))

    def result() -> SummaryTable:
        for places, launch, rows in launches:
            table.rows[places] = launch.table(rows().numpy()).rows
        # Without Triton, the NaN and Inf in these are yet to be counted.
        uncounted = np.flatnonzero(~np.isfinite(table.rows[:, MAX_ABS])).tolist() if launches else []
        table.put(uncounted, _one_by_one([tensors[at] for at in uncounted], request))
        return table

    return result


def _one_by_one(tensors: Sequence[Tensor], request: Request) -> list[Summary]:
    """Of this rank's part of each, whatever its layout and dtype."""
    if live.has_meta(tensors):
        raise RuntimeError("a meta tensor has no values to measure")
    parts: list[list[Summary]] = [[] for _ in tensors]
    by_device: dict[torch.device, list[tuple[int, Tensor]]] = {}
    for owner, tensor in enumerate(tensors):
        whole = live.local(tensor)
        values = live.in_memory_order(live.stored_values(whole))
        if unstored := whole.numel() - values.numel():
            parts[owner].append(merge([], request.orders)._replace(numel=unstored, zeros=unstored))
        if values.numel():
            by_device.setdefault(values.device, []).extend((owner, block) for block in _blocks(values))
    for device, owned in by_device.items():
        measure = _on_gpu if device.type == "cuda" else _on_cpu
        for (owner, _), summaries in zip(owned, measure([block for _, block in owned], request), strict=True):
            parts[owner] += summaries
    return [merge(spans, request.orders) for spans in parts]


def _on_cpu(blocks: list[Tensor], request: Request) -> list[list[Summary]]:
    runner = live.runner_for(torch.device("cpu"))

    def work(block: Tensor) -> list[Summary]:
        data, dtype, spans = _as_spans(block)
        return runner.engine.summarize(runner.engine.upload(data.numpy().data), dtype, spans, request)

    return [summaries for _, summaries in runner.map(work, blocks, sum(block.nbytes for block in blocks))]


def _on_gpu(blocks: list[Tensor], request: Request) -> list[list[Summary]]:
    """Views are reduced together. A block that needs copying is launched by itself, so that its copy is freed."""
    engine = _gpu_engine(blocks[0])
    viewed = [block.is_contiguous() and block.dtype in STORED_TYPES for block in blocks]
    views = [_typed(block) for block, is_view in zip(blocks, viewed, strict=True) if is_view]
    portable = request._replace(portable=True)
    launches = [
        engine.launch([_typed(block)], portable)
        for block, is_view in zip(blocks, viewed, strict=True)
        if not is_view
    ]
    together, *apart = engine.collect([engine.launch(views, request), *launches])
    spans, lengths, singles = (
        iter(engine.completed(together, views, request)),
        (len(view.spans) for view in views),
        iter(apart),
    )
    return [[next(spans) for _ in range(next(lengths))] if is_view else next(singles) for is_view in viewed]


def _gpu_engine(tensor: Tensor) -> TorchEngine:
    engine = live.runner_for(tensor.device).engine
    assert isinstance(engine, TorchEngine)
    return engine


class DeferredSummaries(Generic[Key]):
    """Measures tensors as they are now, for a backward hook, which must not wait for the GPU."""

    def __init__(self, request: Request) -> None:
        self._request = request._replace(portable=True)
        self._done: dict[Key, Summary] = {}
        self._launched: dict[Key, tuple[TorchEngine, list[Batch]]] = {}

    @eager
    def add(self, key: Key, values: Tensor) -> None:
        if values.is_cuda and values.layout == torch.strided and values.numel():
            engine = _gpu_engine(values)
            typed = _typed(live.in_memory_order(values.detach()))
            self._launched[key] = engine, engine.launch([typed], self._request)
        else:
            (self._done[key],) = summarize([values], self._request._replace(portable=False))

    def take(self) -> dict[Key, Summary]:
        """The latest for each key since the last call."""
        done, launched, self._done, self._launched = self._done, self._launched, {}, {}
        for engine in {engine for engine, _ in launched.values()}:
            queued = {name: batches for name, (owner, batches) in launched.items() if owner is engine}
            for name, spans in zip(queued, engine.collect(list(queued.values())), strict=True):
                done[name] = merge(spans, self._request.orders)
        return done
