"""Detects a divergence that was too fast to show in the loss: one huge update can make the next step nonfinite.

`diverged`: A NaN just after the learning rate jumped by `lr_factor` is a divergence too.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradtool.diagnosis.events import CannotRun, Event, SkipReason
from gradtool.diagnosis.facts import RunFacts
from gradtool.diagnosis.lr_jumps import steep_lr_jump
from gradtool.diagnosis.onset import diverged_at


def detect(facts: RunFacts) -> Iterator[Event]:
    if not facts.run.lr:
        raise CannotRun(SkipReason.RATE)
    # If the loss stays finite, the fault is in the backward pass and not in the weights.
    step = facts.nonfinite_from
    if step is None or (
        facts.run.loss and facts.nonfinite_loss_from is None and facts.hidden_nan_from is None
    ):
        return
    if (jump := steep_lr_jump(facts, step)) and jump.step < step:
        yield diverged_at(facts, step, "lr")
