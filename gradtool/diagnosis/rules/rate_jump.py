"""A NaN just after the learning rate jumped. One huge update can spoil the very next step, with no rise to see."""

from __future__ import annotations

from collections.abc import Iterator

from gradtool.diagnosis.events import CannotRun, Event, SkipReason
from gradtool.diagnosis.facts import RunFacts
from gradtool.diagnosis.onset import diverged_at, rate_jump_row


def detect(facts: RunFacts) -> Iterator[Event]:
    if not facts.run.lr:
        raise CannotRun(SkipReason.RATE)
    # A fault in backward leaves the loss as it was.
    step = facts.nonfinite_from
    if step is None or (
        facts.run.loss and facts.nonfinite_loss_from is None and facts.hidden_nan_from is None
    ):
        return
    row = rate_jump_row(facts, step)
    if row is not None and facts.run.lr.steps[row] < step:
        yield diverged_at(facts, step, "lr")
