"""The state of each checkpoint, and the one to resume from, in words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradtool.checkpoints.choice import Assessment, Trouble
from gradtool.checkpoints.figures import Figures
from gradtool.names import some_of


class CheckpointStatus(NamedTuple):
    path: str
    step: int | None
    safe: bool | None  # None if that is not known, as when a newer one is safe and it was not read
    reason: str


class ResumePoint(NamedTuple):
    path: str
    step: int


def status_of(assessment: Assessment, trouble: Trouble | None) -> CheckpointStatus:
    checkpoint, state, figures = assessment
    near = f"after step {trouble.last_sound}, the last that the record clears before" if trouble else ""
    if trouble and checkpoint.step == trouble.step - 1:
        near = "just after the update that led to"
    reason = {
        "unread": "not read, since a newer one is safe",
        "unplaced": "nothing shows whether it was saved before the onset",
        "contested": "two attempts passed its step, and nothing shows which of them saved it",
        "doubted": "saved after what may be an onset",
        "beside": "another file of its step is not sound",
        "after_onset": "saved after the onset",
        "near_onset": f"saved {near} the onset",
        "abandoned": "saved by an abandoned attempt",
    }.get(state, "")
    if figures and state in ("safe", "damaged", "spoiled", "unread"):
        reason = _condition(figures)
    elif figures and figures.flaw:
        reason = f"{reason or state}: {figures.flaw}"
    elif figures and state == "unplaced":
        reason = f"{_condition(figures)}, but {reason}"
    return CheckpointStatus(checkpoint.path, checkpoint.step, assessment.safe, reason)


def _condition(figures: Figures) -> str:
    if figures.damage:
        return f"damaged: {figures.damage}"
    for part, what in (("weights", "weights"), ("buffers", "buffers"), ("optimizer", "optimizer's state")):
        if names := getattr(figures, part):
            return f"NaN or Inf in the {what}: {some_of(names, 2)}"
    if figures.underflowed:
        return f"second moments that have lost their small entries: {some_of(figures.underflowed, 2)}"
    if figures.unread:
        return f"a part of it cannot be read: {some_of(figures.unread, 2)}"
    if "weights" not in figures.read:
        return "it has no weights"
    return "whole and finite" + ", with no optimizer state" * ("optimizer" not in figures.read)


def resume_advice(
    statuses: Sequence[CheckpointStatus], point: ResumePoint | None, unit: str, *, is_healthy: bool
) -> str | None:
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
    return sentence + (f" The next, {later[0].path}, is passed over: {later[0].reason}." if later else "")
