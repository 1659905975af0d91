"""What a training log holds, whoever wrote it."""

from __future__ import annotations

from dataclasses import dataclass

from gradtool.logs.endings import Ending
from gradtool.signals import Signal


@dataclass(frozen=True)
class Log:
    paths: tuple[str, ...]  # the files that were read
    # In the order written: a new one begins where the steps go back. Keys: loss, grad_norm, lr, loss_scale.
    attempts: tuple[dict[str, Signal], ...]
    is_trainer: bool = False  # the Hugging Face Trainer's, which hides a NaN loss, and counts steps from 1
    numbered: bool = False  # it has no steps, so its rows are numbered from 1
    bar_steps: Signal | None = None  # for numbered rows, the step that a progress bar showed beside each
    step_unit: str = "step"  # or "epoch", if that is all that it counts
    resumed_at: tuple[int, ...] = ()  # first steps after a restart that shows, even if no step went back
    epochs: tuple[float, float] | None = None  # of the first and last rows, if numbered or the Trainer's
    counts_batches: bool = False  # its steps may be micro-batches, as a progress bar's are
    ending: Ending | None = None  # what was printed after its last row, if the job gave up
    is_open_ended: bool = False  # its last line has no end, so its last number may lack digits
    has_rewards: bool = False  # as in reinforcement learning, whose loss is no measure of progress
    # The first step of a last stretch of rows whose loss is empty or null, as some writers save NaN.
    blank_from: int | None = None
