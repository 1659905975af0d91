"""The Snapshot: one step's gradients, reduced to seven statistics per tensor. Dumps and journals both give these."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradtool.runs.fingerprints import Fingerprints
from gradtool.runs.stability import StepStability
from gradtool.signals import Flags
from gradtool.summary import Summary, merge

# The sums that a Summary must hold to become part of a Snapshot.
SNAPSHOT_ORDERS = (2.0, 1.0)
COLUMNS = ("nan", "posinf", "neginf", "zeros", "l2", "l1", "max_abs")


@dataclass(frozen=True)
class Layout:
    """The tensors of a step. Steps with the same tensors share one Layout."""

    names: tuple[str, ...]
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    ordered: bool = False  # whether `names` is the model's own parameter order, as recorded

    @cached_property
    def numel(self) -> int:
        return sum(map(math.prod, self.shapes))

    @cached_property
    def is_matrix(self) -> Flags:
        return np.array([len(shape) > 1 for shape in self.shapes], bool)

    def subset(self, positions: Sequence[int]) -> Layout:
        """The layout of only the tensors at these positions."""
        names, dtypes = (tuple(column[at] for at in positions) for column in (self.names, self.dtypes))
        return Layout(names, dtypes, tuple(self.shapes[at] for at in positions), self.ordered)


class Change(NamedTuple):
    """The tensor whose unscaled L2 norm changed most since an earlier step."""

    since: int  # the checksum of that step's line
    position: int  # in the layout, or -1 if no norm changed
    before: float
    after: float


@dataclass(slots=True)  # treated as immutable; frozen=True would make it five times slower to create
class Snapshot:
    """One step's gradient statistics on one rank. They cover the finite entries, and still include `loss_scale`."""

    step: int
    path: str
    layout: Layout
    # The per-tensor statistics, or their loader: at 56 bytes a tensor, a long journal leaves them on disk.
    kept: array[float] | Callable[[], array[float]]
    total: Summary
    rank: int | None = None  # set only for one rank's unreduced gradients
    loss_scale: float | None = None
    loss: float | None = None
    lr: float | None = None
    partial: bool = False  # salvaged from a damaged file, so some tensors are missing
    has_scaler: bool | None = None  # None if the recorder did not say
    scaler_scale: float | None = None  # the GradScaler's scale, even if the gradients were unscaled
    bad_loss_ranks: tuple[int, ...] = ()  # ranks with a nonfinite loss, unless that is all of them
    fingerprints: Callable[[], Fingerprints] = Fingerprints  # a loader, set if the reader was asked for them
    stability: StepStability | None = None
    # These two describe the journal's line as written, so `replace` does not copy them.
    checksum: int | None = field(default=None, init=False)
    change: Change | None = field(default=None, init=False)

    @property
    def figures(self) -> array[float]:
        """The per-tensor statistics: the COLUMNS one after another, each with a value for each of `layout.names`."""
        return self.kept() if callable(self.kept) else self.kept

    @property
    def divisor(self) -> float:
        """The loss scale if it is known and valid, else 1."""
        return self.loss_scale if self.loss_scale and 0 < self.loss_scale < math.inf else 1.0

    @property
    def norm(self) -> float:
        """The total L2 norm, unscaled. NaN or Inf if any entry is."""
        return self.total.norm(2) / self.divisor

    def columns(self) -> dict[str, array[float]]:
        figures, count = self.figures, len(self.layout.names)
        return {name: figures[at * count : (at + 1) * count] for at, name in enumerate(COLUMNS)}

    def subset(self, layout: Layout, positions: Sequence[int]) -> Snapshot:
        """A snapshot of only the tensors at these positions, which `layout` describes."""

        def picked() -> array[float]:
            return array("d", [column[at] for column in self.columns().values() for at in positions])

        return replace(self, layout=layout, kept=picked, total=total_of(picked(), layout.numel))


def total_of(figures: array[float], numel: int) -> Summary:
    """The Summary of all tensors together, computed from their per-tensor statistics."""
    columns = np.frombuffer(figures).reshape(len(COLUMNS), -1)
    nan, posinf, neginf, zeros = map(int, columns[:4].sum(axis=1).tolist())
    largest = float(columns[6].max(initial=0.0))
    l2, l1 = joint_norms(figures)
    sums = (l2, 1.0, l1, 1.0) if largest else (1.0, 0.0, 1.0, 0.0)
    return Summary(numel, nan, posinf, neginf, zeros, largest, SNAPSHOT_ORDERS, sums)


def joint_norms(figures: array[float]) -> tuple[float, float]:
    """The L2 and L1 norms of all the tensors' finite entries."""
    count, view = len(figures) // len(COLUMNS), memoryview(figures)
    return math.hypot(*view[4 * count : 5 * count].tolist()), sum(view[5 * count : 6 * count].tolist(), 0.0)


def snapshot_of(
    step: int,
    path: str,
    layout: Layout,
    summaries: Sequence[Summary],
    orders: tuple[float, ...] = SNAPSHOT_ORDERS,
) -> Snapshot:
    """A Snapshot from one Summary per tensor. `orders` are the values of p that the summaries hold."""
    rows = [
        (s.nan, s.posinf, s.neginf, s.zeros, s.finite_norm(2), s.finite_norm(1), s.max_abs) for s in summaries
    ]
    figures = array("d", [value for column in zip(*rows, strict=True) for value in column])
    return Snapshot(step, path, layout, figures, merge(summaries, orders))
