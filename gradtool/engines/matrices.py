"""Views flat values as matrices, so that one numpy or torch call reduces many spans or rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradtool.engines.base import Array, Engine


def span_matrices(values: Array, spans: Sequence[int], parts: int = 1) -> list[Array]:
    """Views flat values as matrices with one row per span (tensor slice). Neighbours of equal length share a matrix."""
    matrices, start = [], 0
    for length, equal in groupby(spans):
        rows = len(list(equal))
        stop = start + rows * length * parts
        matrices.append(values[start:stop].reshape(rows, length * parts))
        start = stop
    return matrices


def batched(xp: Any, matrices: Sequence[Array], max_elements: int) -> Iterator[tuple[list[int], Array]]:
    """Regroups the matrices' rows by width into batches of about `max_elements`.

    Yields each batch with the numbers of its rows, counted through all the matrices in order.
    """
    groups: dict[object, list[tuple[range, Array]]] = {}
    first = 0
    for matrix in matrices:
        rows, width = matrix.shape
        step = max(1, max_elements // max(width, 1))
        for top in range(0, rows, step):
            numbers = range(first + top, first + min(top + step, rows))
            block = matrix if rows <= step else matrix[top : top + step]
            groups.setdefault((width, matrix.dtype), []).append((numbers, block))
        first += rows
    for blocks in groups.values():
        width = blocks[0][1].shape[1]
        batch_rows: list[int] = []
        batch: list[Array] = []
        for numbers, block in blocks:
            if batch and (len(batch_rows) + len(numbers)) * width > max_elements:
                yield batch_rows, _joined(xp, batch)
                batch_rows, batch = [], []
            batch_rows += numbers
            batch.append(block)
        yield batch_rows, _joined(xp, batch)


def _joined(xp: Any, batch: list[Array]) -> Array:
    return batch[0] if len(batch) == 1 else xp.concatenate(batch)


def reduce_rows(engine: Engine, matrices: Sequence[Array], reduce: Callable[[Array], Array]) -> NDArray[Any]:
    """Applies `reduce` to all rows in batches, and returns the results on the host, with rows as the last axis."""
    numbers, tables = [], []
    for rows, matrix in batched(engine.xp, matrices, sum(math.prod(matrix.shape) for matrix in matrices)):
        numbers += rows
        tables.append(reduce(matrix))
    (table,) = engine.to_host([engine.xp.concatenate(tables, axis=-1)])
    return table[..., np.argsort(numbers)]


def span_sums(engine: Engine, values: Array, spans: Sequence[int]) -> list[float]:
    """The sum of each span (tensor slice) of the values, on the host."""
    return list(reduce_rows(engine, span_matrices(values, spans), lambda matrix: matrix.sum(1)).tolist())


class RowBlock(NamedTuple):
    """A rectangle of a tensor that is viewed as a matrix, with the position of its top left element."""

    row: int
    column: int
    matrix: Array  # a view


def row_blocks(values: Array, start: int, width: int) -> Iterator[RowBlock]:
    """Splits flat values into up to three rectangles: the end of a row, whole rows, and the start of a row.

    The values begin at element `start` of a tensor with `width` elements per row.
    """
    done = 0
    while done < len(values):
        row, column = divmod(start + done, width)
        left = len(values) - done
        shape = (1, min(width - column, left)) if column or left < width else (left // width, width)
        yield RowBlock(row, column, values[done : done + shape[0] * shape[1]].reshape(shape))
        done += shape[0] * shape[1]
