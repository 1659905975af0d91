"""An attempt under Lightning."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor, nn
from torch.utils.data import DataLoader

import gradtool
from benchmarks.real.data import Data
from benchmarks.real.recipe import EPOCH, Attempt, CombineSettings
from benchmarks.real.tasks import Example
from benchmarks.real.witness import Witness

FIRST_STEP = 0


class _Module(LightningModule):
    def __init__(
        self, recipe: CombineSettings, attempt: Attempt, model: nn.Module, data: Data, witness: Witness
    ) -> None:
        super().__init__()
        self.recipe, self.attempt, self.model, self.data, self.witness = recipe, attempt, model, data, witness

    def configure_optimizers(self) -> Any:
        optimizer = self.recipe.new_optimizer(self.model)
        scheduler = self.recipe.new_scheduler(optimizer, self.attempt)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self) -> DataLoader[Example]:
        start = self.witness.step
        return DataLoader(self.data.between(start, start + EPOCH), self.recipe.batch)

    def on_train_batch_start(self, batch: Example, index: int) -> None:
        # Lightning's checkpoints hold no random state, and a resumed run should keep its twin's dropout.
        torch.manual_seed(self.recipe.seed + 100 * self.global_step + index)

    def training_step(self, batch: Example) -> Tensor:
        loss: Tensor = self.model(**batch).loss
        self.log("train_loss", loss, prog_bar=True, on_step=True, on_epoch=bool(self.recipe.seed % 2))
        return loss

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        if self.recipe.logs_norm:
            gradients = [p.grad for p in self.parameters() if p.grad is not None]
            self.log("grad_norm", nn.utils.get_total_norm(gradients))

    def on_train_batch_end(self, outputs: Any, batch: Example, index: int) -> None:
        if self.global_step > self.witness.step:
            self.witness.end_step()


def log_of(recipe: CombineSettings) -> str:
    return "lightning_logs" if recipe.checkpoint else "lightning_logs/version_0/metrics.csv"


def train(
    folder: Path, recipe: CombineSettings, attempt: Attempt, model: nn.Module, data: Data, witness: Witness
) -> None:
    callbacks = [gradtool.LightningRecorder(folder / "grads", budget_bytes=0), TQDMProgressBar()]
    if recipe.logs_norm:
        callbacks.append(LearningRateMonitor("step"))
    if saves := attempt.start < recipe.checkpoint:
        callbacks.append(
            ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_epochs=recipe.checkpoint // EPOCH)
        )
    trainer = Trainer(
        accelerator="cpu",
        plugins=MixedPrecision("16-mixed", "cpu", recipe.new_scaler()) if recipe.first_scale else None,
        logger=[CSVLogger(folder), TensorBoardLogger(folder, "tb_logs")],
        callbacks=callbacks,
        max_epochs=attempt.stop // EPOCH,
        reload_dataloaders_every_n_epochs=1,
        accumulate_grad_batches=recipe.accumulate,
        gradient_clip_val=recipe.clip,
        log_every_n_steps=recipe.log_every,
        enable_checkpointing=saves,
        enable_model_summary=False,
    )
    checkpoint = folder / f"step={attempt.start}.ckpt" if attempt.start else None
    trainer.fit(_Module(recipe, attempt, model, data, witness), ckpt_path=checkpoint)
