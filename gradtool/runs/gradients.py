"""A run's gradient statistics: a row for each step, and a column for each tensor in forward order."""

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
from gradtool.runs.tensors import TensorIndex, TensorStats
from gradtool.signals import Flags, Floats, Steps

Levels = NDArray[np.float32]
_HIGHEST_LEVEL = 309  # log10 of a norm that overflows float64, which must not look like an Inf entry
_BLOCK_CELLS = 1 << 14  # table cells that are filled at once, to stay within the CPU's cache


class Table(NamedTuple):
    """Each tensor's statistics at each step.

    Sizes are base-10 logarithms, so any magnitude fits a small dtype. They cover the finite entries, with a known
    loss scale divided out: -inf if all are zero, NaN if the tensor is missing.
    """

    norms: Levels
    magnitudes: NDArray[np.float16]  # the mean magnitude of the nonzero entries
    spoiled: Flags  # holds NaN or Inf
    repeated: Flags  # nonzero, and with the same norms as at the previous step
    zero_share: Floats  # one for each step


class Gradients:
    """The steps that have gradients, with per-step arrays, and a per-tensor table that is built on demand."""

    def __init__(self, snapshots: Sequence[Snapshot], order: Sequence[str] | None = None) -> None:
        """`snapshots` are sorted by step and rank. `order` holds names or dotted prefixes, in forward order."""
        self.snapshots = snapshots
        self.tensors = TensorIndex(snapshots, order)
        self.rows = [
            step_of(list(group), self.tensors) for _, group in groupby(snapshots, attrgetter("step"))
        ]
        representatives = [row.witness for row in self.rows]
        self.steps: Steps = np.array([snapshot.step for snapshot in representatives], np.int64)
        self.finite: Flags = np.array([not snapshot.total.nonfinite for snapshot in representatives])
        self.whole: Flags = self.finite & ~np.array([snapshot.partial for snapshot in representatives])
        self.divisors: Floats = np.array([snapshot.divisor for snapshot in representatives])
        # The L2 norm and the largest magnitude of the finite entries, with the loss scale still in them.
        self.stored_norms: Floats = np.array([snapshot.total.finite_norm(2) for snapshot in representatives])
        self.stored_peaks: Floats = np.array([snapshot.total.max_abs for snapshot in representatives])
        for at, row in enumerate(self.rows):
            if row.stages:
                self.stored_norms[at] = math.hypot(*(stage.total.finite_norm(2) for stage in row.stages))
                self.stored_peaks[at] = max(stage.total.max_abs for stage in row.stages)

    def __len__(self) -> int:
        return len(self.rows)

    def row_at(self, step: int) -> int:
        """The index of the first row at or after the step, or the number of rows."""
        return int(np.searchsorted(self.steps, step))

    def bad_loss_ranks(self, step: int) -> tuple[int, ...]:
        """The ranks whose loss was nonfinite at the step, if another rank's was finite."""
        row = self.row_at(step)
        return self.rows[row].witness.bad_loss_ranks if step in self.steps[row : row + 1] else ()

    def figures(self, row: int) -> TensorStats:
        """The exact per-tensor statistics of a row. `table` is rounded."""
        step = self.rows[row]
        figures = self.tensors.figures(step.witness)
        for stage in step.stages:
            figures = TensorStats(*np.where(np.isnan(figures.numel), self.tensors.figures(stage), figures))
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
        before = TensorStats(*np.full((len(TensorStats._fields), 1, shape[1]), np.nan))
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

    def _blocks(self) -> Iterator[tuple[slice, TensorStats]]:
        """Yields the statistics of consecutive rows that share a layout, a block at a time."""
        length, start = max(_BLOCK_CELLS // max(len(self.tensors.names), 1), 1), 0
        for layout, group in groupby(self.rows, lambda row: None if row.stages else id(row.witness.layout)):
            while representatives := [row.witness for row in islice(group, length)]:
                stop = start + len(representatives)
                if layout is None:
                    figures = TensorStats(
                        *np.stack([self.figures(row) for row in range(start, stop)], axis=1)
                    )
                else:
                    figures = self.tensors.stacked(representatives)
                yield slice(start, stop), figures
                start = stop

    def _zero_share(self, figures: TensorStats) -> Floats:
        """Each step's share of zero gradient entries. All-zero (frozen) tensors count only if every matrix is zero."""
        counted = figures.zeros < figures.numel
        is_dead = ~(counted & self.tensors.is_weight).any(axis=1)
        counted[is_dead] = figures.numel[is_dead] > 0
        return np.asarray(figures.zeros.sum(axis=1, where=counted) / figures.numel.sum(axis=1, where=counted))
