"""The level of a noisy curve, and whether it has moved by more than its noise explains."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gradtool.diagnosis.thresholds import Thresholds
from gradtool.series import median
from gradtool.signals import Floats

_MEDIAN_ERROR = 1.25  # the standard error of a median, over that of a mean
_MOST_INDEPENDENT = 48  # neighbouring losses share data and weights, so more of them prove no more
_TRIMMED_CHANGE = 0.79  # the mean of the smaller four fifths of |a - b|, for two standard normal values
_LAG = 4
_ROWS_TO_SHOW_LIKENESS = 30
_MOST_LIKENESS = 0.8
_MOST_SAMPLES = 256
_FEWEST_FOR_NOISE = 6
_UNKNOWN_NOISE = 0.3  # what is assumed, at most, of a curve too short to show its own
_CONVERGED = 0.02  # of the first loss
_NEXT_TO_0 = 2e-3
_LEAST_FALL = 0.02


class Level(NamedTuple):
    """Of a stretch of a curve."""

    value: float
    start: int
    size: int


def first_level(values: Floats) -> float:
    """Never above the very first value, since trouble can begin at the second."""
    return min(float(values[0]), float(median(values[: min(max(len(values) // 20, 1), 5)])))


def last_level(values: Floats) -> float:
    return float(median(values[-min(max(len(values) // 8, 1), _MOST_SAMPLES) :]))


def has_converged(losses: Floats) -> bool:
    """From so near 0, a loss or its gradient can reach 0 by being rounded."""
    return len(losses) > 1 and abs(losses[-3:-1]).min() < _CONVERGED * abs(first_level(losses))


def curve_of(losses: Floats) -> Floats:
    """The losses on a scale where a difference is a relative change: logarithms, if none is negative."""
    if (losses >= 0).all() and losses.any():
        return np.asarray(np.log(np.maximum(losses, losses[losses > 0].min())))
    return np.asarray(losses / (max(abs(first_level(losses)), abs(float(np.quantile(losses, 0.1)))) or 1))


def level_of(curve: Floats, start: int, stop: int) -> Level:
    return Level(
        float(median(curve[start : stop : (stop - start) // _MOST_SAMPLES + 1])), start, stop - start
    )


class Noise(NamedTuple):
    spread: float  # of single rows about their level, as a standard deviation
    memory: float  # rows that together say as much as one independent row

    def error(self, size: int) -> float:
        """The standard error of the level of so many rows."""
        independent = min(size / self.memory, _MOST_INDEPENDENT)
        return self.spread * min(_MEDIAN_ERROR / math.sqrt(independent), 1)


def noise_in(curve: Floats, start: int, stop: int) -> Noise:
    """From the last rows of that stretch. It errs high, the more so the fewer they are."""
    rows = curve[max(start, stop - _MOST_SAMPLES, 0) : stop]
    near = _change_over(rows, 1)
    if len(rows) < _FEWEST_FOR_NOISE:
        return Noise(min(near, _UNKNOWN_NOISE), 1)
    # Sorted data and smoothed logs make neighbours alike, and then rows further apart differ more.
    far = max(near, _change_over(rows, _LAG) if len(rows) >= 4 * _LAG else 0)
    far = near + (far - near) * len(rows) / (len(rows) + _ROWS_TO_SHOW_LIKENESS)
    likeness = min(1 - (near / far) ** 2, _MOST_LIKENESS) if far else 0
    return Noise(far * (1 + 1 / math.sqrt(len(rows))), (1 + likeness) / (1 - likeness))


def _change_over(rows: Floats, lag: int) -> float:
    """A standard deviation, from the differences of rows so far apart. A trend or a leap adds little."""
    changes = rows[lag:] - rows[:-lag]
    if len(changes) >= _FEWEST_FOR_NOISE:
        changes = changes - median(changes)
    sizes = np.sort(np.abs(changes))[: max(len(changes) * 4 // 5, 1)]
    return float(sizes.mean()) / _TRIMMED_CHANGE if len(sizes) else 0.0


def may_round_to_0(losses: Floats) -> bool:
    """Whether the last of them are so near 0 that the digits which are logged could be lost."""
    if not has_converged(losses):
        return False
    resolution = np.diff(np.unique(losses[-_MOST_SAMPLES:])).min(initial=math.inf)
    return bool(abs(losses[-3:]).min() <= max(_NEXT_TO_0, 3 * resolution if resolution < math.inf else 0))


def has_fallen(losses: Floats, limits: Thresholds) -> bool:
    """Most of a fall can be over within the first rows."""
    return any(is_falling(losses[:rows], limits) for rows in (None, limits.window, 3 * limits.window))


def is_falling(losses: Floats, limits: Thresholds) -> bool:
    if (third := len(losses) // 3) < 2:
        return False
    curve = curve_of(losses)
    fall = level_of(curve, 0, third).value - level_of(curve, len(curve) - third, len(curve)).value
    error = noise_in(curve, 0, len(curve)).error(third) * math.sqrt(2)
    return fall > max(limits.noise_sigmas * error, _LEAST_FALL)
