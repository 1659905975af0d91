"""A run's gradients: a row for each step that has them, and a column for each tensor in forward order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradtool.runs.snapshot import Snapshot
from gradtool.runs.steps import step_of, stored_norm
from gradtool.runs.tensors import Figures, TensorIndex
from gradtool.signals import Flags, Floats, Steps

Levels = NDArray[np.float32]
_HIGHEST_LEVEL = 309  # a norm beyond float64 must not pass for an Inf entry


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
        self.stored_norms: Floats = np.array([stored_norm(row) for row in self.rows])
        self.stored_peaks: Floats = np.array(
            [max(part.total.max_abs for part in row.parts) for row in self.rows]
        )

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
        before = None
        with np.errstate(all="ignore"):
            for row, divisor in enumerate(self.divisors.tolist()):
                now = self.figures(row)
                scale = math.log10(divisor)
                table.norms[row] = np.minimum(np.log10(now.l2), _HIGHEST_LEVEL) - scale
                table.magnitudes[row] = np.log10(now.l1 / np.maximum(now.numel - now.zeros, 1)) - scale
                table.spoiled[row] = now.bad
                table.zero_share[row] = self._zero_share(now)
                if before is not None:
                    table.repeated[row] = (now.l2 == before.l2) & (now.l1 == before.l1) & (now.l2 > 0)
                before = now
        return table

    def _zero_share(self, figures: Figures) -> float:
        """Leaves out tensors that are all zero, while any weight is not: a frozen layer is no dying model."""
        counted = figures.zeros < figures.numel
        if not counted[self.tensors.is_weight].any():
            counted = figures.numel > 0
        return float(figures.zeros[counted].sum() / figures.numel[counted].sum())
