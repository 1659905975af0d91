"""Hands each step's norms, by block, to the user's logger."""

from __future__ import annotations

import math
from collections.abc import Callable

from gradtool.layers.grouping import grouped
from gradtool.recorder.warn_once import WarnOnce
from gradtool.runs.snapshot import Snapshot

OnNorms = Callable[[dict[str, float], int], object]
_SECTION = "grad_norm"  # TensorBoard and W&B put the keys that share what is before a slash on one panel


class Curves:
    def __init__(self, on_norms: OnNorms, warn: WarnOnce) -> None:
        self._on_norms, self._warn = on_norms, warn
        self._names: tuple[str, ...] = ()
        self._blocks: dict[str, list[int]] = {}

    def hand_over(self, snapshot: Snapshot) -> None:
        """A logger that failed is called again at the next step, since its trouble may pass."""
        norms = self._norms(snapshot)
        try:
            self._on_norms(norms, snapshot.step)
        except Exception as error:
            self._warn(f"on_norms raised {type(error).__name__}: {error}", kind="on_norms")

    def _norms(self, snapshot: Snapshot) -> dict[str, float]:
        if snapshot.layout.names != self._names:
            self._names = snapshot.layout.names
            self._blocks = grouped(self._names, "block")
        columns = snapshot.columns()

        def norm_of(places: list[int]) -> float:
            if any(columns["nan"][at] for at in places):
                return math.nan
            if any(columns["posinf"][at] or columns["neginf"][at] for at in places):
                return math.inf
            return math.hypot(*(columns["l2"][at] for at in places)) / snapshot.divisor

        norms = {f"{_SECTION}/{block}": norm_of(places) for block, places in self._blocks.items()}
        # A stage of a pipeline has only its own part of the model.
        whole = "total" if snapshot.rank is None else f"total_rank{snapshot.rank}"
        return {**norms, f"{_SECTION}/{whole}": snapshot.norm}
