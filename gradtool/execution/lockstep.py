"""Reads several dumps in lockstep: the same elements of each, whatever their dtypes and slicing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradtool.dtypes import DType
from gradtool.dumps.dump import Tensor
from gradtool.dumps.gather import read_elements
from gradtool.engines.base import Engine
from gradtool.execution.chunks import Chunk, plan_chunks
from gradtool.execution.measure import Fold, Part
from gradtool.execution.runner import Runner

Group = tuple[Tensor, ...]  # the same tensor in each dump


def fold_in_lockstep(
    runner: Runner,
    groups: Sequence[Group],
    work: Callable[[Chunk[Group]], list[Part]],
    fold: Fold[Part, Any],
    *,
    most_elements: Callable[[DType], int],
    sequential: bool = False,
) -> None:
    """Runs `work` on every chunk of the groups, and merges its results under each group's first tensor name.

    `work` returns one partial result for each piece of a tensor in the chunk, or an empty list.
    """
    owners = ((group, group[0].numel, tuple([tensor.dtype for tensor in group]), True) for group in groups)
    chunks = plan_chunks(owners, most_elements)
    nbytes = sum(tensor.nbytes for group in groups for tensor in group)
    for chunk, parts in runner.map(work, chunks, nbytes, sequential=sequential):
        if parts:
            fold.add((group[0].name for group in chunk.owners), chunk.spans, parts)


def read_side(engine: Engine, chunk: Chunk[Group], side: int, slot: int) -> memoryview:
    """Reads one dump's elements of the chunk into one of the engine's buffers, and returns that buffer."""
    dtype = chunk.dtypes[side]
    buffer = engine.buffer(dtype.nbytes(sum(chunk.spans)), slot)
    for group, start, within in chunk.stretches():
        read_elements(group[side], start, buffer[dtype.nbytes(within.start) : dtype.nbytes(within.stop)])
    return buffer
