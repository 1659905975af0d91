"""Passes each step's gradient norms, by block, to the user's `on_norms` callback."""

from __future__ import annotations

import math
from collections.abc import Callable

from gradtool.layers.grouping import grouped
from gradtool.recorder.warn_once import WarnOnce
from gradtool.runs.snapshot import Snapshot

OnNorms = Callable[[dict[str, float], int], object]
_SECTION = "grad_norm"  # TensorBoard and W&B group keys by the part before the slash


class NormLogger:
    def __init__(self, on_norms: OnNorms, warn: WarnOnce) -> None:
        self._on_norms, self._warn = on_norms, warn
        self._names: tuple[str, ...] = ()
        self._blocks: dict[str, list[int]] = {}

    def log_step(self, snapshot: Snapshot) -> None:
        """Passes the step's norms to the user's callback. If that raises, it warns once and tries again next step."""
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

        def norm_of(tensors: list[int]) -> float:
            if any(columns["nan"][index] for index in tensors):
                return math.nan
            if any(columns["posinf"][index] or columns["neginf"][index] for index in tensors):
                return math.inf
            return math.hypot(*(columns["l2"][index] for index in tensors)) / snapshot.divisor

        norms = {f"{_SECTION}/{block}": norm_of(places) for block, places in self._blocks.items()}
        # A pipeline stage holds only part of the model, so its total gets its own key.
        whole = "total" if snapshot.rank is None else f"total_rank{snapshot.rank}"
        return {**norms, f"{_SECTION}/{whole}": snapshot.norm}
