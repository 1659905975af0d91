"""Decides which checkpoints are safe to resume from. They are read from the newest back, until one is safe."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from gradtool.checkpoints.checkpoint import Checkpoint
from gradtool.checkpoints.completeness import missing_part
from gradtool.checkpoints.plausibility import implausible_values
from gradtool.checkpoints.scan import CheckpointScan

_MOST_WITHOUT_STEP = 3
_UNKNOWN = ("unread", "unplaced", "doubted", "contested")
_BAD = ("damaged", "spoiled", "incomplete", "implausible")


class FaultOnset(NamedTuple):
    """The step at which the run's failure began, and the last step known to be healthy."""

    step: int  # at which the failure began
    last_sound: int  # the last step at which the log shows the run to be healthy
    is_certain: bool  # False if the verdict is inconclusive


class Assessment(NamedTuple):
    """Whether a checkpoint is safe to resume from, and why."""

    checkpoint: Checkpoint
    state: str  # "safe", or a key of the reasons in report/
    figures: CheckpointScan | None = None  # None if the checkpoint was not read

    @property
    def safe(self) -> bool | None:
        """Whether the checkpoint is safe to resume from, or None if that is unknown."""
        return None if self.state in _UNKNOWN else self.state == "safe"


def assess_checkpoints(
    checkpoints: Sequence[Checkpoint],
    onset: FaultOnset | None,
    *,
    are_steps_comparable: bool,
    read_all: bool,
) -> list[Assessment]:
    """An Assessment for each checkpoint, in the same order. Those without a step are read last.

    If the checkpoints count steps in another unit than the log does, none can be placed before the failure.
    """
    # A `best` and a `last` are worth reading though they have no step. Fifty such files are not.
    is_series = sum(checkpoint.step is None for checkpoint in checkpoints) > _MOST_WITHOUT_STEP
    found: dict[Checkpoint, Assessment] = {}
    newest_first = sorted(checkpoints, key=lambda checkpoint: checkpoint.step is not None)[::-1]
    for step, group in groupby(newest_first, attrgetter("step")):
        is_settled = resume_point(list(found.values())) is not None
        of_step = []
        for checkpoint in group:
            state = _ruled_out(checkpoint, onset, are_steps_comparable=are_steps_comparable)
            is_needed = not (is_series if step is None else state) and not is_settled
            if read_all or is_needed:
                of_step.append(_read(checkpoint, state, onset))
            else:
                of_step.append(Assessment(checkpoint, state or "unread"))
        # Files of one step, such as a generator's and a discriminator's, are safe only together.
        has_bad_file = step is not None and any(map(_makes_step_unsafe, of_step))
        for assessment in of_step:
            is_beside = has_bad_file and assessment.safe
            found[assessment.checkpoint] = assessment._replace(state="beside") if is_beside else assessment
    return [found[checkpoint] for checkpoint in checkpoints]


def _makes_step_unsafe(assessment: Assessment) -> bool:
    """Whether a bad file makes its step's other files unsafe. A truncated `last.pt` is only a copy, and does not."""
    checkpoint = assessment.checkpoint
    if checkpoint.is_abandoned or assessment.state not in _BAD:
        return False
    return assessment.state == "spoiled" or bool(checkpoint.earlier or checkpoint.later)


def _read(checkpoint: Checkpoint, state: str | None, onset: FaultOnset | None) -> Assessment:
    """Reads a checkpoint and checks it for damage, NaN and missing parts. `state` is what its step alone showed."""
    figures = checkpoint.figures
    if figures.damage or figures.spoiled:
        return Assessment(checkpoint, "damaged" if figures.damage else "spoiled", figures)
    if state in (None, *_UNKNOWN):
        if flaw := missing_part(checkpoint):
            return Assessment(checkpoint, "incomplete", figures._replace(flaw=flaw))
        if flaw := implausible_values(checkpoint):
            return Assessment(checkpoint, "implausible", figures._replace(flaw=flaw))
        if damage := checkpoint.checksum_damage:
            return Assessment(checkpoint, "damaged", figures._replace(damage=damage))
    if not state and onset and (flaw := _later_step_inside(checkpoint, onset)):
        return Assessment(checkpoint, _too_late(onset.step, onset), figures._replace(flaw=flaw))
    is_all_read = "weights" in figures.read and not figures.unread
    return Assessment(checkpoint, state or ("safe" if is_all_read else "unread"), figures)


def _later_step_inside(checkpoint: Checkpoint, onset: FaultOnset) -> str | None:
    """Describes a step counter inside the checkpoint that is past the last healthy step, or returns None.

    A counter that also runs ahead of the name in the neighbouring checkpoint counts something else, such as
    micro-batches, and is ignored.
    """
    other = checkpoint.earlier if checkpoint.earlier and checkpoint.earlier.step else checkpoint.later
    for holder, saved in checkpoint.saved_steps.items():
        # A loop that counts from 0 has made one update more than the step in the name.
        if saved > max((checkpoint.step or 0) + 1, onset.last_sound) and not (
            other and other.saved_steps.get(holder, 0) > (other.step or 0) + 1
        ):
            return f"{holder} is from {'epoch' if checkpoint.by_epoch else 'step'} {saved}"
    return None


def resume_point(assessments: Sequence[Assessment]) -> Checkpoint | None:
    """The safe checkpoint with the highest step."""
    safe = [assessment.checkpoint for assessment in assessments if assessment.safe]
    numbered = [checkpoint for checkpoint in safe if checkpoint.step is not None]
    return max(numbered, key=lambda checkpoint: checkpoint.step or 0, default=None)


def _ruled_out(checkpoint: Checkpoint, onset: FaultOnset | None, *, are_steps_comparable: bool) -> str | None:
    """Why a checkpoint cannot be called safe, judging by its step alone. None if it may be."""
    step = checkpoint.step
    if step is None or not are_steps_comparable:
        return None if onset is None else "unplaced"
    if checkpoint.is_abandoned:
        return "abandoned"
    if onset and step > onset.last_sound:
        return _too_late(step, onset)
    return "contested" if checkpoint.is_contested else None


def _too_late(step: int, onset: FaultOnset) -> str:
    return "doubted" if not onset.is_certain else "after_onset" if step >= onset.step else "near_onset"
