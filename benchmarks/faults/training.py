"""An ordinary training loop that saves its gradients, with places where a fault can get in."""

from __future__ import annotations

import csv
import math
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from benchmarks.faults.models import ARCHITECTURES, Batch, loss_of

RATES = {"sgd": 0.03, "adam": 0.003}


@dataclass(frozen=True)
class Recipe:
    seed: int
    architecture: str
    optimizer: str
    rate: float
    schedule: str  # constant, warmup or cosine
    steps: int
    fp16: bool
    first_scale: float
    growth_interval: int
    saves_scaled: bool  # dumps are taken before the loss scale is divided out
    clip: float | None
    saves_clipped: bool = False
    save_every: int = 1
    ranks: int = 1  # above 1, each rank's own gradients are saved, and not their mean

    @staticmethod
    def drawn(seed: int, architecture: str, fp16: bool, chance: random.Random) -> Recipe:
        optimizer = chance.choice(list(RATES))
        return Recipe(
            seed,
            architecture,
            optimizer,
            rate=RATES[optimizer] * 2 ** chance.uniform(-1.5, 1),
            schedule=chance.choice(["constant", "warmup", "cosine"]),
            steps=chance.randint(60, 80),
            fp16=fp16,
            first_scale=2.0 ** chance.choice([10, 16, 16, 20, 24]),
            growth_interval=chance.choice([10, 25, 2000]),
            saves_scaled=chance.random() < 0.7,
            clip=chance.choice([None, None, None, 1.0]),
        )

    def rate_at(self, step: int) -> float:
        if self.schedule == "warmup":
            return self.rate * min(1, (step + 1) / 20)
        if self.schedule == "cosine":
            return self.rate * (1 + math.cos(math.pi * step / self.steps)) / 2
        return self.rate


class Trainer:
    """Subclasses plant faults by overriding `batch`, `rate` or `loss`, or by hooking `model`."""

    def __init__(self, recipe: Recipe) -> None:
        torch.manual_seed(recipe.seed)
        make_model, make_task = ARCHITECTURES[recipe.architecture]
        self.recipe = recipe
        self.model, self.task = make_model(), make_task()
        self.step = self.rank = 0
        self.losses: list[float] = []
        self.overflowed: list[int] = []

    def batch(self) -> Batch:
        return self.task.batch()

    def rate(self) -> float:
        return self.recipe.rate_at(self.step)

    def loss(self) -> Tensor:
        return loss_of(self.model, self.batch())

    def train(self, folder: Path) -> None:
        recipe, parameters = self.recipe, list(self.model.parameters())
        optimizer = (
            torch.optim.SGD(parameters, momentum=0.9)
            if recipe.optimizer == "sgd"
            else torch.optim.AdamW(parameters, foreach=True)
        )
        scaler = torch.amp.GradScaler(
            "cpu", recipe.first_scale, growth_interval=recipe.growth_interval, enabled=recipe.fp16
        )
        log = []
        for step in range(recipe.steps):
            self.step = step
            rate = optimizer.param_groups[0]["lr"] = self.rate()
            scale = scaler.get_scale()
            self.losses.append(self._backward(folder, scaler))
            log.append((step, self.losses[-1], rate, scale))
            self._update(folder, optimizer, scaler)
            if scaler.get_scale() < scale:
                self.overflowed.append(step)
        with (folder / "log.csv").open("w", newline="") as file:
            width = 4 if recipe.fp16 else 3
            csv.writer(file).writerows(row[:width] for row in [("step", "loss", "lr", "loss_scale"), *log])

    def _backward(self, folder: Path, scaler: torch.amp.GradScaler) -> float:
        """Leaves the mean of the ranks' gradients in the model, and returns the mean loss."""
        ranks, parameters = self.recipe.ranks, list(self.model.parameters())
        losses, gradients = [], []
        for rank in range(ranks):
            self.rank = rank
            self.model.zero_grad()
            with torch.autocast("cpu", torch.float16, enabled=self.recipe.fp16):
                loss = self.loss()
            scaler.scale(loss).backward()
            losses.append(loss.item())
            if ranks > 1:
                self._save(folder, f"_rank_{rank}")
                gradients.append([parameter.grad for parameter in parameters])
        if ranks > 1:
            for parameter, *parts in zip(parameters, *gradients, strict=True):
                parameter.grad = sum(parts) / ranks
        return sum(losses) / ranks

    def _update(self, folder: Path, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler) -> None:
        recipe = self.recipe
        moment = "clipped" if recipe.saves_clipped else "scaled" if recipe.saves_scaled else "unscaled"
        stages = {
            "scaled": lambda: None,
            "unscaled": lambda: scaler.unscale_(optimizer),
            "clipped": lambda: recipe.clip and nn.utils.clip_grad_norm_(self.model.parameters(), recipe.clip),
        }
        for stage, reach in stages.items():
            reach()
            if stage == moment and recipe.ranks == 1:
                self._save(folder)
        scaler.step(optimizer)
        scaler.update()

    def _save(self, folder: Path, suffix: str = "") -> None:
        if self.step % self.recipe.save_every == 0:
            gradients = {name: p.grad.contiguous() for name, p in self.model.named_parameters()}
            save_file(gradients, folder / f"step_{self.step}{suffix}.safetensors")
