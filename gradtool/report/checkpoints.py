"""Each checkpoint's state in words, and the advice on which to resume from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradtool.checkpoints.choice import Assessment, FaultOnset
from gradtool.checkpoints.scan import CheckpointScan
from gradtool.names import some_of


class CheckpointStatus(NamedTuple):
    """Whether a checkpoint is safe to resume from, and why."""

    path: str
    step: int | None
    safe: bool | None  # None if unknown, as for a checkpoint that was not read
    reason: str


class ResumePoint(NamedTuple):
    """The checkpoint to resume from."""

    path: str
    step: int


def status_of(assessment: Assessment, onset: FaultOnset | None) -> CheckpointStatus:
    """Explains in words why a checkpoint is or is not safe to resume from."""
    checkpoint, state, figures = assessment
    near = f"after step {onset.last_sound}, the last step known to be sound" if onset else ""
    if onset and checkpoint.step == onset.step - 1:
        near = "just after the update that led to the failure"
    reason = {
        "unread": "not read, since a newer one is safe",
        "unplaced": "it is unknown whether it was saved before the failure began",
        "contested": "the run passed its step both before and after a resume, and either could have saved it",
        "doubted": "saved after what may be the start of a failure",
        "beside": "another file saved at the same step is not safe",
        "after_onset": "saved after the failure began",
        "near_onset": f"saved {near}",
        "abandoned": "saved by an abandoned attempt, before the run was resumed from an earlier step",
    }.get(state, "")
    if figures and state in ("safe", "damaged", "spoiled", "unread"):
        reason = _condition(figures)
    elif figures and figures.flaw:
        reason = f"{reason or state}: {figures.flaw}"
    elif figures and state == "unplaced":
        reason = f"{_condition(figures)}, but {reason}"
    return CheckpointStatus(checkpoint.path, checkpoint.step, assessment.safe, reason)


def _condition(figures: CheckpointScan) -> str:
    """Describes the worst problem that a checkpoint's scan found, or says that it is intact."""
    if figures.damage:
        return f"damaged: {figures.damage}"
    for part, what in (("weights", "weights"), ("buffers", "buffers"), ("optimizer", "optimizer's state")):
        if names := getattr(figures, part):
            return f"NaN or Inf in the {what}: {some_of(names, 2)}"
    if figures.underflowed:
        return f"Adam's second moments have underflowed to zero: {some_of(figures.underflowed, 2)}"
    if figures.unread:
        return f"a part of it cannot be read: {some_of(figures.unread, 2)}"
    if "weights" not in figures.read:
        return "it has no weights"
    return "whole and finite" + ", with no optimizer state" * ("optimizer" not in figures.read)


def resume_advice(
    statuses: Sequence[CheckpointStatus], point: ResumePoint | None, unit: str, *, is_healthy: bool
) -> str | None:
    """Says which checkpoint to resume from, or why there is none. None if the run has no checkpoints."""
    if not statuses:
        return None
    if point is None:
        if finite := [status for status in statuses if status.safe]:
            return f"{finite[-1].path} is {finite[-1].reason}."
        unknown = [status for status in statuses if status.safe is None]
        if unknown:
            return (
                f"No checkpoint is known to be safe to resume from. {unknown[0].path}: {unknown[0].reason}."
            )
        return (
            f"No checkpoint is safe to resume from. The oldest is {statuses[0].path}: {statuses[0].reason}."
        )
    reason = next(status.reason for status in statuses if status.path == point.path)
    later = [status for status in statuses if not status.safe and (status.step or 0) > point.step]
    sentence = f"Resume from {point.path} ({unit} {point.step}): {reason}."
    if is_healthy and not later:
        return f"The newest checkpoint, {point.path}, is {reason}."
    return sentence + (f" The next, {later[0].path}, is not recommended: {later[0].reason}." if later else "")
