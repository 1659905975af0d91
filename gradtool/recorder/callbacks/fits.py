"""Describes a Trainer or Lightning run as a Fit, without importing either framework."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradtool.recorder.automatic import Fit
from gradtool.recorder.hooks.private import lightning_step


def trainer_fit(model: nn.Module, optimizer: Any, state: Any, args: Any) -> Fit:
    optimizers = [optimizer] if isinstance(optimizer, Optimizer) else []
    return Fit(model, optimizers, lambda: state.global_step + 1, lambda: {"args": args})


def lightning_fit(trainer: Any) -> Fit:
    """Describes a Lightning run. Gradients are measured after `unscale_`, to match what Lightning's hooks see."""
    module = trainer.lightning_module
    step, arguments = partial(lightning_step, trainer), lambda: {"hparams": module.hparams}
    return Fit(module, trainer.optimizers, step, arguments, measures_unscaled=True)
