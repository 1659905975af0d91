"""Many summaries as one array, for lists of tensors too long to afford a Python object for each."""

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
    """A float64 row for each Summary: its five counts, its largest magnitude and its sums."""

    rows: NDArray[Any]
    orders: tuple[float, ...]

    @classmethod
    def of_nothing(cls, length: int, orders: tuple[float, ...]) -> SummaryTable:
        rows = np.zeros((length, SUMS + 2 * len(orders)))
        rows[:, SUMS::2] = 1
        return cls(rows, orders)

    def put(self, places: list[int], summaries: Iterable[Summary]) -> None:
        if places:
            self.rows[places] = [(*summary[:SUMS], *summary.sums) for summary in summaries]

    def __iter__(self) -> Iterator[Summary]:
        return self.pick(slice(None))

    def pick(self, places: list[int] | slice) -> Iterator[Summary]:
        rows = self.rows[places]
        columns = (
            rows[:, :MAX_ABS].astype(np.int64).tolist(),
            rows[:, MAX_ABS].tolist(),
            rows[:, SUMS:].tolist(),
        )
        for counts, max_abs, sums in zip(*columns, strict=True):
            yield Summary._make((*counts, max_abs, self.orders, tuple(sums)))

    @np.errstate(over="ignore")
    def norms(self, p: float) -> NDArray[Any]:
        """Of each row's finite entries. `p` is one of the orders, and positive."""
        at = SUMS + 2 * self.orders.index(p)
        return np.asarray(self.rows[:, at] * self.rows[:, at + 1] ** (1 / p))

    def merged(self, lengths: NDArray[Any]) -> SummaryTable:
        """A row for each run of this many rows, as `summary.merge` gives it. No run is empty."""
        if len(lengths) == len(self.rows):
            return self
        starts = np.cumsum(lengths) - lengths
        rows = self.rows[starts]
        rows[:, :MAX_ABS] = np.add.reduceat(self.rows[:, :MAX_ABS], starts)
        rows[:, MAX_ABS] = np.maximum.reduceat(self.rows[:, MAX_ABS], starts)
        several = np.flatnonzero(lengths > 1)
        runs = list(map(slice, starts[several].tolist(), (starts + lengths)[several].tolist()))
        for at, p in zip(range(SUMS, rows.shape[1], 2), self.orders, strict=True):
            scales, totals = self.rows[:, at : at + 2].T.tolist()
            rows[several, at : at + 2] = [merged_sum(scales[run], totals[run], p) for run in runs]
        return SummaryTable(rows, self.orders)

    def total(self) -> Summary:
        length = len(self.rows)
        (total,) = self.merged(np.array([length])) if length else self.of_nothing(1, self.orders)
        return total
