"""The gradients from one row to the end of the run, against the baseline at that row."""

from __future__ import annotations

import numpy as np

from gradtool.diagnosis.case import Case
from gradtool.runs.spikes import baselines_at
from gradtool.series import joint_norm, median, noise
from gradtool.signals import Floats, Signal

_SAMPLED = 200  # rows from the start of a long rise, and as many again from all of it
_LEAST_CLIMB = 1.15  # the smallest rise in one step that can stand out, however quiet the run


class Rise:
    def __init__(self, case: Case, norm: Signal, row: int) -> None:
        self._case, self._limits, self._norm, self._row = case, case.limits, norm, row
        (self._baseline,), (spread,) = baselines_at(norm.values, np.array([row]), case.limits.window)
        self._is_trusted, self._is_fatal = row >= case.limits.min_history, case.death is not None
        self._jitter = float(np.exp(case.limits.noise_sigmas * spread * self._is_trusted))
        self._bar = max(case.limits.spike_factor, self._jitter)
        spread_out = np.linspace(row, len(norm) - 1, _SAMPLED).astype(int)
        self._rows = np.union1d(np.arange(row, min(row + _SAMPLED, len(norm))), spread_out)
        self._factors: Floats = norm.values[self._rows] / self._baseline
        self._dying = self._deformed = np.zeros(len(self._rows), bool)
        if case.run.gradients and np.isin(norm.steps[self._rows], case.run.gradients.steps).all():
            self._look_at_tensors()
        self._disturbed = (self._factors > self._bar) | self._deformed

    def _look_at_tensors(self) -> None:
        case, limits, gradients = self._case, self._limits, self._case.gradients()
        rows = np.searchsorted(gradients.steps, self._norm.steps[self._rows])
        before = np.flatnonzero(gradients.whole[: rows[0]])[-limits.window :]
        usual, norms = case.usual_tensor_norms(int(rows[0])), case.tensor_norms(rows)
        live = usual > 0
        factors = np.array([joint_norm(row) for row in norms[:, live]]) / joint_norm(usual[live])
        if np.isnan(gradients.table.norms[before]).any():  # tensors that were unfrozen are no sign of trouble
            self._factors = factors
        zeros = gradients.table.zero_share
        margin = max(limits.zeros_rise, limits.noise_sigmas * float(noise(zeros[before])))
        self._dying = zeros[rows] > median(zeros[before]) + margin
        # Convergence shrinks all tensors alike, so only how the norm is shared out among them counts.
        shares = norms[:, live] / usual[live] / factors[:, None]
        self._deformed = self._dying | (np.exp(median(np.abs(np.log(shares)))) > limits.profile_factor)

    def stands_out(self) -> bool:
        """Dumps that are far apart may show only the flank of the peak, and the dead units after it."""
        is_sparse = self._norm.steps[self._row] - self._norm.steps[self._row - 1] > 1
        bar = self._bar**0.5 if is_sparse and self._dying[:2].any() else self._bar
        return bool(self._factors[0] > bar)

    def has_lasted(self) -> bool:
        limits, disturbed, factors = self._limits, self._disturbed, self._factors
        calm = len(disturbed) - 1 - int(np.flatnonzero(disturbed).max(initial=-1))
        if self._is_fatal:
            is_mostly = disturbed.mean() > 0.5 or (not calm and len(disturbed) <= limits.window)
            return bool(is_mostly) and not self._was_a_hard_batch()
        if (
            calm >= max(limits.lasting_steps, min(int(disturbed.sum()), limits.window))
            or disturbed.mean() < 0.5
        ):
            return False
        if disturbed.sum() >= limits.lasting_steps:
            return True
        # The run was stopped early, or its dumps are few: it takes a huge norm that stays huge, or kills units.
        span = self._norm.steps[-1] - self._norm.steps[self._row]
        is_long = len(disturbed) >= 3 or (len(disturbed) == 2 and span >= limits.lasting_steps)
        is_still_bad = (
            factors.min() >= limits.runaway_factor or factors[-1] == factors.max() or self._dying[-1]
        )
        return bool(is_long and disturbed.all() and factors.max() >= limits.runaway_factor and is_still_bad)

    def _was_a_hard_batch(self) -> bool:
        """One high step is no more, if the NaN after it spared the later layers as a fault in backward does."""
        gradients = self._case.run.gradients
        if len(self._factors) > 1 or self._factors[0] >= self._limits.runaway_factor or gradients is None:
            return False
        row = gradients.row_at(self._case.death or 0)
        return row < len(gradients) and bool(
            (gradients.table.norms[row, ~gradients.table.spoiled[row]] > -np.inf).any()
        )

    def is_violent(self) -> bool:
        """Whether it is more than the norm finding another level, as it does when a model leaves a plateau."""
        limits, factors = self._limits, self._factors
        if not self._is_trusted:  # the first steps of a run are often far from the later ones
            return bool(factors.max() >= limits.runaway_factor ** (1 if self._is_fatal else 2))
        if self._is_familiar() or self._only_leads_to_a_leap():
            return False
        lead = self._lead_up()
        is_huge = factors[: limits.lasting_steps].max() >= limits.runaway_factor * lead
        is_climbing = self._is_climbing() and (self._is_fatal or factors[-1] >= limits.spike_factor**2)
        if is_huge or is_climbing or self._dying.mean() > 0.5:
            return True
        jump = float(factors[:2].max())
        if self._deformed.any():
            return jump >= limits.spike_factor * lead
        # With the norm as the only sign, the jump must outlast one batch, and outrun the trend that led up to it.
        jump = min(jump, float(median(factors[: limits.lasting_steps])))
        doubt = 2 if self._case.run.precision.inferred else 1  # an inferred scale may have missed a doubling
        return jump >= limits.spike_factor * lead * max(lead, doubt)

    def _is_familiar(self) -> bool:
        """Whether the run has trained at such norms before."""
        earlier, size = self._norm.values[: self._row], self._limits.min_history
        highest = median(earlier[len(earlier) % size :].reshape(-1, size)).max() / self._baseline
        level = min(self._factors.max(), 2 * float(median(self._factors[: 2 * self._limits.lasting_steps])))
        return not self._is_fatal and bool(self._deformed.mean() < 0.5 and level < highest)

    def _only_leads_to_a_leap(self) -> bool:
        highest = np.maximum.accumulate(self._factors)[:-1]
        runaway = self._limits.runaway_factor
        return bool(
            (
                (highest < runaway) & (self._factors[1:] > runaway * highest) & (np.arange(len(highest)) > 0)
            ).any()
        )

    def _lead_up(self) -> float:
        """The last few norms before it over the baseline, which lags behind a trend."""
        norms = self._norm.values[max(self._row - 3, 0) : self._row] / self._baseline
        level = float(median(norms))
        # A last step that alone stands out from the noise is the foot of the rise, and no trend.
        if norms[-1] <= self._jitter * level or level > _LEAST_CLIMB:
            level = max(level, float(np.sqrt(norms[-2:].prod())))
        return max(level, 1.0)

    def _is_climbing(self) -> bool:
        """Whether nearly each step is above the one before. Three will do, if they stand out from the noise."""
        start = min(self._row, max(len(self._norm) - self._limits.lasting_steps - 1, 0))
        climbs = self._norm.values[start + 1 :] / self._norm.values[start:-1]
        is_steep = len(self._factors) <= 3 and (climbs[-3:] > max(self._jitter, _LEAST_CLIMB)).all()
        return bool(is_steep or (climbs > 1).mean() >= 0.9)

    def onset(self) -> int:
        """The step at its foot. A skipped step leaves the weights as they were, so overflows before it belong to it."""
        norms, row, baseline = self._norm.values, self._row, self._baseline
        climb = max(self._jitter, _LEAST_CLIMB) if self._is_trusted else np.inf
        is_sheer = norms[row] > self._limits.runaway_factor * norms[row - 1]
        while (
            not is_sheer
            and row > max(self._row - self._limits.window, 1)
            and norms[row - 1] > min(self._bar ** (2 / 3) * baseline, climb * max(norms[row - 2], baseline))
        ):
            row -= 1
        every = self._case.run.norm or self._norm
        first = every.row_at(self._norm.steps[row])
        while first > 1 and not np.isfinite(every.values[first - 1]):
            first -= 1
        return int(every.steps[first])
