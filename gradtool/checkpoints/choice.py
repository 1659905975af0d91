"""Which checkpoints are safe to resume from. They are read from the newest back, only until one is."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from gradtool.checkpoints.checkpoint import Checkpoint
from gradtool.checkpoints.completeness import missing_part
from gradtool.checkpoints.figures import Figures
from gradtool.checkpoints.plausibility import implausible_values

_MOST_UNPLACED = 3
_UNKNOWN = ("unread", "unplaced", "doubted", "contested")
_BAD = ("damaged", "spoiled", "incomplete", "implausible")


class Trouble(NamedTuple):
    """When the run went wrong."""

    step: int
    last_sound: int  # the last step whose checkpoint the record clears
    is_certain: bool  # else the verdict is inconclusive


class Assessment(NamedTuple):
    checkpoint: Checkpoint
    state: str  # which of the reasons that report/ has words for
    figures: Figures | None = None  # if it was read

    @property
    def safe(self) -> bool | None:
        return None if self.state in _UNKNOWN else self.state == "safe"


def assess_checkpoints(
    checkpoints: Sequence[Checkpoint], trouble: Trouble | None, *, are_placed: bool, read_all: bool
) -> list[Assessment]:
    """In the order of the run's checkpoints. Those with no step are the last resort.

    `are_placed` says that their steps count what the trouble's do.
    """
    # A `best` and a `last` are worth reading though they have no step. Fifty are not.
    is_series = sum(checkpoint.step is None for checkpoint in checkpoints) > _MOST_UNPLACED
    found: list[Assessment] = []
    newest_first = sorted(checkpoints, key=lambda one: one.step is not None)[::-1]
    for step, group in groupby(newest_first, attrgetter("step")):
        is_settled = resume_point(found) is not None
        alike = []
        for checkpoint in group:
            state = _ruled_out(checkpoint, trouble, are_placed=are_placed)
            is_needed = not (is_series if step is None else state) and not is_settled
            alike.append(
                _read(checkpoint, state, trouble)
                if read_all or is_needed
                else Assessment(checkpoint, state or "unread")
            )
        # A generator and a discriminator, or each rank, may save a file of their own.
        bad = [one for one in alike if _spoils_its_step(one)]
        found += [
            one._replace(state="beside") if one.safe and step is not None and bad else one for one in alike
        ]
    by_checkpoint = {one.checkpoint: one for one in found}
    return [by_checkpoint[checkpoint] for checkpoint in checkpoints]


def _spoils_its_step(assessment: Assessment) -> bool:
    """A cut `last.pt` is only a copy. A file that is saved at every step is a part of that step's state."""
    checkpoint = assessment.checkpoint
    if checkpoint.is_abandoned or assessment.state not in _BAD:
        return False
    return assessment.state == "spoiled" or bool(checkpoint.earlier or checkpoint.later)


def _read(checkpoint: Checkpoint, state: str | None, trouble: Trouble | None) -> Assessment:
    figures = checkpoint.figures
    if figures.damage or figures.spoiled:
        return Assessment(checkpoint, "damaged" if figures.damage else "spoiled", figures)
    if state in (None, *_UNKNOWN):
        if flaw := missing_part(checkpoint):
            return Assessment(checkpoint, "incomplete", figures._replace(flaw=flaw))
        if flaw := implausible_values(checkpoint):
            return Assessment(checkpoint, "implausible", figures._replace(flaw=flaw))
    if not state and trouble and (flaw := _later_step_inside(checkpoint, trouble)):
        return Assessment(checkpoint, _too_late(trouble.step, trouble), figures._replace(flaw=flaw))
    is_all_read = "weights" in figures.read and not figures.unread
    return Assessment(checkpoint, state or ("safe" if is_all_read else "unread"), figures)


def _later_step_inside(checkpoint: Checkpoint, trouble: Trouble) -> str | None:
    """A count that is ahead of the name in its neighbour too counts something else, such as micro-batches."""
    other = checkpoint.earlier if checkpoint.earlier and checkpoint.earlier.step else checkpoint.later
    for holder, saved in checkpoint.saved_steps.items():
        # A loop that counts from 0 has made one update more than the step in the name.
        if saved > max((checkpoint.step or 0) + 1, trouble.last_sound) and not (
            other and other.saved_steps.get(holder, 0) > (other.step or 0) + 1
        ):
            return f"{holder} is of {'epoch' if checkpoint.by_epoch else 'step'} {saved}"
    return None


def resume_point(assessments: Sequence[Assessment]) -> Checkpoint | None:
    numbered = [one.checkpoint for one in assessments if one.safe and one.checkpoint.step is not None]
    return max(numbered, key=lambda checkpoint: checkpoint.step or 0, default=None)


def _ruled_out(checkpoint: Checkpoint, trouble: Trouble | None, *, are_placed: bool) -> str | None:
    step = checkpoint.step
    if step is None or not are_placed:
        return None if trouble is None else "unplaced"
    if checkpoint.is_abandoned:
        return "abandoned"
    if trouble and step > trouble.last_sound:
        return _too_late(step, trouble)
    return "contested" if checkpoint.is_contested else None


def _too_late(step: int, trouble: Trouble) -> str:
    return "doubted" if not trouble.is_certain else "after_onset" if step >= trouble.step else "near_onset"
