"""The Signal: one quantity of a run, such as the loss, with its own steps."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Steps = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Signal:
    """A quantity's value at each step. NaN is a real value; a step with no value is left out."""

    steps: Steps  # strictly rising
    values: Floats
    source: str  # the file that it was read from
    averaged: bool = False  # each value is a mean over the steps since the one before
    is_disputed: bool = False  # the log and the gradients disagreed, and only one of them is used
    derivation: str | None = None  # how the values were computed, such as "the sum of a and b"

    def __len__(self) -> int:
        return len(self.steps)

    def where(self, rows: Flags | slice) -> Signal:
        return replace(self, steps=self.steps[rows], values=self.values[rows])

    def at(self, step: int) -> float | None:
        row = self.row_at(step)
        return float(self.values[row]) if row < len(self) and self.steps[row] == step else None

    def row_at(self, step: float) -> int:
        """The index of the first row at or after the step, or the number of rows."""
        return int(np.searchsorted(self.steps, step))

    def before(self, step: float) -> Signal:
        return self.where(slice(self.row_at(step)))
