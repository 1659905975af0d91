"""Computes the L2 norm of each row of a tensor, in numpy or torch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradtool.dtypes import DType
from gradtool.engines.base import Array, Engine, finite_entries
from gradtool.engines.matrices import reduce_rows, row_blocks
from gradtool.engines.power_sums import power_sum
from gradtool.engines.rows import AxisValues, RowLayout, merge_axis
from gradtool.summary import SPAN


class DecodedRows(NamedTuple):
    """Consecutive float64 values of a tensor or shard, from its element `start` on."""

    values: Array
    dtype: DType
    start: int
    layout: RowLayout

    def blocks(self) -> Iterator[tuple[int, Array]]:
        """Yields 2-D views of whole or partial rows, each with the index of its first row in the whole tensor."""
        parts = self.dtype.parts
        for block in row_blocks(self.values, self.start * parts, self.layout.width * parts):
            yield self.layout.first + block.row, block.matrix


@np.errstate(all="ignore")
def row_norms(engine: Engine, pieces: Sequence[DecodedRows], *, quick: bool = False) -> list[AxisValues]:
    """For each piece, the L2 norm of each row's finite entries, bit-identical on every engine.

    `quick` simply adds the squares, so the last bits may differ. The values must then be finite, and their squares
    must fit a float64.
    """
    xp, origins, blocks = engine.xp, [], []
    for index, piece in enumerate(pieces):
        values = piece.values
        if not quick:
            finite = finite_entries(xp, values, piece.dtype)
            values = xp.where(finite, abs(values).reshape(len(finite), -1), 0.0).reshape(-1)
        for row, matrix in piece._replace(values=values).blocks():
            for column in range(0, matrix.shape[1], SPAN):
                origins.append((index, row))
                blocks.append(matrix[:, column : column + SPAN])

    def scales_and_totals(matrix: Array) -> Array:
        if quick:
            totals = (matrix * matrix).sum(1)
            return xp.stack([xp.ones_like(totals), totals])
        return xp.stack(power_sum(xp, matrix, xp.amax(matrix, 1), 2))

    by_piece: list[list[AxisValues]] = [[] for _ in pieces]
    scales, totals = reduce_rows(engine, blocks, scales_and_totals) if blocks else (np.zeros(0), np.zeros(0))
    norms, at = scales * np.sqrt(totals), 0
    for (index, row), block in zip(origins, blocks, strict=True):
        by_piece[index].append(AxisValues(row, norms[at : at + len(block)]))
        at += len(block)
    return [merge_axis(parts, np.hypot) for parts in by_piece]
