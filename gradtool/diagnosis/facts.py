"""RunFacts: a Run, with the derived signals and facts that several rules need, each computed once."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradtool.checkpoints.choice import Assessment
from gradtool.checkpoints.intervals import Interval
from gradtool.diagnosis.curve import Curve
from gradtool.diagnosis.events import CannotRun, Cause, SkipReason
from gradtool.diagnosis.overflow import overflowed_rows
from gradtool.diagnosis.thresholds import Thresholds
from gradtool.runs.gradients import Gradients
from gradtool.runs.incidents import BAD_GRADIENTS, OVERFLOW, Incident
from gradtool.runs.run import Run
from gradtool.series import final_stretch, first_lasting, median, stretches
from gradtool.signals import Flags, Floats, Signal, Steps

_NOTHING = Signal(np.zeros(0, np.int64), np.zeros(0), "")


class NonfiniteCheckpoint(NamedTuple):
    """The oldest checkpoint with nonfinite weights, in a run that did not train on afterwards."""

    path: str
    step: int
    step_before: int | None  # the previous checkpoint's step
    tensors: Sequence[str]


class Readings(NamedTuple):
    """What the rules need from checkpoints, dumps and earlier attempts. It is read once the verdict is known."""

    failed_at: float = math.inf  # the failure's step; findings after it are symptoms, and are left out
    died_at: float = math.inf  # the same, but only if the run did not recover
    nonfinite_checkpoint: NonfiniteCheckpoint | None = None
    checkpoints: Sequence[Assessment] = ()
    # Without recorded gradients, the changes between checkpoints stand in for them.
    last_sound: Interval | None = None  # ends at the checkpoint to resume from
    over_onset: Interval | None = None  # from there to the first checkpoint after a divergence
    stateless: int = 0  # the number of weights with no optimizer state, which never had a gradient
    row_norms: Mapping[tuple[int, int], Floats] = {}  # by the gradient table's (row, column)
    abandoned: Mapping[int, Cause] = {}  # the failure of each earlier attempt, by its index


class Growth(NamedTuple):
    """A layer whose largest attention logit has grown past its threshold."""

    step: int  # of the last of `logit_readings` readings over the threshold
    since: int  # the step of the first of those readings
    layer: str
    first: float  # the logit at the start of the run
    threshold: float


class RunFacts:
    def __init__(self, run: Run, limits: Thresholds) -> None:
        self.run, self.limits, self.readings = run, limits, Readings()

    def with_readings(self, readings: Readings) -> RunFacts:
        """Returns a copy with these readings, which keeps the cached properties."""
        facts = copy.copy(self)
        facts.readings = readings
        return facts

    def step_before(self, step: int) -> int | None:
        row = int(np.searchsorted(self.run.axis, step))
        return int(self.run.axis[row - 1]) if row else None

    def incident_at(self, step: int, *kinds: str) -> Incident | None:
        return next(
            (found for found in self.run.incidents if found.step == step and found.kind in kinds), None
        )

    # The finite signals

    @cached_property
    def loss(self) -> Signal:
        """The finite losses, up to where the loss turns NaN, Inf or 0 for good."""
        loss = self.run.loss or _NOTHING
        end = _first_of(self.nonfinite_loss_from, self.zero_loss_from)
        is_usable = np.isfinite(loss.values) & (loss.steps < (math.inf if end is None else end))
        if len(loss) > 1 and loss.values[0] == 0 != loss.values[1]:  # an empty running average logs 0
            is_usable[0] = False
        return self._without_rank_outliers(loss, is_usable)

    @cached_property
    def norm(self) -> Signal:
        """The finite, positive gradient norms, corrected for changes of an inferred loss scale."""
        norm, gradients = self.run.norm or _NOTHING, self.run.gradients
        if gradients and self.run.precision.inferred and np.isin(norm.steps, gradients.steps).all():
            drift = self.run.precision.drift[np.searchsorted(gradients.steps, norm.steps)]
            norm = replace(norm, values=norm.values / drift)
        return self._without_rank_outliers(norm, np.isfinite(norm.values) & (norm.values > 0))

    def _without_rank_outliers(self, signal: Signal, usable: Flags) -> Signal:
        """Keeps the usable rows, except those where one outlier rank inflates the mean over ranks."""
        gradients = self.run.gradients
        if gradients and len(gradients.snapshots) > len(gradients):
            has_outlier = np.array(
                [row.norm_over_median_rank > self.limits.rank_factor for row in gradients.rows]
            )
            usable = usable & ~np.isin(signal.steps, gradients.steps[has_outlier])
        return signal if usable.all() else signal.where(usable)

    @cached_property
    def loss_shows_progress(self) -> bool:
        """Whether a falling loss means learning. Not so for a GAN, or for a policy loss, which starts near 0."""
        logging, limits, first = self.run.logging, self.limits, self.loss.values[: self.limits.window]
        if logging.has_rewards or logging.has_rival_losses or len(first) < 2:
            return not (logging.has_rewards or logging.has_rival_losses)
        if first.min() < 0 < first.max() and abs(first[0]) < limits.rounded_loss * median(np.abs(first)):
            return False
        # A policy loss starts as rounding noise; a loss that is merely tiny varies less than its size.
        if np.abs(first[:2]).max() > min(limits.cancelled_loss, np.ptp(first)):
            return True
        # Two zeros may also come from an empty running average. Then an ordinary, falling loss follows.
        rest = first[2:]
        return bool(len(rest) and rest.min() > limits.rounded_loss and rest[0] >= median(rest))

    @cached_property
    def curve(self) -> Curve | None:
        """The curve by which learning is judged: the reward if there is one, or else the loss."""
        reward = self.run.reward
        if self.run.logging.has_rewards and reward and np.isfinite(reward.values).any():
            return Curve(reward.where(np.isfinite(reward.values)), "reward", self.limits)
        if not (self.loss_shows_progress and len(self.loss)):
            return None
        return Curve(self.loss.where(slice(int((self.loss.values != 0).argmax()), None)), "loss", self.limits)

    def has_converged(self, step: int) -> bool:
        """Whether the loss before `step` is so near 0 that it, or its gradient, could round to 0."""
        losses = np.abs(self.run.loss.before(step).values) if self.run.loss else _NOTHING.values
        recent = losses[-self.limits.stalled_steps :]
        return len(losses) > 1 and bool(recent.min() < self.limits.converged_share * losses[0])

    @cached_property
    def attention_growth(self) -> list[Growth]:
        """The layers whose attention logits grew: the earliest first, and then the largest."""
        limits, found = self.limits, []
        for layer, logits in self.run.stability.attention_logits.items():
            first = float(logits.values[: limits.logit_readings].max())
            threshold = max(limits.attention_logit, limits.attention_factor * first)
            if (row := first_lasting(logits.values > threshold, limits.logit_readings)) is not None:
                step, since = logits.steps[[row, row + 1 - limits.logit_readings]].tolist()
                found.append((step, -logits.values[row], Growth(step, since, layer, first, threshold)))
        return [growth for *_, growth in sorted(found)]

    # NaN and Inf in the signals

    @cached_property
    def nonfinite_loss_from(self) -> int | None:
        return lasting_from(self.run.loss, lambda values: ~np.isfinite(values))

    @cached_property
    def nonfinite_norm_from(self) -> int | None:
        """The step from which the norm stays nonfinite, not counting fp16 overflows just before a real fault."""
        norm, loss, gradients = self.run.norm, self.run.loss, self.run.gradients
        step = lasting_from(norm, lambda values: ~np.isfinite(values))
        # Some logs print the norm only when it is nonfinite, so it was finite at the rows in between.
        if norm and loss and step is not None and not (gradients or np.isfinite(norm.values).any()):
            since = np.isfinite(loss.values[loss.row_at(step) :]).sum()
            step = None if since > max(2 * len(norm), self.limits.lasting_steps) else step
        if step is None or gradients is None or step not in gradients.steps[~gradients.finite]:
            return step
        faults = gradients.steps[~gradients.finite & ~self.overflowed & (gradients.steps >= step)]
        return int(faults[0]) if len(faults) else step

    @cached_property
    def zero_loss_from(self) -> int | None:
        """The step at which the loss dropped from its usual level to exactly 0, and stayed."""
        loss = self.run.loss
        if not loss or loss.values[-1] != 0 or self.run.logging.has_rewards:
            return None
        if self.nonfinite_norm_from is not None:  # beside a nonfinite norm, 0 is not a rounded loss
            return lasting_from(loss, lambda values: values == 0)
        row = stretches(loss.values == 0)[-1].start
        recent = np.abs(loss.values[:row][-self.limits.stalled_steps :])
        is_rounded = self.has_converged(int(loss.steps[row])) and recent.min() <= self.limits.rounded_loss
        return None if is_rounded else int(loss.steps[row])

    @cached_property
    def hidden_nan_from(self) -> int | None:
        """The step from which a logged loss of 0 stands for NaN, as in the Trainer's logs.

        A loss of 0 beside a finite norm that keeps changing is really 0, and does not count.
        """
        step, norm, hides_nan = self.zero_loss_from, self.run.norm, self.run.logging.hides_nan_loss
        if step is None:
            return None
        if self.nonfinite_norm_from is not None:  # the Trainer's zeros get copied into other logs too
            return step if hides_nan or step >= self.nonfinite_norm_from else None
        since = norm.values[norm.steps >= step][-self.limits.stalled_steps :] if norm else _NOTHING.values
        is_stuck = not len(since) or (len(since) > 1 and since[-1] != 0 and (since == since[-1]).all())
        return step if hides_nan and is_stuck else None

    @cached_property
    def nonfinite_from(self) -> int | None:
        """The step from which the loss or the norm is nonfinite to the end."""
        return _first_of(self.nonfinite_loss_from, self.nonfinite_norm_from, self.hidden_nan_from)

    @cached_property
    def is_skipping(self) -> bool:
        """Whether the nonfinite norms at the end of the run are of steps that a loss scaler skipped."""
        run, step = self.run, self.nonfinite_norm_from
        if run.norm is None or step is None or run.precision.has_scaler is False:
            return False
        if self.nonfinite_loss_from is not None or self.hidden_nan_from is not None:
            return False
        if run.gradients and step in run.gradients.steps:
            row = run.gradients.row_at(step)
            never_began = row == 0 and run.precision.has_scaler and (run.gradients.figures(0).inf > 0).any()
            return bool(self.overflowed[row:].all() or never_began)
        since = run.norm.values[run.norm.row_at(step) :]
        has_scaler = run.precision.has_scaler or longest_survived(run.norm) or np.isinf(since).mean() > 0.5
        # A nonfinite update would have made the next step's loss nonfinite.
        is_next_loss_finite = len(since) == 1 or len(self.loss) > self.loss.row_at(step + 1) or not run.loss
        return bool(has_scaler and is_next_loss_finite)

    # Per-tensor gradients

    def gradients(self) -> Gradients:
        """Returns the per-tensor gradients, or raises CannotRun if the run has none."""
        if self.run.gradients is None or not self.run.gradients.tensors.names:
            raise CannotRun(SkipReason.TENSORS)
        return self.run.gradients

    @cached_property
    def overflowed(self) -> Flags:
        """For each row of the gradients, whether it is nonfinite only because the loss scale was too high."""
        gradients = self.gradients()
        overflowed = overflowed_rows(gradients, self.run.precision, self.exact_loss, self.limits)
        # A replay's result overrides the inference until the next finite row.
        for incident in self.run.incidents:
            row = gradients.row_at(incident.step)
            is_replayed = incident.kind == OVERFLOW or (
                incident.kind == BAD_GRADIENTS and incident.is_located
            )
            while is_replayed and row < len(gradients) and not gradients.finite[row]:
                overflowed[row] = incident.kind == OVERFLOW and math.isfinite(self.exact_loss(row) or 0)
                row += 1
        return overflowed

    def exact_loss(self, row: int) -> float | None:
        """Returns the loss at a row of the gradients, or None if it is unknown or could hide a NaN."""
        witness, logged = self.gradients().rows[row].witness, self.run.loss
        if witness.loss is not None or logged is None:
            return witness.loss
        loss = logged.at(witness.step)
        if loss is None or not math.isfinite(loss):
            return loss
        return None if self.run.logging.hides_nan_loss or loss == 0 else loss

    def bad_loss_rank(self, step: int) -> int | None:
        """Returns the first rank with a nonfinite loss, unless every rank's loss was nonfinite."""
        return next(iter(self.run.gradients.bad_loss_ranks(step)), None) if self.run.gradients else None

    def tensor_norms(self, rows: int | slice | Steps) -> Floats:
        """Returns each tensor's gradient norm at these rows, on the same scale as `norm`."""
        levels = self.gradients().table.norms[rows].astype(float)
        return np.asarray(10**levels / self.run.precision.drift[rows, None])

    def usual_tensor_norms(self, row: int) -> Floats:
        """Returns each tensor's median norm over the last `window` complete, finite steps before `row`."""
        return median(
            self.tensor_norms(np.flatnonzero(self.gradients().whole[:row])[-self.limits.window :]).T
        )


def begins_at_the_start(steps: Steps) -> bool:
    """Whether the steps begin where training did, and not in an excerpt or after a resume."""
    return len(steps) > 0 and steps[0] <= max(2 * np.diff(steps[:2]).sum(), 1)


def longest_survived(signal: Signal | None) -> int:
    """Returns the length of the longest nonfinite streak that a finite value followed."""
    spans = stretches(~np.isfinite(signal.values)) if signal else []
    return max((len(span) for span in spans if signal and span.stop < len(signal)), default=0)


def lasting_from(signal: Signal | None, test: Callable[[Floats], Flags]) -> int | None:
    """Returns the step from which a signal meets a condition, such as being NaN, until the end, or None."""
    row = final_stretch(test(signal.values)) if signal else None
    return None if signal is None or row is None else int(signal.steps[row])


def _first_of(*steps: int | None) -> int | None:
    return min((step for step in steps if step is not None), default=None)
