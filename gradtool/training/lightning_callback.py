"""The recorder as a Lightning callback. `on_before_optimizer_step` comes after unscaling, and before clipping."""

from __future__ import annotations

from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from gradtool.training.gradients import carried_scale
from gradtool.training.recorder import Recorder
from gradtool.training.saving import PathLike


class LightningRecorder(Callback):
    """Takes the Recorder's arguments, less the model. Steps are `trainer.global_step`, from 0."""

    def __init__(self, folder: PathLike, every: int | None = None, **options: Any) -> None:
        self._new_recorder = partial(Recorder, folder=folder, every=every, **options)
        self._recorder: Recorder | None = None
        self._loss: Tensor | None = None  # summed over the accumulated batches, with its loss scale

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._recorder = self._new_recorder(model=pl_module)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        loss, self._loss = self._loss, None
        if self._recorder and loss is not None:
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            unscaled = float(loss) / (carried_scale(scaler, before_unscaling=True) or 1)
            self._recorder.record(
                trainer.global_step, unscaled, scaler, lr=optimizer.param_groups[0].get("lr")
            )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._recorder:
            self._recorder.close()
            self._recorder = None
