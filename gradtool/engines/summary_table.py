"""Many summaries in one numpy array, which avoids a Python object per tensor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradtool.summary import Summary, merged_sum

NUMEL, NAN, POSINF, NEGINF, ZEROS, MAX_ABS, SUMS = range(7)


@dataclass(frozen=True)
class SummaryTable:
    """One float64 row per Summary, with the columns NUMEL to MAX_ABS, then a scale and a total per order."""

    rows: NDArray[Any]
    orders: tuple[float, ...]

    @classmethod
    def empty(cls, length: int, orders: tuple[float, ...]) -> SummaryTable:
        """A table of `length` summaries of no values, to be filled in."""
        rows = np.zeros((length, SUMS + 2 * len(orders)))
        rows[:, SUMS::2] = 1
        return cls(rows, orders)

    def put(self, indices: list[int], summaries: Iterable[Summary]) -> None:
        if indices:
            self.rows[indices] = [(*summary[:SUMS], *summary.sums) for summary in summaries]

    def __iter__(self) -> Iterator[Summary]:
        return self.pick(slice(None))

    def pick(self, indices: list[int] | slice) -> Iterator[Summary]:
        rows = self.rows[indices]
        columns = (
            rows[:, :MAX_ABS].astype(np.int64).tolist(),
            rows[:, MAX_ABS].tolist(),
            rows[:, SUMS:].tolist(),
        )
        for counts, max_abs, sums in zip(*columns, strict=True):
            yield Summary._make((*counts, max_abs, self.orders, tuple(sums)))

    @np.errstate(over="ignore")
    def norms(self, p: float) -> NDArray[Any]:
        """The p-norm of each row's finite entries. `p` must be positive, and one of `orders`."""
        at = SUMS + 2 * self.orders.index(p)
        return np.asarray(self.rows[:, at] * self.rows[:, at + 1] ** (1 / p))

    def merged(self, lengths: NDArray[Any]) -> SummaryTable:
        """Merges consecutive rows as `summary.merge` does. `lengths` gives the size of each group, at least 1."""
        if len(lengths) == len(self.rows):
            return self
        starts = np.cumsum(lengths) - lengths
        rows = self.rows[starts]
        rows[:, :MAX_ABS] = np.add.reduceat(self.rows[:, :MAX_ABS], starts)
        rows[:, MAX_ABS] = np.maximum.reduceat(self.rows[:, MAX_ABS], starts)
        several = np.flatnonzero(lengths > 1)
        groups = list(map(slice, starts[several].tolist(), (starts + lengths)[several].tolist()))
        for at, p in zip(range(SUMS, rows.shape[1], 2), self.orders, strict=True):
            scales, totals = self.rows[:, at : at + 2].T.tolist()
            rows[several, at : at + 2] = [merged_sum(scales[group], totals[group], p) for group in groups]
        return SummaryTable(rows, self.orders)

    def total(self) -> Summary:
        """The Summary of all rows together."""
        length = len(self.rows)
        (total,) = self.merged(np.array([length])) if length else self.empty(1, self.orders)
        return total
