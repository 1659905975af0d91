"""An attempt under the Hugging Face Trainer."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

import gradtool
from benchmarks.real.data import Data
from benchmarks.real.recipe import Attempt, CombineSettings
from benchmarks.real.witness import Witness

FIRST_STEP = 1


class _Killed(Exception):
    """Ends an attempt as a kill would: with no last checkpoint and no summary."""


class _Watch(TrainerCallback):
    def __init__(self, witness: Witness, stop: int) -> None:
        self._witness, self._stop = witness, stop

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if state.global_step == self._stop:
            raise _Killed

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._witness.end_step()


def _save_steps(recipe: CombineSettings) -> int:
    """A full model's checkpoints are large, so it saves only if it will resume."""
    return recipe.checkpoint or (10 if recipe.method == "lora" else 0)


def log_of(recipe: CombineSettings) -> str:
    return f"checkpoint-{recipe.steps}/trainer_state.json" if _save_steps(recipe) else "trainer_state.json"


def train(
    folder: Path, recipe: CombineSettings, attempt: Attempt, model: nn.Module, data: Data, witness: Witness
) -> None:
    class ScheduledTrainer(Trainer):
        def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
            self.lr_scheduler = recipe.new_scheduler(optimizer or self.optimizer, attempt)
            return self.lr_scheduler

    arguments = TrainingArguments(
        str(folder),
        max_steps=recipe.steps,
        per_device_train_batch_size=recipe.batch,
        gradient_accumulation_steps=recipe.accumulate,
        learning_rate=recipe.rate,
        lr_scheduler_type="constant_with_warmup" if recipe.schedule == "constant" else recipe.schedule,
        warmup_steps=recipe.warmup,
        weight_decay=0.01 if recipe.optimizer == "adamw" else 0,
        max_grad_norm=recipe.clip or 0,
        fp16=bool(recipe.first_scale),
        logging_steps=recipe.log_every,
        save_strategy="steps" if _save_steps(recipe) else "no",
        save_steps=_save_steps(recipe) or 500,
        report_to="tensorboard",
        seed=recipe.seed,
        use_cpu=True,
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    trainer = ScheduledTrainer(
        model,
        arguments,
        train_dataset=data.train,
        optimizer_cls_and_kwargs=recipe.optimizer_and_options(),
        callbacks=[gradtool.TrainerRecorder(folder / "grads", budget_bytes=0), _Watch(witness, attempt.stop)],
    )
    trainer.model_accepts_loss_kwargs = False  # so that the witness sees each batch's own mean
    if recipe.first_scale:  # accelerate does this for every device but the CPU
        trainer.accelerator.native_amp, trainer.accelerator.scaler = True, recipe.new_scaler()
    with suppress(_Killed):
        trainer.train(str(folder / f"checkpoint-{attempt.start}") if attempt.start else None)
        if not _save_steps(recipe):
            trainer.save_state()
