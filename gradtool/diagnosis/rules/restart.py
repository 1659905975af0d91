"""Detects a resume that did not restore all of the training state.

`state_lost`: In a log: at a resume, the loss rose or the learning rate changed by `noise_sigmas` times its usual
change between rows.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradtool.diagnosis.events import Event, JumpAtRestart
from gradtool.diagnosis.facts import RunFacts
from gradtool.diagnosis.thresholds import Thresholds
from gradtool.series import median
from gradtool.signals import Signal

_NO_JUMP = None, None


def detect(facts: RunFacts) -> Iterator[Event]:
    run, limits = facts.run, facts.limits
    if any(fault.cause == JumpAtRestart.kind for fault in run.faults):  # the audit's report is more exact
        return
    for step in reversed(run.resumed_at):
        loss = _loss_jump(facts.loss, step, limits) if facts.loss_shows_progress else _NO_JUMP
        rate = _rate_jump(run.lr, step, limits) if run.lr else _NO_JUMP
        if step < facts.readings.failed_at and (loss != _NO_JUMP or rate != _NO_JUMP):
            yield JumpAtRestart(
                step=step, loss_before=loss[0], loss_after=loss[1], lr_before=rate[0], lr_after=rate[1]
            )
            return


def _loss_jump(loss: Signal, step: int, limits: Thresholds) -> tuple[float | None, float | None]:
    """Returns the median loss before and after a resume at `step` if it rose beyond its noise, else two Nones."""
    row = loss.row_at(step)
    before, after = loss.values[:row][-limits.window :], loss.values[row:][: limits.stalled_steps]
    if len(before) < limits.min_history or not len(after):
        return _NO_JUMP
    level, noise = float(median(before[-limits.lasting_steps :])), np.abs(np.diff(before)).mean()
    rise = median(after) - level
    is_jump = rise > max(limits.noise_sigmas * noise, limits.least_fall * abs(level))
    return (level, float(median(after))) if is_jump else _NO_JUMP


def _rate_jump(lr: Signal, step: int, limits: Thresholds) -> tuple[float | None, float | None]:
    """Returns the learning rate before and after a resume, if it changed far more than its largest recent change.

    Two rows are checked, since a loaded optimizer keeps its rate until the scheduler's first step.
    """
    row = lr.row_at(step)
    before, after = lr.values[:row][-limits.window :], lr.values[row:][:2]
    if len(before) < 2 or not len(after):
        return _NO_JUMP
    farthest = float(after[np.abs(after - before[-1]).argmax()])
    threshold = max(limits.noise_sigmas * np.abs(np.diff(before)).max(), limits.restart_lr_share * before[-1])
    return (float(before[-1]), farthest) if abs(farthest - before[-1]) > threshold else _NO_JUMP
