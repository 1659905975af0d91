"""A run's gradients: a row for each step that has them, and a column for each tensor in forward order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby, islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradtool.runs.snapshot import Snapshot
from gradtool.runs.steps import step_of
from gradtool.runs.tensors import Figures, TensorIndex
from gradtool.signals import Flags, Floats, Steps

Levels = NDArray[np.float32]
_HIGHEST_LEVEL = 309  # a norm beyond float64 must not pass for an Inf entry
_BLOCK_CELLS = 1 << 14  # of the table, filled at once; a block stays within the CPU's cache


class Table(NamedTuple):
    """Sizes are base-10 logarithms, which fit float32 however large or small they are, and take half the room.

    They are of the finite entries, with a known loss scale taken out: -inf if all are zero, NaN if the tensor
    is not there.
    """

    norms: Levels
    magnitudes: NDArray[np.float16]  # the mean of the nonzero entries; two digits are enough
    spoiled: Flags  # holds NaN or Inf
    repeated: Flags  # nonzero, and with the same figures as at the step before
    zero_share: Floats  # one for each step


class Gradients:
    def __init__(self, snapshots: Sequence[Snapshot], order: Sequence[str] | None = None) -> None:
        """`snapshots` are sorted by step and rank. `order` holds names or dotted prefixes, in forward order."""
        self.snapshots = snapshots
        self.tensors = TensorIndex(snapshots, order)
        self.rows = [
            step_of(list(group), self.tensors) for _, group in groupby(snapshots, attrgetter("step"))
        ]
        witnesses = [row.witness for row in self.rows]
        self.steps: Steps = np.array([witness.step for witness in witnesses], np.int64)
        self.finite: Flags = np.array([not witness.total.nonfinite for witness in witnesses])
        self.whole: Flags = self.finite & ~np.array([witness.partial for witness in witnesses])
        self.divisors: Floats = np.array([witness.divisor for witness in witnesses])
        self.stored_norms: Floats = np.array([row.stored_norm for row in self.rows])
        self.stored_peaks: Floats = np.array([row.stored_peak for row in self.rows])

    def __len__(self) -> int:
        return len(self.rows)

    def row_at(self, step: int) -> int:
        """The first row from that step on, or the number of rows."""
        return int(np.searchsorted(self.steps, step))

    def bad_loss_ranks(self, step: int) -> tuple[int, ...]:
        """Those whose own loss was nonfinite at that step, while another's was not."""
        row = self.row_at(step)
        return self.rows[row].witness.bad_loss_ranks if step in self.steps[row : row + 1] else ()

    def figures(self, row: int) -> Figures:
        """Exact, where the table is rounded."""
        step = self.rows[row]
        figures = self.tensors.figures(step.witness)
        for stage in step.stages:
            figures = Figures(*np.where(np.isnan(figures.numel), self.tensors.figures(stage), figures))
        return figures

    @cached_property
    def table(self) -> Table:
        shape = (len(self), len(self.tensors.names))
        table = Table(
            np.empty(shape, np.float32),
            np.empty(shape, np.float16),
            np.empty(shape, bool),
            np.zeros(shape, bool),
            np.empty(len(self)),
        )
        before = Figures(*np.full((len(Figures._fields), 1, shape[1]), np.nan))
        scales = np.array([math.log10(divisor) for divisor in self.divisors.tolist()])[:, None]
        with np.errstate(all="ignore"):
            for rows, now in self._blocks():
                table.norms[rows] = np.minimum(np.log10(now.l2), _HIGHEST_LEVEL) - scales[rows]
                table.magnitudes[rows] = (
                    np.log10(now.l1 / np.maximum(now.numel - now.zeros, 1)) - scales[rows]
                )
                table.spoiled[rows] = now.bad
                table.zero_share[rows] = self._zero_share(now)
                same_l2 = now.l2 == np.concatenate([before.l2[-1:], now.l2[:-1]])
                same_l1 = now.l1 == np.concatenate([before.l1[-1:], now.l1[:-1]])
                table.repeated[rows] = same_l2 & same_l1 & (now.l2 > 0)
                before = now
        return table

    def _blocks(self) -> Iterator[tuple[slice, Figures]]:
        """Yields the figures of many rows at once, as far as they have one layout."""
        length, start = max(_BLOCK_CELLS // max(len(self.tensors.names), 1), 1), 0
        for layout, group in groupby(self.rows, lambda row: None if row.stages else id(row.witness.layout)):
            while witnesses := [row.witness for row in islice(group, length)]:
                stop = start + len(witnesses)
                if layout is None:
                    figures = Figures(*np.stack([self.figures(row) for row in range(start, stop)], axis=1))
                else:
                    figures = self.tensors.stacked(witnesses)
                yield slice(start, stop), figures
                start = stop

    def _zero_share(self, figures: Figures) -> Floats:
        """Leaves out tensors that are all zero, while any weight is not: a frozen layer is no dying model."""
        counted = figures.zeros < figures.numel
        is_dead = ~(counted & self.tensors.is_weight).any(axis=1)
        counted[is_dead] = figures.numel[is_dead] > 0
        return np.asarray(figures.zeros.sum(axis=1, where=counted) / figures.numel.sum(axis=1, where=counted))
