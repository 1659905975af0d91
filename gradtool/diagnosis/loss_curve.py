"""Weighs the setbacks of a loss: how much did one give back, and has it lasted?"""

from __future__ import annotations

import math

import numpy as np

from gradtool.diagnosis.case import Case
from gradtool.diagnosis.progress import curve_of, first_level, is_falling, last_level, level_of, noise_in
from gradtool.diagnosis.setback import Setback, setbacks
from gradtool.series import median, stretches
from gradtool.signals import Flags, Steps

_CHANCE_MARGIN = 0.025
_MOST_CLASSES = 1000
_TENFOLD = math.log(10)
_NEAR_0 = math.log(8)
_RECENT = 0.1  # of the run: a rise this late may be a spike that is on its way down


class LossCurve:
    """Heights are on the scale of `curve_of`, so a height of log(2) is a loss that has doubled."""

    def __init__(self, case: Case) -> None:
        self._case, self._limits = case, case.limits
        self.values = curve_of(case.loss.values)
        self._count, self._first = len(self.values), first_level(self.values)
        last_rows = min(max(self._count // 2, case.limits.window // 2), 2 * case.limits.window)
        self._noise = noise_in(self.values, self._count - last_rows, self._count)
        self._large = math.log(case.limits.loss_factor)
        self.mild = self._large / 2
        self._upset_margin = max(self.mild, case.limits.noise_sigmas * self._noise.spread)
        found = map(self._as_it_ends, setbacks(self.values, case.limits.window))
        self.setbacks = [setback for setback in found if setback.height >= self.mild]

    def _as_it_ends(self, setback: Setback) -> Setback:
        """A long final stretch counts for no more than its own end shows."""
        size = max(setback.final.size // 6, self._limits.lasting_steps)
        if size >= setback.final.size:
            return setback
        end = level_of(self.values, self._count - size, self._count).value + self._noise.error(size)
        return setback._replace(final=setback.final._replace(value=min(setback.final.value, end)))

    def progress_before(self, setback: Setback) -> float:
        return self._first - setback.best.value

    def _lost_shares(self, setback: Setback) -> tuple[float, float]:
        """Of the progress: in the loss itself, and on the curve's scale, where a huge first loss counts less."""
        progress, height = self.progress_before(setback), setback.height
        if height >= progress:
            return math.inf, math.inf
        if (self._case.loss.values[[0, setback.best.start]] < 0).any():  # the curve is the loss itself
            return height / progress, height / progress
        return math.exp(height - progress) * math.expm1(-height) / math.expm1(-progress), height / progress

    def gave_back_much(self, setback: Setback) -> bool:
        return self._lost_shares(setback)[0] >= self._limits.lost_share

    def gave_back_some(self, setback: Setback) -> bool:
        """A loss near 0 moves by large factors, and gives back next to nothing."""
        share, relative_share = self._lost_shares(setback)
        return max(2 * share, relative_share) >= self._limits.lost_share

    def is_far_from_0(self, setback: Setback) -> bool:
        """A language model's loss falls from 11 to 2.5, mostly at once. At 4 it has lost nearly all its training."""
        return self.progress_before(setback) < _NEAR_0

    def is_large(self, setback: Setback) -> bool:
        return setback.height >= self._large

    def overshot(self, row: int, setback: Setback) -> bool:
        """Whether the way from the best level to the final one led far over both."""
        margin = self._upset_margin
        excess = self.values[row : row + self._limits.window] - setback.final.value
        return bool((excess > margin).sum() > 1 or excess.max() > 1.5 * margin)

    def never_came_back(self, row: int) -> bool:
        """Whether each loss since that row is above each of the last few before it."""
        before, since = self.values[:row][-self._limits.window :], self.values[row:]
        # One of a noisy curve's rows has to be its lowest.
        bar = np.quantile(before, 0.9) + self._noise.spread * (len(before) == 1)
        return len(since) >= self._limits.window / 2 and bool(since.min() > bar)

    def ends_at_chance(self) -> bool:
        """A classifier that can only guess has the logarithm of its number of classes for a loss, as at its start."""
        losses = self._case.loss.values
        end = level_of(losses, self._count * 3 // 4, self._count).value
        if not 0.5 < end < math.log(_MOST_CLASSES):
            return False
        chance = math.log(round(math.exp(end)))
        return abs(end / chance - 1) < _CHANCE_MARGIN and abs(losses[0] / chance - 1) < 4 * _CHANCE_MARGIN

    def is_long_from(self, row: int, setback: Setback) -> bool:
        """Fewer rows do if they are far above the start or far apart, and any do if NaN follows."""
        limits, steps = self._limits, self._case.loss.steps
        needed = limits.lasting_steps
        if self._case.death is not None:
            needed = 1
        elif (
            self.values[row:].min() - max(self._first, setback.best.value)
            >= math.log(limits.runaway_factor) / 2
        ):
            needed = 2
        elif setback.final.value - self._first >= self._large:
            needed = 3
        elif steps[-1] - steps[row] >= limits.window or self._case.run.logging.unit == "epoch":
            needed = 3 if self._count < 10 * limits.window else needed
        return self._count - row >= min(needed, limits.lasting_steps)

    def may_pass(self, row: int, setback: Setback) -> bool:
        """Whether the rise from that row on could still be a spike, or hard batches before an unrelated NaN."""
        limits, before, since = self._limits, self.values[:row], self.values[row:]
        if self._case.death is not None:
            is_usual = since.max() <= before[-limits.window :].max() + self.mild
            return len(since) < limits.lasting_steps and bool(is_usual)
        spans = stretches(before > setback.best.value + setback.height / 2)
        arrived = int(np.argmax(before <= setback.best.value + setback.height / 4))
        survived = max((len(span) for span in spans if span.start > arrived and span.stop < row), default=0)
        if len(since) <= survived and setback.final.value < before.max():
            return True
        is_recent = len(since) < max(_RECENT * self._count, limits.window / 2)
        left = median(since[-max(len(since) // 8, 2) :]) - setback.best.value
        return is_recent and bool(left < (since.max() - setback.best.value) / 3)

    def _over_a_fruitless_end(self, margin: float) -> Flags:
        end = level_of(self.values, self._count * 3 // 4, self._count).value
        return np.asarray(
            (end >= self._first - self.mild / 2) & (self.values > max(self._first, end) + margin)
        )

    def fruitless_rows(self) -> Steps:
        """The rows of a blow-up, if the loss came back to its start, but was never below that before or after."""
        return np.flatnonzero(
            self._over_a_fruitless_end(self._upset_margin) & (self._count > self._limits.window)
        )

    def blew_up_in_vain(self) -> int | None:
        """The same with less proof: where such rows begin, if they are a good part of the run."""
        longest = max(stretches(self._over_a_fruitless_end(math.log(2))), key=len, default=range(0))
        rows = self.fruitless_rows()
        if len(longest) >= max(self._limits.lasting_steps / 2, _RECENT * self._count):
            return longest.start
        return int(rows[0]) if len(rows) >= max(self._limits.lasting_steps, _RECENT * self._count) else None

    def began_badly(self) -> int | None:
        """The row of a leap at the very start, if the loss then settled not far below where it began.

        A first row that is a mean over some steps may be ruined already, and then no row shows what was lost.
        """
        early = self.values[: self._limits.window // 2 + 1]
        has_settled = not is_falling(self._case.loss.values[self._count // 2 :], self._limits)
        is_near = last_level(self.values) > early[0] - math.log(self._limits.spike_factor)
        rows = np.flatnonzero(early > max(early[0], last_level(self.values)) + self._upset_margin)
        # A ruined model's loss is noisy enough to explain any one leap, but not several of this size.
        leaps = np.flatnonzero(early > max(early[0] + _TENFOLD, last_level(self.values) + _TENFOLD / 2))
        rows = leaps if len(leaps) >= self._limits.lasting_steps / 2 and not len(rows) else rows
        return int(rows[0]) if len(rows) and has_settled and is_near else None
