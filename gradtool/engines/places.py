"""Locates the NaN and Inf entries of a slice of a tensor, as indices in the whole tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradtool.dtypes import DType
from gradtool.engines.base import Bytes, Engine, finite_entries
from gradtool.engines.indices import Index, index_of
from gradtool.engines.matrices import row_blocks
from gradtool.engines.rows import MAX_AXIS_LENGTH, AxisValues, merge_axis
from gradtool.summary import Summary


class Places(NamedTuple):
    """Where the nonfinite entries of a tensor are: their first few indices, and their counts per row and column."""

    indices: tuple[Index, ...]
    axes: tuple[
        list[AxisValues], list[AxisValues]
    ]  # counts per row and per column; empty for a very long axis

    def merged(self, others: Sequence[Places], max_indices: int) -> Places:
        parts = [self, *others]
        rows, columns = ([counts for places in parts for counts in places.axes[axis]] for axis in (0, 1))
        indices = sorted(index for places in parts for index in places.indices)[:max_indices]
        return Places(tuple(indices), (_merged(rows), _merged(columns)))

    def full(self, shape: Sequence[int]) -> tuple[list[int], list[int]]:
        """The rows and the columns in which every entry is nonfinite."""
        rows, columns = (
            [
                counts.first + int(at)
                for counts in _merged(self.axes[axis])
                for at in np.flatnonzero(counts.values == math.prod(shape) // shape[axis])
            ]
            for axis in (0, 1)
        )
        return rows, columns


def _merged(counts: list[AxisValues]) -> list[AxisValues]:
    return [merge_axis(counts, np.add)] if counts else []


def nonfinite_mask(engine: Engine, data: Bytes, dtype: DType, summary: Summary) -> NDArray[np.bool_]:
    if summary.nonfinite == summary.numel:
        return np.ones(summary.numel, bool)
    (finite,) = engine.to_host([finite_entries(engine.xp, engine.decode(data, dtype), dtype)])
    return np.asarray(finite[:, 0] == 0)


def first_indices(mask: NDArray[np.bool_], start: int, shape: Sequence[int], max_indices: int) -> list[Index]:
    """The indices of the first `max_indices` marked entries. The mask begins at element `start` of the tensor."""
    indices: list[Index] = []
    at = 0
    while len(indices) < max_indices and at < len(mask):
        at += int(mask[at:].argmax())
        if not mask[at]:
            break
        indices.append(index_of(start + at, shape))
        at += 1
    return indices


def find_places(
    mask: NDArray[np.bool_], start: int, shape: Sequence[int], offsets: Sequence[int] | None, max_indices: int
) -> Places:
    """Locates the marked entries of a mask that begins at element `start` of the slice at `offsets`."""
    origin = offsets or [0] * len(shape)
    indices = [
        tuple(map(sum, zip(index, origin, strict=True)))
        for index in first_indices(mask, start, shape, max_indices)
    ]
    places = Places(tuple(indices), ([], []))
    if len(shape) > 1:
        depth = math.prod(shape[2:])
        for row, column, matrix in row_blocks(mask, start, shape[1] * depth):
            if shape[0] <= MAX_AXIS_LENGTH:
                places.axes[0].append(AxisValues(origin[0] + row, matrix.sum(1)))
            if shape[1] <= MAX_AXIS_LENGTH:
                for first, _, cells in row_blocks(matrix.sum(0), column, depth):
                    places.axes[1].append(AxisValues(origin[1] + first, cells.sum(1)))
    return places
