"""Plots drawn with characters, for a terminal."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradtool.report.screen import Screen
from gradtool.report.text import number, percent

_BARS = " ▁▂▃▄▅▆▇█"
_ASCII_BARS = " ...:::##"
_HEIGHT = 8
_MOST_BARS = 24


def _binned(values: Sequence[float], bins: int) -> list[Sequence[float]]:
    return [values[len(values) * at // bins : len(values) * (at + 1) // bins] for at in range(bins)]


def _bin_maxima(bins: Sequence[Sequence[float]]) -> list[float | None]:
    """Returns each bin's largest positive finite value, or None."""
    return [max((value for value in column if 0 < value < math.inf), default=None) for column in bins]


def sparkline(screen: Screen, heights: Sequence[float]) -> str:
    """Returns one bar character for each height. Any height above 0 is visible."""
    marks, most = _BARS if screen.has_blocks else _ASCII_BARS, max(heights, default=0) or 1
    return "".join(marks[math.ceil(height / most * 8)] for height in heights)


def history_line(screen: Screen, values: Sequence[float], width: int) -> str:
    """Returns a one-line plot on a log scale. It spans at least a decade, so that noise looks flat."""
    bins = _binned(values, min(width, len(values)))
    logs = [math.log10(top) if top else None for top in _bin_maxima(bins)]
    low = min((log for log in logs if log is not None), default=0)
    rises = [0 if log is None else log - low + 1e-9 for log in logs]
    marks = sparkline(screen, [*rises, 1])
    return "".join(
        marks[at] if sum(map(math.isfinite, column)) >= len(column) / 2 else "!"
        for at, column in enumerate(bins)
    )


def summed_in_bins(counts: Sequence[int], size: int) -> list[int]:
    """Sums each `size` consecutive counts. All bins are equally wide, since a wider one would look like a peak."""
    return [sum(counts[at : at + size]) for at in range(0, len(counts), size)]


def draw_histogram(screen: Screen, first: int, counts: Sequence[int]) -> None:
    """Draws counts of magnitudes, where `counts[0]` is that of 2^first. The largest magnitudes are on top."""
    step = math.ceil(len(counts) / _MOST_BARS)
    bars = [(first + at * step, count) for at, count in enumerate(summed_in_bins(counts, step))]
    most, total = max(count for _, count in bars), sum(counts)
    room, block = max(10, min(screen.width - 36, 60)), "█" if screen.has_blocks else "#"
    for exponent, count in reversed(bars):
        label = f"2^{exponent:<5} {math.ldexp(1, exponent):8.1e}"
        screen.line(
            f"  {label} {percent(count / total):>7} {block * math.ceil(count / most * room)}".rstrip()
        )


def draw_series(screen: Screen, title: str, steps: Sequence[int], values: Sequence[float]) -> None:
    """Draws a bar chart on a log scale. A bar shows its steps' maximum, so spikes survive; `!` marks NaN or Inf."""
    room = max(10, min(screen.width - 13, 100))
    bins = _binned(values, min(room, len(values)))
    stretch = max(1, min(room // len(bins), 3))
    tops = _bin_maxima(bins)
    logs = [math.log(top) for top in tops if top]
    if not logs:
        return
    low, high = min(logs), max(logs)
    eighths = [
        1 + round((math.log(top) - low) / (high - low or 1) * (8 * _HEIGHT - 1)) if top else 0 for top in tops
    ]
    marks = _BARS if screen.has_blocks else _ASCII_BARS
    labels = {_HEIGHT - 1: number(math.exp(high), 3), 0: number(math.exp(low), 3)}
    axis = "".join(("-" if all(map(math.isfinite, column)) else "!") * stretch for column in bins)
    screen.line(f"{title} (log scale)" + ("; ! is NaN or Inf" if "!" in axis else ""))
    for level in reversed(range(_HEIGHT if high > low else 1)):
        cells = "".join(marks[max(0, min(height - 8 * level, 8))] * stretch for height in eighths)
        screen.line(f"{labels.get(level, ''):>10} |{cells}".rstrip())
    screen.line(f"{'':>10} +{axis}")
    first, last = str(steps[0]), str(steps[-1])
    screen.line(f"{'step':>10}  {first} {last:>{max(len(axis) - len(first) - 1, 0)}}")
    screen.line()
