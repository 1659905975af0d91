"""The definition of a spike, shared by the recorder, the diagnosis and the page.

A norm spikes when it is over `FACTOR` times its baseline, the median of the `WINDOW` finite norms before it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import median_high
from typing import NamedTuple

import numpy as np

from gradtool.series import median, noise, windows_before
from gradtool.signals import Floats, Steps

FACTOR = 3.0
WINDOW = 20
LEAST_HISTORY = 5  # norms before a baseline is trusted
HISTORY = 128  # steps that show a run's ordinary variation, as in OLMo-core's SkipStepOptimizer
_SAMPLE_RISE = 4.0
_LEAST_RISE = 1.05  # a smooth curve has almost no variance, so any bump would be an outlier
_NOTED_SIGMAS, _OUTLIER_SIGMAS = 3.0, 5.0
# For normal noise: var(value - median of five values) / mean square of the trimmed successive differences.
_VARIANCE_FACTOR = 1.29 / 1.52
_ROWS_AT_ONCE = 1 << 16


class Baselines(NamedTuple):
    """The usual level and noise of the norm before each of some steps."""

    level: Floats
    noise: Floats  # from one step to the next, as a standard deviation of the logarithm


def baselines_at(norms: Floats, rows: Steps, window: int = WINDOW) -> Baselines:
    """The baseline before each of `rows`. `norms` must be finite."""
    with np.errstate(all="ignore"):
        logs = np.log(windows_before(norms, rows, window))
        return Baselines(np.exp(median(logs)), noise(logs))


def is_spike(norm: float, earlier: Floats, factor: float = FACTOR) -> bool:
    """Whether a norm is over `factor` times the median of the earlier norms."""
    if len(earlier) < LEAST_HISTORY or norm <= factor * earlier.min():  # a cheap test that settles most steps
        return False
    return bool(0 < factor * baselines_at(earlier, np.array([len(earlier)])).level[0] < norm)


class Rise(NamedTuple):
    """How far a loss or norm rose above its recent values."""

    factor: float  # the value over the baseline
    level: float  # the median of the last few values, which follows a falling curve more closely
    sigmas: float  # the rise over `level`, in standard deviations of the logarithm

    def is_outlier(self, sample_rise: float | None = None) -> bool:
        """Whether the rise is over 5 standard deviations, or over 3 if one sample dominates the batch's gradient."""
        return self.sigmas > (_NOTED_SIGMAS if (sample_rise or 0) > _SAMPLE_RISE else _OUTLIER_SIGMAS)


def rise_of(value: float | None, earlier: Sequence[float], factor: float = FACTOR) -> Rise | None:
    """How far a value rose above the `earlier` ones, up to HISTORY finite values. None for an ordinary step."""
    if value is None or len(earlier) < LEAST_HISTORY or min(earlier[-WINDOW:]) <= 0:
        return None
    baseline, level = median_high(earlier[-WINDOW:]), median_high(earlier[-LEAST_HISTORY:])
    is_highest = value > max(baseline, _LEAST_RISE * level, sorted(earlier[-LEAST_HISTORY:])[-2])
    if not (is_highest or value > factor * baseline):  # a cheap test that settles most steps
        return None
    with np.errstate(all="ignore"):
        # Skip the unsteady first quarter, and trim the largest changes so that one spike does not hide the next.
        changes = np.sort(np.abs(np.diff(np.log(earlier[len(earlier) // 4 :]))))
        variance = np.nanmean(np.square(changes[: math.ceil(0.95 * len(changes))])) * _VARIANCE_FACTOR
        sigmas = float(np.log(value / level) / np.sqrt(variance)) * min(len(earlier) / WINDOW, 1)
    return (
        Rise(value / baseline, level, sigmas) if value > factor * baseline or sigmas > _NOTED_SIGMAS else None
    )


def spikes_in(norms: Floats, factor: float, window: int) -> tuple[Steps, Floats]:
    """The rows that are over `factor` times their baseline, however short the history, and each one's factor."""
    # A baseline is at least the window's minimum, which rules out most rows without a sort.
    least, reach = norms.copy(), 1
    while reach <= min(window, len(norms)):
        least[reach:] = np.minimum(least[reach:], least[:-reach])
        reach *= 2
    rows = np.flatnonzero(norms > factor * least)
    parts = np.array_split(rows, len(rows) * min(window, len(norms)) // (WINDOW * _ROWS_AT_ONCE) + 1)
    levels = np.concatenate([median(windows_before(norms, part, window)) for part in parts])
    is_over = (norms[rows] > factor * levels) & (levels > 0)
    return rows[is_over], norms[rows[is_over]] / levels[is_over]
