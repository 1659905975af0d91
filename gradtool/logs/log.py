"""The contents of a training log, in the same form for every format and writer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradtool.logs.columns import CORE_SIGNALS, SIGNALS, STEP
from gradtool.logs.endings import Ending
from gradtool.signals import Signal, Steps


@dataclass(frozen=True)
class Log:
    """A log's signals, and how to interpret them."""

    paths: tuple[str, ...] = ()  # the files that were read
    attempts: tuple[dict[str, Signal], ...] = ()  # in the order written, keyed by `columns.SIGNALS`
    hides_nan_loss: bool = False  # the logger replaces a NaN loss by the running mean, and then by 0
    unit: str = "step"  # what the steps count: step, epoch, episode or row
    blank_from: int | None = None  # the step from which the loss column is empty to the end
    ending: Ending | None = None  # the error or stop after the last row
    counts_batches: bool = False  # the steps come from a progress bar, so may count batches or samples
    has_rival_losses: bool = False  # the loss is the sum of several optimizers', as in a GAN
    columns: tuple[str, ...] = ()  # the names that the log has numbers for
    resumed_at: tuple[int, ...] = ()  # the first step after each restart, even if no step went back
    epochs: tuple[float, float] | None = None  # the epochs of the first and last rows
    has_unfinished_line: bool = False  # the last line has no newline, so its last number may be cut
    notices: tuple[str, ...] = ()  # each begins with a path

    @property
    def attempt_steps(self) -> list[Steps]:
        """The steps of each attempt's most informative signal."""
        return [next(attempt[name] for name in SIGNALS if name in attempt).steps for attempt in self.attempts]

    @property
    def first_step(self) -> int:
        return min(int(steps[0]) for steps in self.attempt_steps)

    @property
    def last_step(self) -> int:
        return max(int(steps[-1]) for steps in self.attempt_steps)

    @property
    def stride(self) -> int:
        """The usual number of steps between two rows."""
        steps = max(self.attempt_steps, key=len)
        return int(np.median(np.diff(steps))) if len(steps) > 1 else max(int(steps[0]), 1)

    @property
    def has_core_signal(self) -> bool:
        return any(quantity in attempt for attempt in self.attempts for quantity in CORE_SIGNALS)

    @property
    def has_signal_and_steps(self) -> tuple[bool, bool]:
        """Whether the log has a loss, a reward or a gradient norm, and whether it counts real optimizer steps."""
        return self.has_core_signal, self.unit == STEP and not self.counts_batches
