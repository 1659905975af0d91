"""What a spike is, for the recorder, the diagnosis and the page alike.

A norm spikes when it is over `FACTOR` times its baseline, the median of the `WINDOW` finite norms before it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gradtool.series import median, noise, windows_before
from gradtool.signals import Floats, Steps

FACTOR = 3.0
WINDOW = 20
LEAST_HISTORY = 5  # norms before a baseline is trusted
_ROWS_AT_ONCE = 1 << 16


class Baselines(NamedTuple):
    level: Floats
    noise: Floats  # from one step to the next, as a standard deviation of the logarithm


def baselines_at(norms: Floats, rows: Steps, window: int = WINDOW) -> Baselines:
    """`norms` are finite."""
    with np.errstate(all="ignore"):
        logs = np.log(windows_before(norms, rows, window))
        return Baselines(np.exp(median(logs)), noise(logs))


def is_spike(norm: float, earlier: Floats, factor: float = FACTOR) -> bool:
    if len(earlier) < LEAST_HISTORY or norm <= factor * earlier.min():  # spares most steps the median
        return False
    return bool(0 < factor * baselines_at(earlier, np.array([len(earlier)])).level[0] < norm)


def spikes_in(norms: Floats, factor: float, window: int) -> tuple[Steps, Floats]:
    """The rows that are over `factor` times their baseline, however short the history, and by what factors."""
    # A baseline is no lower than the least norm before it, which spares most rows the sorting.
    least, reach = norms.copy(), 1
    while reach <= min(window, len(norms)):
        least[reach:] = np.minimum(least[reach:], least[:-reach])
        reach *= 2
    rows = np.flatnonzero(norms > factor * least)
    parts = np.array_split(rows, len(rows) * min(window, len(norms)) // (WINDOW * _ROWS_AT_ONCE) + 1)
    levels = np.concatenate([median(windows_before(norms, part, window)) for part in parts])
    is_over = (norms[rows] > factor * levels) & (levels > 0)
    return rows[is_over], norms[rows[is_over]] / levels[is_over]
