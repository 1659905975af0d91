"""Reports NaN and Inf that the run survived. overflow.py tells overflows from bugs.

`scaler_overflow`: Harmless fp16 overflows that a loss scaler skipped. The loss must be finite, and the first
nonfinite layer within `overflow_margin` of fp16's limit. In a log, any nonfinite norm between finite ones counts.

`nan_loss`: The loss was nonfinite at some steps, and training went on.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from gradtool.diagnosis.events import CannotRun, Event, NanLoss, ScalerOverflow, SkipReason, repeats
from gradtool.diagnosis.facts import RunFacts
from gradtool.diagnosis.nan_origin import origin_layer
from gradtool.signals import Steps


def detect(facts: RunFacts) -> Iterator[Event]:
    until = facts.readings.failed_at
    loss, norm = facts.run.loss, facts.run.norm
    if not (loss or norm):
        raise CannotRun(SkipReason.LOSS)
    bad_losses: Steps = (
        loss.steps[~np.isfinite(loss.values) & (loss.steps < until)] if loss else np.zeros(0, int)
    )
    if loss and len(bad_losses):
        step = int(bad_losses[0])
        zero_gradients = bool(norm and norm.at(step) == 0)
        yield NanLoss(
            step=step,
            rank=facts.bad_loss_rank(step),
            loss=loss.at(step) or 0,
            zero_gradients=zero_gradients,
            **repeats(bad_losses),
        )
    elif dropped := [
        incident for incident in facts.run.incidents if incident.action == "dropped" and incident.step < until
    ]:
        first, steps = dropped[0], np.array([incident.step for incident in dropped])
        value = math.inf if first.origin and first.origin.value == "Inf" else math.nan
        yield NanLoss(step=first.step, rank=first.rank, loss=value, zero_gradients=False, **repeats(steps))
    if not norm:
        return
    steps = np.setdiff1d(norm.steps[~np.isfinite(norm.values) & (norm.steps < until)], bad_losses)
    gradients, tensor = facts.run.gradients, None
    if gradients and len(steps):
        steps = np.setdiff1d(steps, gradients.steps[~gradients.finite & ~facts.overflowed])
        for step in np.intersect1d(steps, gradients.steps[facts.overflowed])[:1].tolist():
            figures = gradients.figures(gradients.row_at(step))
            tensor = gradients.tensors.names[origin_layer(gradients.tensors, figures)[0]]
    if len(steps):
        recovered = bool(np.isfinite(norm.values[norm.row_at(steps[-1]) :]).any())
        yield ScalerOverflow(
            step=int(steps[0]), tensor=tensor, last_step=int(steps[-1]), recovered=recovered, **repeats(steps)
        )
