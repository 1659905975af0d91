"""Finds the tensor whose gradient norm changed most from one step to the next, for the timeline."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gradtool.diagnosis.nan_origin import origin_layer
from gradtool.runs.snapshot import Snapshot
from gradtool.runs.tensors import TensorIndex, TensorStats
from gradtool.signals import Floats


class Move(NamedTuple):
    """A tensor's L2 norm at two steps, over its finite entries and with the loss scale divided out."""

    tensor: str
    before: float | None
    after: float
    nonfinite: int = 0


class Motion:
    """Finds the tensor whose gradient norm changed most since the last finite step. Takes one rank's steps in order."""

    def __init__(self, tensors: TensorIndex) -> None:
        self._tensors = tensors
        self._last: Snapshot | None = None
        self._last_norms: Floats | None = None  # read only when they are needed
        self._cached_origin: tuple[tuple[int, bytes, float], Move] | None = None

    def carry_over(self, tensors: TensorIndex) -> None:
        """Switches to a new tensor index, after a live run has been read again."""
        if (before := self.last_norms()) is not None:
            known = dict(zip(self._tensors.names, before, strict=True))
            self._last_norms = np.array([known.get(name, 0.0) for name in tensors.names])
        self._tensors, self._cached_origin = tensors, None

    def last_norms(self) -> Floats | None:
        """Returns the tensors' norms at the last finite step, with 0 for a tensor that was absent."""
        if self._last and self._last_norms is None:
            self._last_norms = np.fmax(_norms(self._last, self._tensors.figures(self._last)), 0)
        return self._last_norms

    def pass_over(self, snapshot: Snapshot) -> None:
        """Makes a finite step the baseline for the next comparison, without comparing it."""
        if not snapshot.total.nonfinite:
            self._last, self._last_norms, self._cached_origin = snapshot, None, None

    def moved_most(self, snapshot: Snapshot) -> Move | None:
        """The tensor whose gradient norm changed most since the last finite step, with its norms before and after.

        If this step has a NaN or Inf, it is the tensor where that began instead.
        """
        if snapshot.total.nonfinite:
            return self._nan_origin(snapshot)
        last, change = self._last, snapshot.change
        if not (last and change and change.since == last.checksum and snapshot.layout is last.layout):
            return self._compared(snapshot)
        self.pass_over(snapshot)
        _, position, before, after = change
        return Move(snapshot.layout.names[position], before, after) if position >= 0 else None

    @np.errstate(all="ignore")
    def _compared(self, snapshot: Snapshot) -> Move | None:
        before, figures = self.last_norms(), self._tensors.figures(snapshot)
        norms = _norms(snapshot, figures)
        self._last, self._last_norms, self._cached_origin = snapshot, np.fmax(norms, 0), None
        if before is None or not (changes := np.fmax(np.abs(norms - before), 0)).any():
            return None
        return self._move(snapshot, figures, int(changes.argmax()), before)

    def _nan_origin(self, snapshot: Snapshot) -> Move:
        """Finds the tensor where a step's NaN or Inf began. Cached, since a dead run repeats the same statistics."""
        stored = id(snapshot.layout), snapshot.figures.tobytes(), snapshot.divisor
        if not self._cached_origin or self._cached_origin[0] != stored:
            figures = self._tensors.figures(snapshot)
            with np.errstate(all="ignore"):
                column = origin_layer(self._tensors, figures)[0]
            self._cached_origin = stored, self._move(snapshot, figures, column, self.last_norms())
        return self._cached_origin[1]

    def _move(self, snapshot: Snapshot, figures: TensorStats, column: int, before: Floats | None) -> Move:
        return Move(
            self._tensors.name_in(snapshot, column) or self._tensors.names[column],
            None if before is None else float(before[column]),
            float(figures.l2[column]) / snapshot.divisor,
            int(figures.nan[column] + figures.inf[column]),
        )


@np.errstate(all="ignore")
def _norms(snapshot: Snapshot, figures: TensorStats) -> Floats:
    return figures.l2 / snapshot.divisor
