"""Finds the abandoned checkpoints: those that an attempt saved after the step from which the run was later resumed.

Where two attempts passed a step, the evidence is, in order: Lightning's `version_N` folder, the last loss in the
checkpoint's trainer_state.json, and the files' mtimes.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from gradtool.checkpoints.checkpoint import Checkpoint
from gradtool.signals import Signal
from gradtool.storage.freshness import last_modified

_SAME_LOSS = 1e-3  # relative tolerance: logs round the loss to four digits
_SHORTEST_RESTART = 1.0  # seconds; files that are closer in time than this were copied


class Attempts(NamedTuple):
    """What a run's log and journals show of its attempts."""

    extents: Sequence[tuple[int, int]]  # the first and last step of each, in the order run
    stride: int  # the steps between two rows: an attempt may have gone up to that far past its last row
    losses: Sequence[Signal]  # one for each attempt in the log
    log_paths: Sequence[str]  # the log's files and the journals

    @property
    def begins_with_a_resume(self) -> bool:
        """Whether the log starts partway through training, so that an unlogged attempt may have left checkpoints."""
        return self.extents[0][0] > 2 * self.stride

    def begun_before(self, step: int) -> list[int]:
        """The attempts that began before this step. The last of them is the one whose weights the run kept."""
        start = self.extents[0][0]  # an attempt that logs from here began from scratch
        return [at for at, (first, _) in enumerate(self.extents) if first < step or first <= start]

    def passing(self, step: int) -> list[int]:
        """The attempts that reached this step, and so may have saved a checkpoint at it."""
        return [at for at in self.begun_before(step) if step <= self.extents[at][1] + self.stride]

    def steps_run(self, attempt: int, step: int) -> int:
        """The total number of steps that all attempts had run when this attempt reached the step."""
        return (
            sum(last - first + 1 for first, last in self.extents[:attempt]) + step - self.extents[attempt][0]
        )


def mark_abandoned(checkpoints: Sequence[Checkpoint], attempts: Attempts) -> None:
    """Sets `is_abandoned` and `is_contested` on the checkpoints."""
    steps = {checkpoint: checkpoint.step for checkpoint in checkpoints if checkpoint.step is not None}
    if not attempts.extents:
        return
    version = max(map(_version_in, attempts.log_paths), default=-1)
    for checkpoint, step in steps.items():
        current, passing = attempts.begun_before(step)[-1], attempts.passing(step)
        if 0 < current == len(attempts.extents) - 1 and 0 <= _version_in(checkpoint.path) < version:
            checkpoint.is_abandoned = True  # Lightning gives each attempt a folder of its own
        elif not passing:  # no log reaches it, as when the resume wrote the log anew
            checkpoint.is_abandoned = _is_out_of_order(checkpoint, attempts, steps)
        elif current not in passing:
            checkpoint.is_abandoned = True
        elif len(attempts.extents) > 1 and (by_loss := _by_logged_loss(checkpoint, attempts)) is not None:
            checkpoint.is_abandoned = by_loss
        elif len(passing) > 1:
            by_time = _by_time(checkpoint, attempts, steps)
            checkpoint.is_abandoned = step > attempts.extents[current][1] + 1 if by_time is None else by_time
            # A checkpoint that is newer than one of a higher step belongs to the later attempt.
            higher = (other.saved_at for other, its_step in steps.items() if its_step > step)
            is_later = checkpoint.saved_at - min(higher, default=math.inf) > _SHORTEST_RESTART
            checkpoint.is_contested = by_time is None and not is_later
        elif attempts.begins_with_a_resume:
            checkpoint.is_contested = _is_out_of_order(checkpoint, attempts, steps)


def _version_in(path: str) -> int:
    return int(found[-1]) if (found := re.findall(r"version_([0-9]{1,9})", path)) else -1


def _by_logged_loss(checkpoint: Checkpoint, attempts: Attempts) -> bool | None:
    """Whether the last loss in the checkpoint's trainer_state.json is an abandoned attempt's. None if unclear."""
    history = checkpoint.trainer_state.get("log_history")
    if not isinstance(history, list):
        return None
    match [row for row in history if isinstance(row, dict) and "loss" in row]:
        case [*_, {"step": int(step), "loss": float(loss) | int(loss)}]:
            matches = [
                _is_same(signal.at(step), loss) for signal in attempts.losses if signal.steps[0] <= step
            ]
            if any(matches[:-1]) != any(matches[-1:]):
                return not matches[-1]
    return None


def _is_same(logged: float | None, saved: float) -> bool:
    if logged is None:
        return False
    return math.isclose(logged, saved, rel_tol=_SAME_LOSS) or (math.isnan(logged) and math.isnan(saved))


def _by_time(checkpoint: Checkpoint, attempts: Attempts, steps: dict[Checkpoint, int]) -> bool | None:
    """Whether the checkpoint's mtime shows it to be abandoned. None if the mtimes are those of a copy.

    The mtime is interpolated between checkpoints that only one attempt can have saved. Steps take about equally
    long, so that gives the number of steps run by then, and so the attempt.
    """
    # Of several files of one step, the oldest comes last, and so is kept.
    newest_first = sorted(steps.items(), key=lambda pair: -pair[0].saved_at)
    certain = {
        attempts.steps_run(passing[0], step): other.saved_at
        for other, step in newest_first
        if len(passing := attempts.passing(step)) == 1
    }
    marks = sorted(certain.items())
    if [saved_at for _, saved_at in marks] != sorted(saved_at for _, saved_at in marks):
        return None
    step, saved_at = steps[checkpoint], checkpoint.saved_at
    if _is_out_of_order(checkpoint, attempts, steps):
        return True
    last = len(attempts.extents) - 1
    marks.append(
        (
            attempts.steps_run(last, attempts.extents[last][1]) + attempts.stride,
            last_modified(attempts.log_paths),
        )
    )
    earlier_work, current_work = (attempts.steps_run(at, step) for at in attempts.passing(step)[-2:])
    before = [mark for mark in marks if mark[0] < current_work]
    after = [mark for mark in marks if mark[0] >= current_work]
    if not (before and after) or after[0][1] - before[-1][1] < _SHORTEST_RESTART:
        return None
    (first_work, began), (last_work, ended) = before[-1], after[0]
    work = first_work + (last_work - first_work) * (saved_at - began) / (ended - began)
    return work <= max(first_work, (earlier_work + current_work) / 2)


def _is_out_of_order(checkpoint: Checkpoint, attempts: Attempts, steps: dict[Checkpoint, int]) -> bool:
    """Whether this checkpoint is older than one of a lower step that the current attempt saved."""
    first, last = attempts.extents[attempts.begun_before(steps[checkpoint])[-1]]
    limit = min(steps[checkpoint] - 1, last + attempts.stride)
    lower = [other for other, step in steps.items() if first < step <= limit]
    return any(other.saved_at - checkpoint.saved_at > _SHORTEST_RESTART for other in lower)
