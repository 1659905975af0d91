"""Where a run started again, told apart from the other reasons for which steps repeat."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gradtool.logs.table import Cells, Rows, indices_by_value
from gradtool.signals import Flags, Floats, Steps

_SLIGHT_STRIDES = 3  # how far ranks drift apart in a shared file


class Series(NamedTuple):
    """One signal's values in the order written."""

    rows: Rows  # rising
    steps: Steps
    values: Floats
    ranks: Cells | None = None

    def where(self, kept: Flags | Rows | slice) -> Series:
        ranks = None if self.ranks is None else self.ranks[kept]
        return Series(self.rows[kept], self.steps[kept], self.values[kept], ranks)


def split_attempts(signals: dict[str, Series], restarts: list[int]) -> Iterator[dict[str, Series]]:
    """Each attempt's signals, with strictly rising steps."""
    # Every signal and rank shows a new attempt between two of its rows. Gaps that overlap show the same one.
    gaps = [gap for series in signals.values() for gap in _gaps(series, restarts)]
    firsts: list[int] = []
    for before, after in sorted(gaps, key=lambda gap: gap[1]):
        if not firsts or firsts[-1] <= before:
            firsts.append(after)
    bounds = {
        name: [0, *np.searchsorted(s.rows, firsts).tolist(), len(s.rows)] for name, s in signals.items()
    }
    for index in range(len(firsts) + 1):
        spans = {name: slice(*bounds[name][index : index + 2]) for name in signals}
        yield {
            name: _one_value_a_step(signals[name].where(s)) for name, s in spans.items() if s.stop > s.start
        }


def _gaps(series: Series, restarts: list[int]) -> Iterable[tuple[int, int]]:
    of_ranks = [] if series.ranks is None else indices_by_value(series.ranks)
    streams = [series.where(of_rank) for of_rank in of_ranks] if len(of_ranks) > 1 else [series]
    for stream in streams:
        returns = _returns(stream.steps, np.searchsorted(stream.rows, restarts))
        yield from zip(stream.rows[returns - 1].tolist(), stream.rows[returns].tolist(), strict=True)
    # A job that resumes on fewer nodes prints from another rank.
    for earlier, later in itertools.pairwise(sorted(streams, key=lambda stream: stream.rows[0])):
        if earlier.rows[-1] < later.rows[0] and earlier.steps[0] < later.steps[0] <= earlier.steps[-1]:
            yield int(earlier.rows[-1]), int(later.rows[0])


def _returns(steps: Steps, restarts: Rows) -> Rows:
    """The indices at which a new attempt begins."""
    changes = np.diff(steps)
    restarts = restarts[(restarts > 0) & (restarts < len(steps))]
    known = restarts[changes[restarts - 1] <= 0]
    back = np.flatnonzero(changes < 0) + 1
    if not len(back):
        return known
    strides = np.diff(np.sort(steps))
    if strides.all() and len(back) > max(2, len(steps) // 20):  # sorted by something else
        return known
    is_far = -changes[back - 1] > _SLIGHT_STRIDES * np.median(strides[strides > 0])
    found = [np.union1d(known, back[is_far])]
    for start, end in itertools.pairwise([0, *found[0].tolist(), len(steps)]):
        if (changes[start : end - 1] < 0).any():
            found.append(start + _slight_returns(steps[start:end]))
    return np.unique(np.concatenate(found))


def _slight_returns(steps: Steps) -> Rows:
    """A short way back is only disorder, unless those steps then come more often than the others do."""
    changes = np.diff(steps)
    back = np.flatnonzero(changes < 0) + 1
    _, ids, counts = np.unique(steps, return_inverse=True, return_counts=True)
    has_ranks = np.count_nonzero(changes <= 0) >= max(2, len(counts) // 4)
    usual = np.ceil(np.median(counts)) if has_ranks else 1
    return back[np.maximum(counts[ids[back]], counts[ids[back - 1]]) > usual]


def _one_value_a_step(series: Series) -> Series:
    """The mean over ranks that are labelled. Else the last one written, unless another is nonfinite."""
    if (np.diff(series.steps) > 0).all():
        return series
    order = np.lexsort((~np.isfinite(series.values), series.steps))
    ends = np.flatnonzero(np.append(np.diff(series.steps[order]) > 0, True))
    last = series.where(order[ends])
    if series.ranks is None or (series.ranks == series.ranks[0]).all():
        return last
    counts = np.diff(ends, prepend=-1)
    with np.errstate(all="ignore"):  # about the last value, so that equal ones stay exactly that
        excess = np.add.reduceat(series.values[order] - np.repeat(last.values, counts), ends + 1 - counts)
    return last._replace(values=last.values + np.where(np.isfinite(last.values), excess / counts, 0))
