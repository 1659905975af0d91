"""From a mask over a span to positions in the whole tensor."""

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
from gradtool.engines.rows import MOST_TRACKED, AxisValues, merge_axis
from gradtool.summary import Summary


class Places(NamedTuple):
    indices: tuple[Index, ...]
    axes: tuple[list[AxisValues], list[AxisValues]]  # counts by row and by column; empty if not tracked

    def merged(self, others: Sequence[Places], most: int) -> Places:
        every = [self, *others]
        rows, columns = ([counts for places in every for counts in places.axes[axis]] for axis in (0, 1))
        indices = sorted(index for places in every for index in places.indices)[:most]
        return Places(tuple(indices), (_merged(rows), _merged(columns)))

    def full(self, shape: Sequence[int]) -> tuple[list[int], list[int]]:
        """The rows, and the columns, in which every entry is marked."""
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


def first_indices(mask: NDArray[np.bool_], start: int, shape: Sequence[int], most: int) -> list[Index]:
    """The mask covers a tensor of this shape from element `start` on."""
    found: list[Index] = []
    at = 0
    while len(found) < most and at < len(mask):
        at += int(mask[at:].argmax())
        if not mask[at]:
            break
        found.append(index_of(start + at, shape))
        at += 1
    return found


def find_places(
    mask: NDArray[np.bool_], start: int, shape: Sequence[int], offsets: Sequence[int] | None, most: int
) -> Places:
    """The same for a slice, which lies at `offsets` in the whole."""
    origin = offsets or [0] * len(shape)
    indices = [
        tuple(map(sum, zip(index, origin, strict=True))) for index in first_indices(mask, start, shape, most)
    ]
    places = Places(tuple(indices), ([], []))
    if len(shape) > 1:
        depth = math.prod(shape[2:])
        for row, column, matrix in row_blocks(mask, start, shape[1] * depth):
            if shape[0] <= MOST_TRACKED:
                places.axes[0].append(AxisValues(origin[0] + row, matrix.sum(1)))
            if shape[1] <= MOST_TRACKED:
                for first, _, cells in row_blocks(matrix.sum(0), column, depth):
                    places.axes[1].append(AxisValues(origin[1] + first, cells.sum(1)))
    return places
