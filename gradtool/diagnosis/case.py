"""A Run as the detectors see it: what several of them need is worked out here, once."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gradtool.diagnosis.events import CannotRun, Lack
from gradtool.diagnosis.overflow import overflowed_rows
from gradtool.diagnosis.progress import may_round_to_0
from gradtool.diagnosis.thresholds import Thresholds
from gradtool.runs.gradients import Gradients
from gradtool.runs.incidents import BAD_GRADIENTS, OVERFLOW, Incident
from gradtool.runs.run import Run
from gradtool.series import final_stretch, median, stretches
from gradtool.signals import Flags, Floats, Signal, Steps

_ROUNDING = 2.0**-22  # two ulps: what float32 leaves of terms near 1 that cancel, as GRPO's advantages do
_FIRST_ROWS = 8
_NOTHING = Signal(np.zeros(0, np.int64), np.zeros(0), "")


@dataclass(frozen=True)
class Case:
    run: Run
    limits: Thresholds

    def gradients(self) -> Gradients:
        if self.run.gradients is None or not self.run.gradients.tensors.names:
            raise CannotRun(Lack.TENSORS)
        return self.run.gradients

    @cached_property
    def overflowed(self) -> Flags:
        """The rows of the gradients that are nonfinite only because the loss scale was too high."""
        gradients = self.gradients()
        overflowed = overflowed_rows(gradients, self.run.precision, self.exact_loss, self.limits)
        # A replay's word outranks the inference, and holds for the rest of its burst, as long as the loss is finite.
        for incident in self.run.incidents:
            row = gradients.row_at(incident.step)
            is_replayed = incident.kind == OVERFLOW or (
                incident.kind == BAD_GRADIENTS and incident.is_located
            )
            while is_replayed and row < len(gradients) and not gradients.finite[row]:
                overflowed[row] = incident.kind == OVERFLOW and math.isfinite(self.exact_loss(row) or 0)
                row += 1
        return overflowed

    def incident_at(self, step: int, *kinds: str) -> Incident | None:
        return next((one for one in self.run.incidents if one.step == step and one.kind in kinds), None)

    def exact_loss(self, row: int) -> float | None:
        """The loss of that row of the gradients, if what is on record can be trusted to show a NaN."""
        witness, logged = self.gradients().rows[row].witness, self.run.loss
        if witness.loss is not None or logged is None:
            return witness.loss
        loss = logged.at(witness.step)
        if loss is None or not math.isfinite(loss):
            return loss
        # The Trainer logs a running mean in place of a NaN, and then 0. Its figures get copied to other logs.
        return None if self.run.logging.hides_nan_loss or loss == 0 else loss

    def bad_loss_rank(self, step: int) -> int | None:
        """The first rank whose own loss was nonfinite, if not every rank's was."""
        return next(iter(self.run.gradients.bad_loss_ranks(step)), None) if self.run.gradients else None

    @property
    def loss_shows_progress(self) -> bool:
        """The loss of reinforcement learning does not. It often begins at 0, and rises as the policy moves."""
        first, logging = self.loss.values[:_FIRST_ROWS], self.run.logging
        # A loss that is merely tiny is steadier than rounding is.
        begins_at_0 = len(first) > 1 and np.abs(first[:2]).max() <= min(_ROUNDING, float(np.ptp(first)))
        return not (logging.has_rewards or logging.has_rival_losses or begins_at_0)

    @cached_property
    def zero_loss_from(self) -> int | None:
        """The step at which the loss dropped from its usual level to exactly 0, and stayed."""
        loss = self.run.loss or _NOTHING
        row = final_stretch(loss.values == 0)
        if row is None or self.run.logging.has_rewards or may_round_to_0(loss.values[:row]):
            return None
        return int(loss.steps[row])

    @cached_property
    def nonfinite_loss_from(self) -> int | None:
        return _lasting_from(self.run.loss)

    @cached_property
    def nonfinite_norm_from(self) -> int | None:
        """Overflows that happened to come just before a fault are not part of it."""
        step, gradients = _lasting_from(self.run.norm), self.run.gradients
        if step is None or gradients is None or step not in gradients.steps[~gradients.finite]:
            return step
        faults = gradients.steps[~gradients.finite & ~self.overflowed & (gradients.steps >= step)]
        return int(faults[0]) if len(faults) else step

    @cached_property
    def death(self) -> int | None:
        """The step from which the loss or the norm is nonfinite to the end."""
        steps = (self.nonfinite_loss_from, self.nonfinite_norm_from, self.hidden_nan_from)
        return min((step for step in steps if step is not None), default=None)

    @cached_property
    def hidden_nan_from(self) -> int | None:
        """The Trainer logs a NaN loss as 0. A true 0 shows itself by a finite norm that goes on changing."""
        step, norm = self.zero_loss_from, self.run.norm
        if step is None:
            return None
        if self.nonfinite_norm_from is not None:  # its figures get copied to other logs
            return step if self.run.logging.hides_nan_loss or step >= self.nonfinite_norm_from else None
        since = norm.values[norm.steps >= step] if norm else _NOTHING.values
        is_stuck = not len(since) or (len(since) > 1 and since[-1] != 0 and (since[-3:] == since[-1]).all())
        return step if self.run.logging.hides_nan_loss and is_stuck else None

    @cached_property
    def is_skipping(self) -> bool:
        """Whether the last steps' nonfinite norms are those of steps that a scaler skipped."""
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
        # An update by NaN or Inf would have spoiled the loss of the step after it.
        return bool(
            run.precision.has_scaler or self.longest_survived(run.norm) or np.isinf(since).mean() > 0.5
        ) and (len(since) == 1 or len(self.loss) > self.loss.row_at(step + 1) or not run.loss)

    @staticmethod
    def longest_survived(signal: Signal | None) -> int:
        """The most nonfinite rows in a row that a finite one followed."""
        spans = stretches(~np.isfinite(signal.values)) if signal else []
        return max((len(span) for span in spans if signal and span.stop < len(signal)), default=0)

    @cached_property
    def loss(self) -> Signal:
        """The finite losses that say how well the model did."""
        loss = self.run.loss or _NOTHING
        ends = (self.nonfinite_loss_from, self.zero_loss_from)
        end = min((step for step in ends if step is not None), default=math.inf)
        is_usable = np.isfinite(loss.values) & (loss.steps < end)
        if len(loss) > 1 and loss.values[0] == 0 != loss.values[1]:  # a meter that has not been filled yet
            is_usable[0] = False
        return self._of_the_model(loss, is_usable)

    @cached_property
    def norm(self) -> Signal:
        """The finite norms above 0, with the changes of an inferred loss scale taken out."""
        norm, gradients = self.run.norm or _NOTHING, self.run.gradients
        if gradients and self.run.precision.inferred and np.isin(norm.steps, gradients.steps).all():
            drift = self.run.precision.drift[np.searchsorted(gradients.steps, norm.steps)]
            norm = replace(norm, values=norm.values / drift)
        return self._of_the_model(norm, np.isfinite(norm.values) & (norm.values > 0))

    def _of_the_model(self, signal: Signal, usable: Flags) -> Signal:
        """One rank's fault inflates the mean over ranks, and says nothing of the model."""
        gradients = self.run.gradients
        if gradients and len(gradients.snapshots) > len(gradients):
            loud = np.array([row.loudness > self.limits.rank_factor for row in gradients.rows])
            usable = usable & ~np.isin(signal.steps, gradients.steps[loud])
        return signal if usable.all() else signal.where(usable)

    def tensor_norms(self, rows: int | slice | Steps) -> Floats:
        """By row and tensor, on the same scale as `norm`."""
        levels = self.gradients().table.norms[rows].astype(float)
        return np.asarray(10**levels / self.run.precision.drift[rows, None])

    def usual_tensor_norms(self, row: int) -> Floats:
        """Each tensor's median over the window of whole steps before that row."""
        return median(
            self.tensor_norms(np.flatnonzero(self.gradients().whole[:row])[-self.limits.window :]).T
        )

    def step_before(self, step: int) -> int | None:
        row = int(np.searchsorted(self.run.axis, step))
        return int(self.run.axis[row - 1]) if row else None


def _lasting_from(signal: Signal | None) -> int | None:
    row = final_stretch(~np.isfinite(signal.values)) if signal else None
    return None if signal is None or row is None else int(signal.steps[row])
