"""Finds jumps of the learning rate."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gradtool.diagnosis.facts import RunFacts
from gradtool.diagnosis.thresholds import Thresholds
from gradtool.signals import Signal


class LrJump(NamedTuple):
    step: int
    before: float
    after: float
    is_steep: bool  # to `lr_factor` times any earlier rate, which no warm-up or warm restart does


def lr_jumps(lr: Signal, rows: range, limits: Thresholds) -> Iterator[LrJump]:
    """Yields the learning rate's jumps by `blame_lr_factor` at these rows. Early in a warm-up, only steep ones."""
    for row in rows:
        before, after = lr.values.item(row - 1), lr.values.item(row)
        if row > 1 and after >= min(limits.blame_lr_factor, limits.lr_factor) * before:
            is_steep = bool(after >= limits.lr_factor * lr.values[:row].max() > 0)
            if is_steep or (row >= limits.min_history and before > 0):
                yield LrJump(int(lr.steps[row]), before, after, is_steep)


def steep_lr_jump(facts: RunFacts, step: int) -> LrJump | None:
    """Returns the latest steep learning rate jump in the `lasting_steps` rows up to and including `step`, or None."""
    if not (lr := facts.run.lr):
        return None
    latest_first = range(lr.row_at(step + 1))[::-1][: facts.limits.lasting_steps]
    return next((jump for jump in lr_jumps(lr, latest_first, facts.limits) if jump.is_steep), None)
