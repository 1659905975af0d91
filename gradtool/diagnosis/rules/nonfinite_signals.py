"""Detects a lasting NaN or Inf from the loss and the gradient norm alone, as in a log.

`nonfinite`: The loss, the gradient norm or the last checkpoint stays NaN or Inf, and the record cannot tell in
which pass it began.

`late_nonfinite`: The last few rows are nonfinite.

`zero_loss`: The loss dropped to exactly 0, which can hide a NaN.

A nonfinite norm beside a finite loss does not count: a loss scaler is skipping steps, and the weights are intact.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradtool.diagnosis.events import CannotRun, Doubt, Event, NanForward, Nonfinite, SkipReason
from gradtool.diagnosis.facts import RunFacts, longest_survived


def detect(facts: RunFacts) -> Iterator[Event]:
    run, step = facts.run, facts.nonfinite_from
    if not (run.loss or run.norm):
        raise CannotRun(SkipReason.LOSS)
    if step is None:
        if facts.zero_loss_from is not None:
            yield Doubt(doubt="zero_loss", step=facts.zero_loss_from)
        return
    loss_step = facts.hidden_nan_from if facts.nonfinite_loss_from is None else facts.nonfinite_loss_from
    gradients = run.gradients
    if (
        gradients
        and step in gradients.steps[~gradients.finite]
        and not facts.overflowed[gradients.row_at(step)]
    ):
        return  # nonfinite_gradients.py can say more
    if loss_step is None and facts.is_skipping:
        return
    if _may_recover(facts, step, of_loss=loss_step is not None):
        yield Doubt(doubt="late_nonfinite", step=step)
    elif step == facts.nonfinite_loss_from and _had_finite_gradients(facts, step):
        is_finite = bool(run.norm and np.isfinite(run.norm.at(step) or 0) and run.norm.at(step) is not None)
        loss = run.loss.at(step) if run.loss else None
        yield NanForward(
            step=step,
            rank=facts.bad_loss_rank(step),
            step_before=facts.step_before(step),
            loss=loss,
            finite_gradients=is_finite,
        )
    else:
        yield Nonfinite(
            step=step,
            step_before=facts.step_before(step),
            loss_step=loss_step,
            norm_step=facts.nonfinite_norm_from,
            loss_is_zero=facts.nonfinite_loss_from is None and loss_step is not None,
            last_step=int(run.axis[-1]),
        )


def _may_recover(facts: RunFacts, step: int, *, of_loss: bool) -> bool:
    """Whether the nonfinite rows at the end are so few that the run may still recover, as it has before."""
    signal = facts.run.loss if of_loss else facts.run.norm
    if signal is None or len(signal) - (row := signal.row_at(step)) >= facts.limits.lasting_steps:
        return False
    if of_loss and facts.nonfinite_loss_from is None:  # one 0 can be rounding, unless the norm is bad too
        return facts.nonfinite_norm_from is None and row == len(signal) - 1
    # One nonfinite norm may be a scaler's first overflow. Only the next row's loss would tell.
    could_be_skipped = not of_loss and bool(facts.run.loss) and facts.run.precision.has_scaler is not False
    return len(signal) - row <= max(longest_survived(signal.where(slice(row))), could_be_skipped)


def _had_finite_gradients(facts: RunFacts, step: int) -> bool:
    """Whether the gradients were finite at `step` or the step before, which rules out the backward pass."""
    norm, gradients = facts.run.norm, facts.run.gradients
    if norm and norm.at(step) == 0:
        return True
    return gradients is not None and bool(np.isin([step - 1, step], gradients.steps[gradients.finite]).any())
