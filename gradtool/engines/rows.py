"""Figures for each index of an axis, gathered span by span."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradtool.dtypes import DType
from gradtool.engines.base import Array, Engine
from gradtool.engines.matrices import reduce_rows, row_blocks
from gradtool.engines.power_sums import power_sum
from gradtool.summary import SPAN

# An axis longer than this gets no figure for each index, so that memory stays bounded.
MOST_TRACKED = 1 << 20


class AxisValues(NamedTuple):
    """A figure for each of some consecutive indices."""

    first: int
    values: NDArray[Any]


def merge_axis(parts: Sequence[AxisValues], combine: np.ufunc) -> AxisValues:
    """`combine` joins two figures for the same index: np.add for counts, np.hypot for L2 norms."""
    if len(parts) == 1:
        return parts[0]
    first = min((part.first for part in parts), default=0)
    merged = np.zeros(max((part.first + len(part.values) for part in parts), default=0) - first)
    for part in parts:
        own = merged[part.first - first : part.first - first + len(part.values)]
        combine(own, part.values, out=own)
    return AxisValues(first, merged)


class Stretch(NamedTuple):
    """Decoded values of one tensor, whose rows are `width` elements long, from element `start` on."""

    values: Array
    dtype: DType
    start: int
    width: int

    def blocks(self) -> Iterator[tuple[int, Array]]:
        """Views of whole or partial rows, each with the number of its first row."""
        parts = self.dtype.parts
        for block in row_blocks(self.values, self.start * parts, self.width * parts):
            yield block.row, block.matrix


@np.errstate(all="ignore")
def row_norms(engine: Engine, stretches: Sequence[Stretch], *, quick: bool = False) -> list[AxisValues]:
    """The L2 norm of each row's finite entries within each stretch, with the same bits on every engine.

    `quick` gives that up, for values known to be finite, and to have squares that fit a float64.
    """
    xp, owners, blocks = engine.xp, [], []
    for owner, stretch in enumerate(stretches):
        values = stretch.values
        if not quick:
            finite = finite_entries(xp, values, stretch.dtype)
            values = xp.where(finite, abs(values).reshape(len(finite), -1), 0.0).reshape(-1)
        for row, matrix in stretch._replace(values=values).blocks():
            for column in range(0, matrix.shape[1], SPAN):
                owners.append((owner, row))
                blocks.append(matrix[:, column : column + SPAN])

    def scales_and_totals(matrix: Array) -> Array:
        if quick:
            totals = (matrix * matrix).sum(1)
            return xp.stack([xp.ones_like(totals), totals])
        return xp.stack(power_sum(xp, matrix, xp.amax(matrix, 1), 2))

    found: list[list[AxisValues]] = [[] for _ in stretches]
    scales, totals = reduce_rows(engine, blocks, scales_and_totals) if blocks else (np.zeros(0), np.zeros(0))
    norms, at = scales * np.sqrt(totals), 0
    for (owner, row), block in zip(owners, blocks, strict=True):
        found[owner].append(AxisValues(row, norms[at : at + len(block)]))
        at += len(block)
    return [merge_axis(parts, np.hypot) for parts in found]


def finite_entries(xp: Any, values: Array, dtype: DType) -> Array:
    """A column with one flag for each element. A complex element is finite if both its parts are."""
    finite = xp.isfinite(values).reshape(-1, dtype.parts)
    return finite if dtype.parts == 1 else finite[:, :1] & finite[:, 1:]


def real_values(xp: Any, values: Array, dtype: DType) -> Array:
    """One number for each element: the value, or the modulus of a complex one."""
    return values if dtype.parts == 1 else xp.hypot(values[..., 0::2], values[..., 1::2])


def row_width(shape: Sequence[int]) -> int:
    """Elements per index of axis 0. A tensor of rank 0 or 1 is a single row."""
    return math.prod(shape[1:] if len(shape) > 1 else shape)
