"""Where a model's weights and gradients live. A new stack is a file here, and a line in `_STACKS`."""

from __future__ import annotations

from torch import nn

from gradtool.recorder.stacks.ddp import DDPStack
from gradtool.recorder.stacks.dtensor import DTensorStack
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.training.team import team_of

_STACKS = (DTensorStack, DDPStack, PlainStack)  # the first that fits


def stack_of(model: nn.Module) -> PlainStack:
    """Raises UsageError for a model that cannot be recorded. It asks no other rank."""
    team = team_of(model)
    return next(stack for stack in _STACKS if stack.fits(model, team))(model, team)
