"""Puts the tensors of a whole run in forward order, and arranges any snapshot's statistics in that order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradtool.layers.order import entries_of, forward_order
from gradtool.layers.parts import block_of, is_table
from gradtool.names import unwrapped
from gradtool.runs.snapshot import COLUMNS, Layout, Snapshot
from gradtool.signals import Flags, Floats


class TensorStats(NamedTuple):
    """Per-tensor statistics in forward order, still loss-scaled. A missing tensor has NaN throughout."""

    numel: Floats
    nan: Floats
    inf: Floats
    zeros: Floats
    l2: Floats
    l1: Floats
    max_abs: Floats

    @property
    def bad(self) -> Flags:
        return self.nan + self.inf > 0


class _Placement(NamedTuple):
    """Where a layout's tensors are among those of the run."""

    columns: NDArray[np.intp]  # the run's column for each of the layout's tensors
    # For each of the run's tensors, its position in the layout, or -1 if missing or empty. None if all in place.
    positions: NDArray[np.intp] | None
    numel: Floats  # of each of the run's tensors


def _placement(layout: Layout, columns: list[int], count: int) -> _Placement:
    positions, numel = np.full(count, -1, np.intp), np.full(count, np.nan)
    positions[columns] = np.arange(len(columns))
    numel[columns] = [math.prod(shape) or math.nan for shape in layout.shapes]
    positions[np.isnan(numel)] = -1
    is_in_place = len(columns) == count and np.array_equal(positions, np.arange(count))
    return _Placement(np.array(columns, np.intp), None if is_in_place else positions, numel)


class TensorIndex:
    """Every tensor that any step holds. Names that differ only by a wrapper's prefix are one tensor."""

    def __init__(self, snapshots: Iterable[Snapshot], order: Sequence[str] | None) -> None:
        # Hashing a Layout walks all its names, so identity comes first.
        layouts = {id(snapshot.layout): snapshot.layout for snapshot in snapshots}
        distinct = sorted(
            dict.fromkeys(layouts.values()), key=lambda layout: (not layout.ordered, -len(layout.names))
        )
        keys = {layout: _keys(layout) for layout in distinct}
        known: dict[str, tuple[str, tuple[int, ...]]] = {}
        for layout in distinct:
            for key, name, shape in zip(keys[layout], layout.names, layout.shapes, strict=True):
                known.setdefault(key, (name, shape))
        registered = distinct[0].ordered and len(known) == len(distinct[0].names)
        ordered = forward_order(list(known), registered=registered, order=order)
        self.names = tuple(known[key][0] for key in ordered)
        self.shapes = tuple(known[key][1] for key in ordered)
        self.is_weight = np.array([len(shape) > 1 for shape in self.shapes], bool)
        self.is_table = self.is_weight & np.array([is_table(key) for key in ordered], bool)
        # Within one of these groups the order is a guess, which the gradients may overrule.
        self.groups = list(zip(map(block_of, ordered), entries_of(ordered, order or ()), strict=True))
        column = {key: at for at, key in enumerate(ordered)}
        placed = {
            layout: _placement(layout, [column[key] for key in keys[layout]], len(ordered))
            for layout in distinct
        }
        self._placed = {identity: placed[layout] for identity, layout in layouts.items()}

    def columns(self, snapshot: Snapshot) -> list[int]:
        """Where each of the snapshot's tensors is in `names`."""
        columns: list[int] = self._placed[id(snapshot.layout)].columns.tolist()
        return columns

    def figures(self, snapshot: Snapshot) -> TensorStats:
        return TensorStats(*(figure[0] for figure in self.stacked([snapshot])))

    def stacked(self, snapshots: Sequence[Snapshot]) -> TensorStats:
        """The statistics of snapshots that share one layout, with a row for each snapshot."""
        columns, positions, numel = self._placed[id(snapshots[0].layout)]
        stored = np.frombuffer(bytearray().join([snapshot.figures for snapshot in snapshots]))
        table = stored.reshape(len(snapshots), len(COLUMNS), len(columns))
        if not len(columns):
            table = np.full((*table.shape[:2], len(numel)), np.nan)
        elif positions is not None:
            table = table.take(positions, axis=2)
            table[:, :, positions < 0] = np.nan
        nan, posinf, neginf, zeros, l2, l1, max_abs = table.swapaxes(0, 1)
        return TensorStats(np.tile(numel, (len(snapshots), 1)), nan, posinf + neginf, zeros, l2, l1, max_abs)

    def name_in(self, snapshot: Snapshot, column: int) -> str | None:
        """The tensor's name as this snapshot spells it."""
        found = np.flatnonzero(self._placed[id(snapshot.layout)].columns == column)
        return snapshot.layout.names[found[0]] if len(found) else None

    def have_same_tensors(self, first: Snapshot, second: Snapshot) -> bool:
        """Whether two snapshots have the same tensors with the same shapes."""

        def sizes(snapshot: Snapshot) -> dict[int, tuple[int, ...]]:
            return dict(zip(self.columns(snapshot), snapshot.layout.shapes, strict=True))

        return first.layout.shapes is second.layout.shapes or sizes(first) == sizes(second)


def _keys(layout: Layout) -> Sequence[str]:
    plain = [unwrapped(name) for name in layout.names]
    return plain if len(set(plain)) == len(plain) else layout.names
