"""Checks that the record has a loss or reward by which learning can be judged.

`nothing`: There is no loss and no gradient.

`no_loss`: There are gradients, but no loss.

`rewards`: A reinforcement learning run logs no reward.

`rivals`: The loss is a sum over competing optimizers, as in a GAN.

`loss_ends`: The loss is missing while the log goes on.

`unjoined`: The log's rows do not match the gradients' steps.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradtool.diagnosis.events import Doubt, Event
from gradtool.diagnosis.facts import RunFacts


def detect(facts: RunFacts) -> Iterator[Event]:
    run, logging = facts.run, facts.run.logging
    if not logging.is_joined:
        yield Doubt(doubt="unjoined")
    if facts.curve is None:
        if len(facts.loss):
            yield Doubt(doubt="rivals" if logging.has_rival_losses else "rewards")
        else:
            yield Doubt(doubt="no_loss" if run.norm else "nothing")
    elif facts.curve.name == "loss" and run.loss and len(run.loss) > 1 and not run.gradients:
        # pandas writes a NaN as an empty cell.
        last, longest_gap = int(run.loss.steps[-1]), int(np.diff(run.loss.steps).max())
        is_blank = logging.blank_from is not None and last < logging.blank_from
        if is_blank or run.axis[-1] - last > facts.limits.lasting_steps * longest_gap:
            yield Doubt(doubt="loss_ends", step=last)
