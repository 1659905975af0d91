"""Decides at which steps the recorder dumps the full gradients."""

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
    """Picks the steps to dump. Each trigger has its own cooldown, so a spike or an overflow cannot hide a later NaN."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._norms: deque[float] = deque(maxlen=WINDOW)
        self._last: dict[str, int] = {}
        self._dumped: set[str] = set()  # the triggers dumped since the last finite step

    def reason(self, step: int, total: Summary, norm: float, has_scaler: bool) -> str | None:
        """The trigger that fires at this step, or None. Call it at every step, with the unscaled norm."""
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
        """A lower bound of the norms that would be a spike at this step."""
        if len(self._norms) < LEAST_HISTORY or self._is_cooling(SPIKE, step):
            return math.inf
        return (1 - 1e-6) * self._settings.spike_factor * median_low(self._norms) or math.inf

    def dumped(self, trigger: str) -> None:
        """Notes a successful dump. Until then, each further nonfinite step in a row triggers another attempt."""
        self._dumped.add(trigger)
