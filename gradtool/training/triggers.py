"""When the recorder writes a full dump."""

from __future__ import annotations

import math
import statistics
from collections import deque

PERIODIC, SPIKE, NONFINITE = "periodic", "spike", "nonfinite"
_BASELINE_STEPS = 20
_LEAST_BASELINE_STEPS = 5


class Triggers:
    """The two alarms cool down separately, so that a spike never hides the NaN that follows it."""

    def __init__(self, every: int | None, cooldown: int, spike_factor: float) -> None:
        self._every, self._cooldown, self._spike_factor = every, cooldown, spike_factor
        self._norms: deque[float] = deque(maxlen=_BASELINE_STEPS)
        self._last: dict[str, int] = {}
        self._outbreak_dumped = False

    def reason(self, step: int, norm: float) -> str | None:
        """Give it every step, with the loss scale taken out of the norm."""
        if math.isfinite(norm):
            baseline = statistics.median(self._norms) if len(self._norms) >= _LEAST_BASELINE_STEPS else 0.0
            alarm = SPIKE if 0 < self._spike_factor * baseline < norm else None
            self._norms.append(norm)
            self._outbreak_dumped = False
        else:
            # After the first, further nonfinite steps in a row show nothing new.
            alarm = None if self._outbreak_dumped else NONFINITE
        if alarm and not (alarm in self._last and 0 <= step - self._last[alarm] <= self._cooldown):
            self._last[alarm] = step
            self._outbreak_dumped = alarm == NONFINITE
            return alarm
        return PERIODIC if self._every and step % self._every == 0 else None
