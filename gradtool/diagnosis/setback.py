"""Finds how far a curve ends above the best level that it had reached, and where it left that level."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradtool.diagnosis.progress import Level, level_of, noise_in
from gradtool.series import median, windows_before
from gradtool.signals import Floats, Steps

_MOST_STRETCHES = 128  # of one length, that are tried as the best
_MOST_SAMPLES = 64  # of one stretch
_PLAIN_RISE = math.log(10)
_TENTH = 1.28  # standard deviations from the median of normal values to their tenth percentile
_BLOWN_UP = 1.25
_SHORTEST_BEST = 5  # rows; only at the very start can fewer show a level


class Setback(NamedTuple):
    best: Level
    final: Level
    sigmas: float  # the difference over its standard error, less what picking the best of many explains

    @property
    def height(self) -> float:
        return self.final.value - self.best.value


def setbacks(curve: Floats, window: int) -> Iterator[Setback]:
    """For final stretches of every length, against the best stretch of every length before them."""
    count = len(curve)
    stretches = {size: _stretches(curve, size) for size in _lengths(count - 1)}
    for length in _lengths(count - 1):
        start = count - length
        final = level_of(curve, start, count)
        # If nothing has changed, the noise is that of these rows and the ones before them alike.
        usual = noise_in(curve, start - max(2 * window, length), count)
        # But a blow-up between them is no noise, and the rows before it and at the end show that.
        ends = [
            noise_in(curve, count - max(length // 2, window // 2), count),
            noise_in(curve, start - window, start),
        ]
        calm = max(ends[: 1 + (start >= _SHORTEST_BEST)], key=lambda noise: noise.error(length))
        if usual.error(length) > _BLOWN_UP * calm.error(length):
            usual = calm._replace(spread=_BLOWN_UP * calm.spread)
        low_side = (final.value - float(np.quantile(curve[start:][-_MOST_STRETCHES:], 0.1))) / _TENTH
        for size, (stops, levels) in stretches.items():
            if not (earlier := int(np.searchsorted(stops, start, "right"))):
                continue
            at = int(levels[:earlier].argmin())
            best = Level(float(levels[at]), int(stops[at]) - size, size)
            if final.value <= best.value:
                continue
            noise = usual
            if size >= window / 2:
                noise = max(
                    usual, noise_in(curve, best.start, best.start + size), key=lambda one: one.error(size)
                )
            # Easy batches make a long tail on the low side, and a few rows may be no more than that.
            best_error = max(noise.error(size), low_side / size if length >= window / 2 else 0, 1e-9)
            luck = math.sqrt(2 * math.log(max(min(earlier, start / size), 1))) * best_error
            sigmas = (final.value - best.value - luck) / math.hypot(best_error, noise.error(length))
            yield Setback(best, final, sigmas)


def _lengths(longest: int) -> list[int]:
    lengths = [1]
    while lengths[-1] < longest:
        lengths.append(min(math.ceil(lengths[-1] * (1.3 if lengths[-1] < 64 else 2)), longest))
    return lengths


def _stretches(curve: Floats, size: int) -> tuple[Steps, Floats]:
    """Where each ends, and its level. Of short ones in a long curve, only the first and the last are tried."""
    stops = np.arange(
        size, len(curve) if size >= _SHORTEST_BEST else min(len(curve), 2 * size + 1), size // 4 + 1
    )
    if len(stops) > 2 * _MOST_STRETCHES:
        stops = np.concatenate([stops[:_MOST_STRETCHES], stops[-_MOST_STRETCHES:]])
    stride = size // _MOST_SAMPLES + 1
    return stops, median(curve[stops[:, None] - np.arange(1, size + 1, stride)])


def onset_of(curve: Floats, setback: Setback, window: int) -> int:
    """The row from which the curve stays well up, taken back to the foot of the rise."""
    height, earliest = setback.height, setback.best.start + 1
    # A rise that goes on to astronomical losses began where it became plain.
    stop = setback.best.start + setback.best.size
    height = min(height, 3 * max(_PLAIN_RISE, 3 * noise_in(curve, stop - window, stop).spread))
    onset = _crossing(curve, earliest, len(curve), setback.best.value + height / 3, height / 6)
    # The slower the rise, the longer the stretch that shows the level before it.
    window = max(
        window, _crossing(curve, onset, len(curve), setback.best.value + height * 2 / 3, height / 6) - onset
    )
    onset = min(onset, len(curve) - 1)
    while onset > earliest:
        base = float(median(windows_before(curve, np.array([onset]), window))[0])
        spread = noise_in(curve, onset - window, onset).spread
        rise, lead = curve[onset] - base, curve[onset - 1] - base
        if lead < min(4 * spread, rise / 5) and rise > 8 * spread:
            break  # a sheer rise has no foot
        margin = min(max(2 * spread, min(height / 20, 0.05)), height / 3)
        foot = _crossing(curve, max(earliest, onset - 4 * window), onset, base + margin, margin, window / 5)
        if foot >= onset:
            break
        onset = foot
    return onset


def _crossing(
    curve: Floats, start: int, stop: int, bar: float, softness: float, patience: float = math.inf
) -> int:
    """The row that best splits this stretch into what is under the bar and what is over. No outlier decides it.

    Going back, it gives up once `patience` more rows are under the bar than over.
    """
    excess = np.append(0, np.cumsum(np.clip((curve[start:stop] - bar) / softness, -1, 1)[::-1]))
    given_up = np.flatnonzero(np.maximum.accumulate(excess) - excess > patience)
    return stop - int(excess[: given_up[0] if len(given_up) else None].argmax())
