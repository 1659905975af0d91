"""Which tensor moved most from one step to the next."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gradtool.diagnosis.origin import origin_layer
from gradtool.runs.snapshot import Snapshot
from gradtool.runs.tensors import TensorIndex
from gradtool.signals import Floats


class Move(NamedTuple):
    """L2 norms of the finite entries, with the loss scale taken out."""

    tensor: str
    before: float | None
    after: float
    nonfinite: int = 0


class Motion:
    """Give it the steps in order. Each is compared with the last finite step of its rank."""

    def __init__(self) -> None:
        self._last: dict[int | None, tuple[tuple[str, ...], Floats]] = {}
        self._passed: dict[int | None, tuple[Snapshot, TensorIndex]] = {}

    def pass_over(self, snapshot: Snapshot, tensors: TensorIndex) -> None:
        """Its figures are read only if the next step is compared with it."""
        if not snapshot.total.nonfinite:
            self._passed[snapshot.rank] = snapshot, tensors

    @np.errstate(all="ignore")
    def moved_most(self, snapshot: Snapshot, tensors: TensorIndex) -> Move | None:
        """The largest change of norm; in a nonfinite step, the tensor that the diagnosis would blame."""
        if passed := self._passed.pop(snapshot.rank, None):
            self.moved_most(*passed)
        figures, names = tensors.figures(snapshot), tensors.names
        norms = figures.l2 / snapshot.divisor
        last_names, before = self._last.get(snapshot.rank, (names, None))
        if before is not None and last_names is not names:  # a live run has been read again
            known = dict(zip(last_names, before, strict=True))
            before = np.array([known.get(name, 0.0) for name in names])
        if snapshot.total.nonfinite:
            at = origin_layer(tensors, figures)[0]
        else:
            self._last[snapshot.rank] = names, np.where(np.isnan(norms), 0, norms)
            changes = np.zeros(0) if before is None else np.fmax(np.abs(norms - before), 0)
            if not changes.any():
                return None
            at = int(changes.argmax())
        return Move(
            tensors.name_in(snapshot, at) or names[at],
            None if before is None else float(before[at]),
            float(norms[at]),
            int(figures.nan[at] + figures.inf[at]),
        )
