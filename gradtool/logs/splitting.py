"""Splits a log's values into attempts, and reduces them to one value for each step."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradtool.attempts import attempt_starts
from gradtool.logs.table import Rows
from gradtool.signals import Flags, Floats, Steps


class Series(NamedTuple):
    """One signal's values in the order written."""

    rows: Rows
    steps: Steps
    values: Floats
    ranks: Floats

    def where(self, kept: Flags | Rows | slice) -> Series:
        return Series(self.rows[kept], self.steps[kept], self.values[kept], self.ranks[kept])


def by_attempt(signals: dict[str, Series], restarts: list[int]) -> Iterator[dict[str, Series]]:
    """Yields each attempt's part of every signal."""
    # Each signal and rank shows a restart as a gap between two of its rows. Overlapping gaps are one restart.
    gaps = [gap for series in signals.values() for gap in _gaps(series, restarts)]
    firsts: list[int] = []
    for before, after in sorted(gaps, key=lambda gap: gap[1]):
        if not firsts or firsts[-1] <= before:
            firsts.append(after)
    for bounds in itertools.pairwise([-np.inf, *firsts, np.inf]):
        parts = {
            name: series.where(slice(*np.searchsorted(series.rows, bounds)))
            for name, series in signals.items()
        }
        yield {name: part for name, part in parts.items() if len(part.rows)}


def _gaps(series: Series, restarts: list[int]) -> Iterator[tuple[int, int]]:
    """Yields the two rows on either side of each restart, for each rank."""
    ranks = np.unique(series.ranks)
    streams = [series.where(series.ranks == rank) for rank in ranks] if len(ranks) > 1 else [series]
    for rows, steps, *_ in streams:
        announced = [
            at for at in np.searchsorted(rows, restarts) if 0 < at < len(rows) and steps[at] <= steps[at - 1]
        ]
        for start, end in itertools.pairwise([0, *announced, len(rows)]):
            for at in [0] * bool(start) + attempt_starts(steps[start:end], is_ordered=False):
                yield int(rows[start + at - 1]), int(rows[start + at])


def one_value_a_step(steps: Steps, values: Floats, ranks: int) -> tuple[Steps, Floats, str | None]:
    """Merges the rows that share a step: the mean over ranks, or else the last value. NaN and Inf always win.

    The third result describes the averaging, if there was any.
    """
    if (np.diff(steps) > 0).all():
        return steps, values, None
    order = np.lexsort((~np.isfinite(values), steps))
    ends = np.flatnonzero(np.append(np.diff(steps[order]) > 0, True))
    last, counts = values[order[ends]], np.diff(ends, prepend=-1)
    # Averaging the differences from the last value keeps equal values exact.
    excess = np.add.reduceat(values[order] - np.repeat(last, counts), ends + 1 - counts) / counts
    excess = np.where(np.isfinite(last) & (ranks > 1), excess, 0)
    return steps[order[ends]], last + excess, f"the mean over {ranks} ranks" if excess.any() else None
