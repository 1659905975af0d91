"""The Run: the one model of a training run, read by `diagnose`, `timeline`, the page and the Python API."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gradtool.attempts import Attempt
from gradtool.checkpoints.checkpoint import Checkpoint
from gradtool.checkpoints.intervals import SMALL_RUN_BYTES, Interval, all_intervals
from gradtool.logs.log import Log
from gradtool.runs.faults import Fault
from gradtool.runs.gradients import Gradients
from gradtool.runs.incidents import MOVING_TARGET, RIVAL_LOSSES, Incident
from gradtool.runs.precision import Precision
from gradtool.runs.settings import Setting
from gradtool.runs.snapshot import Snapshot
from gradtool.runs.stability import Stability
from gradtool.signals import Floats, Signal, Steps


class Input(NamedTuple):
    """A file or folder that the run was read from."""

    path: str
    role: str  # log, journal, gradients, weights or optimizer


@dataclass(frozen=True)
class Logging(Log):
    """The run's log, which may be empty, and what else is known about how to interpret the loss."""

    has_rewards: bool = False  # as in reinforcement learning, whose loss is no measure of progress
    is_joined: bool = True  # False if the log's rows could not be matched with the gradients' steps
    has_moving_target: bool = False  # the model computes its own target, as in Q-learning

    def marked(self, marks: Collection[str]) -> Logging:
        """A copy with the journal's notes on the loss: that it sums several optimizers', or has a moving target."""
        return replace(
            self,
            has_rival_losses=self.has_rival_losses or RIVAL_LOSSES in marks,
            has_moving_target=MOVING_TARGET in marks,
        )


@dataclass(frozen=True, repr=False)
class Run:
    """A training run: its last attempt, with the steps that it resumed from. `steps()` and `tensors()` are public."""

    loss: Signal | None
    norm: Signal | None  # the total L2 gradient norm, with a known loss scale divided out
    lr: Signal | None
    loss_scale: Signal | None  # the GradScaler's scale
    gradients: Gradients | None
    precision: Precision
    logging: Logging = field(default_factory=Logging)
    # These four come from reinforcement learning.
    reward: Signal | None = None
    kl: Signal | None = None
    entropy: Signal | None = None
    equal_rewards: Signal | None = None  # the share of groups whose rewards are all equal
    stability: Stability = field(default_factory=Stability)
    inputs: Sequence[Input] = ()
    attempts: Sequence[Attempt] = ()
    resumed_at: Sequence[int] = ()
    abandoned: Sequence[tuple[int, Callable[[], Run]]] = ()  # earlier attempts: (index, builder)
    checkpoints: Sequence[Checkpoint] = ()
    incidents: Sequence[Incident] = ()  # by step
    faults: Sequence[Fault] = ()  # found by the recorder's audits
    settings: Mapping[str, Setting] = field(default_factory=dict)  # from the journal
    reads_all_checkpoints: bool = False  # False: only those that the verdict needs are read
    dumped_steps: Collection[int] = ()
    # Gives the norm of each row of a tensor, still loss-scaled, or None if the step has no dump.
    row_norms: Callable[[Snapshot, str], Floats | None] = lambda *_: None

    @property
    def signals(self) -> dict[str, Signal | None]:
        return {"loss": self.loss, "grad_norm": self.norm, "lr": self.lr, "loss_scale": self.loss_scale}

    @cached_property
    def axis(self) -> Steps:
        """Every step that has a signal or gradients, in order."""
        axes = [signal.steps for signal in (*self.signals.values(), self.reward) if signal]
        axes += [self.gradients.steps] if self.gradients else []
        if axes and all(np.array_equal(axis, axes[0]) for axis in axes[1:]):
            return axes[0]
        steps = np.sort(np.concatenate([np.zeros(0, np.int64), *axes]), kind="stable")
        return np.asarray(steps[np.diff(steps, prepend=steps[:1] - 1) != 0])

    @property
    def is_empty(self) -> bool:
        return not (
            len(self.axis) or self.checkpoints or self.incidents or self.faults or self.logging.columns
        )

    @property
    def has_restarted_in_another_log(self) -> bool:
        """Whether a log in another folder starts from scratch, so that the attempts may be separate runs."""
        folders = {os.path.dirname(source.path) for source in self.inputs if source.role == "log"}
        return len(folders) > 1 and any(
            attempt.first_step <= self.attempts[0].first_step for attempt in self.attempts[1:]
        )

    @property
    def is_partial(self) -> bool:
        return self.gradients is not None and any(snapshot.partial for snapshot in self.gradients.snapshots)

    @cached_property
    def intervals(self) -> list[Interval] | None:
        """The intervals between all checkpoints, for a run without gradients. None if they are too large to read."""
        if self.gradients and not self.reads_all_checkpoints:
            return []
        sizes = accumulate(checkpoint.nbytes for checkpoint in self.checkpoints)
        is_affordable = self.reads_all_checkpoints or all(size <= SMALL_RUN_BYTES for size in sizes)
        return all_intervals(self.checkpoints) if is_affordable else None

    def steps(self) -> dict[str, list[Any]]:
        """Equal-length columns with a row for each step, as for `pandas.DataFrame`. None marks what is missing."""
        others = {"reward": self.reward, **self.stability.signals}
        return self.signals_at(self.axis, **{name: signal for name, signal in others.items() if signal})

    def signals_at(self, steps: Steps, **others: Signal) -> dict[str, list[Any]]:
        """The columns of `steps()` for a contiguous part of the axis."""
        columns = {"step": steps.tolist()}
        for name, signal in (self.signals | others).items():
            column = np.full(len(steps), None)
            if signal and len(steps):
                part = signal.where(slice(signal.row_at(steps[0]), signal.row_at(steps[-1] + 1)))
                column[np.searchsorted(steps, part.steps)] = part.values
            columns[name] = column.tolist()
        return columns

    def tensors(self) -> dict[str, list[Any]]:
        """Equal-length columns with a row for each step and tensor, and for each rank with its own gradients.

        Norms and magnitudes cover the finite entries, with the loss scale divided out.
        """
        counts, sizes = ("nan", "posinf", "neginf", "zeros"), {"norm": "l2", "l1": "l1", "max_abs": "max_abs"}
        columns: dict[str, list[Any]] = {
            name: [] for name in ("step", "rank", "tensor", "numel", *sizes, *counts)
        }
        for snapshot in self.gradients.snapshots if self.gradients else ():
            layout = snapshot.layout
            columns["step"] += [snapshot.step] * len(layout.names)
            columns["rank"] += [snapshot.rank] * len(layout.names)
            columns["tensor"] += layout.names
            columns["numel"] += map(math.prod, layout.shapes)
            figures = snapshot.columns()
            for name, stored in sizes.items():
                columns[name] += [size / snapshot.divisor for size in figures[stored]]
            for name in counts:
                columns[name] += map(int, figures[name])
        return columns

    def __repr__(self) -> str:
        held = [name for name, signal in self.signals.items() if signal]
        held += [f"{len(self.gradients.tensors.names):,} tensors"] if self.gradients else []
        return f"<Run of {len(self.axis):,} steps: {', '.join(held) or 'nothing logged'}>"
