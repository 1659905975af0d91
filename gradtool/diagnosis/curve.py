"""Robust statistics of a loss or reward curve: its rolling median, its noise, and how far it rose or fell."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradtool.diagnosis.thresholds import Thresholds
from gradtool.series import median, noise, windows_before
from gradtool.signals import Floats, Signal, Steps

_MEDIAN_ERROR = math.sqrt(math.pi / 2)  # the standard error of a median, over that of a mean


def logged_median(values: Floats) -> float:
    """Returns the lower median. It is one of the values, so a reader can find it in the log."""
    return float(np.sort(values)[(len(values) - 1) // 2])


class Level(NamedTuple):
    """The median of a loss or reward curve over the rows from `start` to `stop`."""

    value: float
    start: int
    stop: int


class Rise(NamedTuple):
    """A worsening of the loss or reward, from its best median level to a later one."""

    best: Level
    later: Level

    @property
    def height(self) -> float:
        return self.later.value - self.best.value


class Curve:
    """A loss or reward, transformed so that lower is better and a difference is a relative change.

    A positive loss is replaced by its logarithm. A loss with negative values is divided by its typical magnitude,
    and so is a reward, which is also negated.
    """

    def __init__(self, signal: Signal, name: str, limits: Thresholds) -> None:
        """`signal` has at least one value, and all are finite. `name` is "loss" or "reward"."""
        self.signal, self.name, self._limits = signal, name, limits
        values = signal.values
        if name == "reward":
            self.values: Floats = -values / (
                max(abs(values[0]), np.quantile(np.abs(values), 1 - limits.level_share), values.std()) or 1
            )
        elif (values >= 0).all() and values.any():
            self.values = np.log(np.maximum(values, values[values > 0].min()))
        else:
            self.values = values / (max(abs(values[0]), abs(np.quantile(values, limits.level_share))) or 1)
        self.span = max(
            min(int(len(values) * limits.level_share), limits.level_rows), 1
        )  # rows in the rolling median's window
        self._repeats = bool(median(np.abs(np.diff(self.values))) == 0)
        self.noise = self._noise_in(self.values)

    def _noise_in(self, values: Floats) -> float:
        """Estimates the standard deviation from the median change between rows, with a steady trend removed."""
        limits, changes = self._limits, np.diff(values)
        spread = float(noise(values - np.nan_to_num(median(changes)) * np.arange(len(values))))
        if len(changes) and not spread:  # most rows repeat, as sparse rewards and rounded losses do
            spread = float(np.sqrt(np.mean(np.minimum(changes**2, 1)) / 2))
        # In a few rows, a blow-up would pass for noise. A reward has bounds, and cannot blow up.
        is_short = len(values) < 2 * limits.min_history and self.name != "reward"
        return min(spread, limits.short_noise if is_short else limits.most_noise)

    def __len__(self) -> int:
        return len(self.values)

    def level(self, start: int, stop: int) -> Level:
        return Level(float(median(self.values[start:stop])), start, stop)

    def last(self, rows: int) -> Level:
        return self.level(max(len(self) - rows, 0), len(self))

    @property
    def end(self) -> Level:
        """The level that a report quotes as the final loss."""
        return self.last(max(self.span, len(self) // self._limits.window))

    def logged(self, level: Level) -> float:
        """Converts a level from the curve's transformed scale back to the loss or reward as it was logged."""
        return logged_median(self.signal.values[level.start : level.stop])

    def error(self, rows: Steps | int) -> Floats:
        """Returns the standard error of a median over this many rows."""
        # The median of values that mostly repeat jumps from one to another, however many there are.
        share = np.minimum(_MEDIAN_ERROR / np.sqrt(rows) + self._repeats, 1)
        return np.asarray(np.maximum(self.noise * share, self._level_noise))

    @cached_property
    def _level_noise(self) -> float:
        """The standard deviation between successive levels of a long run. Sorted data makes it large."""
        count = len(self) // self.span
        levels = median(self.values[: count * self.span].reshape(count, self.span))
        return (
            float(noise(levels))
            if count >= self._limits.window and self.span == self._limits.level_rows
            else 0.0
        )

    @cached_property
    def rolling(self) -> tuple[Floats, Steps, Steps]:
        """The rolling median, with each window's start and stop. Early windows are shorter, to see early rises."""
        stops = np.union1d(
            np.arange(1, 2 * self.span), np.arange(2 * self.span, len(self), self.span // 2 + 1)
        )
        stops = np.append(stops[stops < len(self)], len(self))
        # Each early stop gets two windows: all rows so far, and their later half, which tracks a quick fall.
        early = stops[stops < 2 * self.span]
        sizes = np.minimum(np.concatenate([-(-early // 2), stops]), self.span)
        order = np.argsort(stops := np.concatenate([early, stops]), kind="stable")
        stops, sizes = stops[order], sizes[order]
        windows = windows_before(self.values, stops, self.span)
        windows[np.arange(self.span, 0, -1) > sizes[:, None]] = np.nan
        return median(windows), stops - sizes, stops

    def rise_to(self, later: Level) -> Rise | None:
        """Returns the rise to `later` from the earlier level with the lowest upper confidence bound.

        The bound is `noise_sigmas` standard errors above the level. Returns None if `later` is within it.
        """
        levels, starts, stops = self.rolling
        errors = np.hypot(self.error(stops - starts), self.error(later.stop - later.start))
        if self.noise and self.values[0] - later.value > self._limits.large_rise:
            # On a log scale, a loss that nears 0 grows noisier.
            recent = self._noise_in(self.values[: later.stop][-max(2 * self.span, self._limits.window) :])
            errors *= max(recent / self.noise, 1)
        bounds = np.where(stops <= later.start, levels + self._limits.noise_sigmas * errors, np.inf)
        if bounds[at := int(bounds.argmin())] >= later.value:
            return None
        return Rise(Level(float(levels[at]), int(starts[at]), int(stops[at])), later)

    @cached_property
    def highest_rise(self) -> Rise | None:
        """The largest rise anywhere in the curve, if it is significant and by at least `loss_factor`."""
        levels, starts, stops = self.rolling
        at = int((levels - np.minimum.accumulate(levels)).argmax())
        rise = self.rise_to(Level(float(levels[at]), int(starts[at]), int(stops[at])))
        return rise if rise and rise.height >= self._limits.large_rise else None

    def progress_to(self, level: Level) -> float:
        """Returns how far the curve fell to `level`, without the first tenth of the rows, where any loss falls fast."""
        row = int(level.start * self._limits.level_share)
        return min(float(self.values[0]), self.level(row, 2 * row + 1).value) - level.value

    def is_setback(self, rise: Rise) -> bool:
        """Whether a rise is not tiny, and undoes `lost_share` of the loss's fall or reaches `runaway_factor`."""
        limits = self._limits
        enough = min(limits.lost_share * self.progress_to(rise.best), math.log(limits.runaway_factor))
        return rise.height >= max(enough, limits.large_rise / 2)

    def onset_of(self, rise: Rise) -> int:
        """Returns the row where a rise begins: finds where a third of it is reached for good, then searches back."""
        limits, start, stop = self._limits, rise.best.start + 1, rise.later.stop
        # The cap keeps a rise to a huge loss from being dated late.
        third = min(rise.height / 3, max(limits.large_rise, limits.noise_sigmas * self.noise))
        # If only the last few rows are high, the rise began among them.
        around = self.level(max(stop - self.span, 0), stop)
        if around.start < rise.later.start and around.value - rise.best.value < third:
            start = max(start, around.start)
        onset, further = (self._crossing(start, stop, rise.best.value, thirds * third) for thirds in (1, 2))
        # The slower the rise, the further back its start may lie.
        earliest = max(start, onset - 2 * max(further - onset, 1))
        slight = min(max(third * limits.onset_share, 2 * self.noise), third)
        return self._crossing(earliest, onset + 1, rise.best.value, slight)

    def _crossing(self, start: int, stop: int, base: float, height: float) -> int:
        """Returns the change point between rows under and over `base + height`, by a clipped CUSUM."""
        votes = np.clip((self.values[start:stop] - base) / height - 1, -1, 1)
        return stop - 1 - int(np.cumsum(votes[::-1]).argmax())

    def has_fallen(self, start: int = 0, *, at_all: bool = False) -> bool:
        """Whether the rows from `start` on end significantly lower than they begin.

        Compares the mean of the last third with that of the first 1, 2, 4... rows. The fall must also be by
        `least_fall`, unless `at_all` is set.
        """
        limits, third = self._limits, (len(self) - start) // 3
        if len(self) - start < limits.min_history:
            return False
        late = self.values[-max(third, 2) :]
        for rows in {min(2**power, third) for power in range(third.bit_length() + 1)} - {0}:
            fall = self._winsorized_mean(self.values[start : start + rows]) - self._winsorized_mean(late)
            error = self.noise * math.sqrt(1 / rows + 1 / len(late))
            if fall > max(
                limits.learning_sigmas * max(error, self._level_noise), 0 if at_all else limits.least_fall
            ):
                return True
        return False

    def has_settled(self) -> bool:
        """Whether the curve has stopped falling after its first quarter."""
        return len(self) >= self._limits.window and not self.has_fallen(len(self) // 4)

    def _winsorized_mean(self, values: Floats) -> float:
        """Returns the mean with outliers clipped, which detects a small fall sooner than the median does."""
        middle, reach = median(values), self._limits.noise_sigmas * self.noise
        return float(np.clip(values, middle - reach, middle + reach).mean())
