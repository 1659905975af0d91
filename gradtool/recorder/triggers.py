"""Decides when the recorder writes a full dump."""

from __future__ import annotations

import math
from collections import deque
from statistics import median_low

import numpy as np

from gradtool.recorder.settings import Settings
from gradtool.runs.spikes import LEAST_HISTORY, WINDOW, is_spike
from gradtool.summary import Summary

PERIODIC, SPIKE, OVERFLOW, NONFINITE = "periodic", "spike", "overflow", "nonfinite"


class Triggers:
    """Each alarm cools down by itself, so that neither a spike nor a scaler's overflow hides a NaN after it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._norms: deque[float] = deque(maxlen=WINDOW)
        self._last: dict[str, int] = {}
        self._dumped: set[str] = set()  # since the last finite step

    def reason(self, step: int, total: Summary, norm: float, has_scaler: bool) -> str | None:
        """It must be given every step."""
        settings = self._settings
        if total.nonfinite:
            alarm: str | None = OVERFLOW if has_scaler and total.nonfinite > total.nan else NONFINITE
        else:
            alarm = SPIKE if is_spike(norm, np.array(self._norms), settings.spike_factor) else None
            self._norms.append(norm)
            self._dumped.clear()
        if alarm and not self._is_cooling(alarm, step) and alarm not in self._dumped:
            self._last[alarm] = step
            return alarm
        return PERIODIC if settings.every and step % settings.every == 0 else None

    def _is_cooling(self, alarm: str, step: int) -> bool:
        return alarm in self._last and 0 <= step - self._last[alarm] <= self._settings.cooldown

    def spike_above(self, step: int) -> float:
        """No norm up to this is a spike at that step."""
        if len(self._norms) < LEAST_HISTORY or self._is_cooling(SPIKE, step):
            return math.inf
        return (1 - 1e-6) * self._settings.spike_factor * median_low(self._norms) or math.inf

    def dumped(self, trigger: str) -> None:
        """Further nonfinite steps in a row show nothing new. Until this is called, they are tried again."""
        self._dumped.add(trigger)
