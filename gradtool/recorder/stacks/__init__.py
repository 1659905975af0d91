"""Framework adapters ("stacks"), which say where DDP, FSDP, DeepSpeed and others keep weights and gradients.

To add one, subclass `PlainStack` or `PieceStack` in a new file, and list it in `_STACKS`.
"""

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
from gradtool.training.rank_group import rank_group_of

_STACKS: tuple[type[PlainStack], ...] = (  # the first whose `fits` is true is used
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
    """The framework adapter for a model, built without contacting other ranks. Raises UsageError if unsupported."""
    rank_group = rank_group_of(model)
    return next(stack for stack in _STACKS if stack.fits(model, rank_group))(model, rank_group)


def _imported() -> list[type[PlainStack]]:
    return [stack for stack in _STACKS if stack.is_imported()]


def patch_libraries(hooks: StepHooks) -> None:
    """Patches the frameworks, such as DeepSpeed, that the script has imported so far. It imports none itself."""
    for stack in _imported():
        hooks.add_patches(stack.library, stack.patches)


def ready_optimizers(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """The optimizers, less those that a framework is still setting up. Also links master weights to the model's."""
    unready = {id(optimizer) for stack in _imported() for optimizer in stack.link_master_weights()}
    return [optimizer for optimizer in optimizers if id(optimizer) not in unready]
