"""Where a model's weights and gradients live. A new stack is a file here, and a line in `_STACKS`."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer

from gradtool.recorder.hooks.steps import StepHooks
from gradtool.recorder.stacks.ddp import DDPStack
from gradtool.recorder.stacks.deepspeed import DeepSpeedStack
from gradtool.recorder.stacks.dtensor import DTensorStack
from gradtool.recorder.stacks.fsdp1 import FSDP1Stack
from gradtool.recorder.stacks.in_backward import InBackwardStack, ShardedInBackwardStack
from gradtool.recorder.stacks.main_grad import MainGradStack
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.training.team import team_of

_STACKS: tuple[type[PlainStack], ...] = (  # the first that fits
    DeepSpeedStack,
    MainGradStack,
    FSDP1Stack,
    ShardedInBackwardStack,
    InBackwardStack,
    DTensorStack,
    DDPStack,
    PlainStack,
)


def stack_of(model: nn.Module) -> PlainStack:
    """Raises UsageError for a model that cannot be recorded. It asks no other rank."""
    team = team_of(model)
    return next(stack for stack in _STACKS if stack.fits(model, team))(model, team)


def _imported() -> list[type[PlainStack]]:
    return [stack for stack in _STACKS if stack.is_imported()]


def patch_libraries(hooks: StepHooks) -> None:
    """Of those that the script has imported by now. It imports none."""
    for stack in _imported():
        hooks.add_patches(stack.library, stack.patches)


def ready_among(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Notes which of them hold master weights, and leaves out those that a library is still setting up."""
    unready = {id(one) for stack in _imported() for one in stack.link_master_weights()}
    return [optimizer for optimizer in optimizers if id(optimizer) not in unready]
