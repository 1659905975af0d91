"""One step of a run, reduced to a few figures per tensor. Dumps and the recorder's journal both give these."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Snapshot:
    """Figures are as stored: `loss_scale` has not been taken out. Norms are of the finite entries."""

    step: int
    path: str
    layout: Layout
    figures: array[float]  # one column after another, as in COLUMNS; 56 bytes a tensor
    total: Summary
    rank: int | None = None  # set when these are one rank's own gradients
    loss_scale: float | None = None
    loss: float | None = None
    lr: float | None = None
    partial: bool = False  # salvaged: some tensors were lost

    def column(self, name: str) -> array[float]:
        """One of COLUMNS, with a value for each of `layout.names`."""
        count = len(self.layout.names)
        start = COLUMNS.index(name) * count
        return self.figures[start : start + count]


def snapshot_of(step: int, path: str, layout: Layout, summaries: Sequence[Summary]) -> Snapshot:
    """From one Summary per tensor of the layout, each holding SNAPSHOT_ORDERS."""
    rows = [
        (s.nan, s.posinf, s.neginf, s.zeros, s.finite_norm(2), s.finite_norm(1), s.max_abs) for s in summaries
    ]
    figures = array("d", [value for column in zip(*rows, strict=True) for value in column])
    orders = summaries[0].orders if summaries else SNAPSHOT_ORDERS
    return Snapshot(step, path, layout, figures, merge(summaries, orders))
