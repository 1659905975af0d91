"""What each framework trains, and how its log numbers the steps. It imports neither."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradtool.recorder.automatic import Fit
from gradtool.recorder.hooks.private import lightning_step


def trainer_fit(model: nn.Module, optimizer: Any, state: Any) -> Fit:
    return Fit(model, [optimizer] if isinstance(optimizer, Optimizer) else [], lambda: state.global_step + 1)


def lightning_fit(trainer: Any) -> Fit:
    """Its dumps hold what its own hooks see, which is after `unscale_`."""
    return Fit(
        trainer.lightning_module, trainer.optimizers, lambda: lightning_step(trainer), measures_unscaled=True
    )
