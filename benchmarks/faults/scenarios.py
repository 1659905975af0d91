"""The faults. Each is planted at a random step and place, and says what a right diagnosis holds."""

from __future__ import annotations

import math
import random
import statistics
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.faults.models import RARE_TOKENS, Batch
from benchmarks.faults.training import Recipe, Trainer

# A rate that is too high takes some steps to show in the gradients.
ONSET_DELAY = 5


@dataclass(frozen=True)
class Truth:
    """Fields that are None are not scored."""

    verdict: str = "healthy"
    finding: str | None = None
    steps: tuple[int, int] | None = None  # the first and the last that count as right
    layer: str | None = None
    rank: int | None = None
    row: int | None = None


class Healthy(Trainer):
    architectures: tuple[str, ...] = ("transformer", "resnet", "lstm", "mlp")

    def __init__(self, recipe: Recipe, chance: random.Random) -> None:
        self.chance = chance
        self.at = chance.randint(25, 45)
        super().__init__(replace(recipe, **self.changes(recipe)))
        self.plant()

    def changes(self, recipe: Recipe) -> dict[str, Any]:
        return {}

    def plant(self) -> None:
        pass

    def truth(self) -> Truth | None:
        """Asked after training, and from the loss alone. None if the run is not a clear case."""
        return Truth() if self.stayed_well(since=5) else None

    def stayed_well(self, since: int) -> bool:
        before, after = self.losses[max(since - 10, 0) : since], self.losses[-8:]
        return all(map(math.isfinite, self.losses)) and statistics.mean(after) < 1.2 * statistics.mean(before)

    def some_layer(self, skip_first: int = 0, skip_last: int = 0) -> tuple[str, nn.Module]:
        layers = [(name, m) for name, m in self.model.named_modules() if list(m.parameters(recurse=False))]
        return self.chance.choice(layers[skip_first : len(layers) - skip_last])

    def on_output_gradient(self, layer: nn.Module, change: Any) -> None:
        def hook(_layer: nn.Module, _inputs: object, output: Any) -> None:
            (output[0] if isinstance(output, tuple) else output).register_hook(change)

        layer.register_forward_hook(hook)


class HealthySparse(Healthy):
    def changes(self, recipe: Recipe) -> dict[str, Any]:
        return {"steps": 240, "save_every": self.chance.choice([5, 10, 20])}


class HealthyRanks(Healthy):
    def changes(self, recipe: Recipe) -> dict[str, Any]:
        return {"ranks": self.chance.choice([2, 4]), "steps": 40, "saves_scaled": True}


class HealthyClipped(Healthy):
    def changes(self, recipe: Recipe) -> dict[str, Any]:
        return {"clip": 1.0, "saves_clipped": True}


class HealthyHarsh(Healthy):
    """Tiny batches, high rates, and data so small that it is learned by heart."""

    def changes(self, recipe: Recipe) -> dict[str, Any]:
        self.batch_size, self.batches = self.chance.choice([2, 4, 32]), self.chance.choice([1, 4, math.inf])
        self.seen: list[Batch] = []
        every = self.chance.choice([1, 1, 10])
        rate = recipe.rate * self.chance.choice([1, 3])
        return {"rate": rate, "steps": 150 if every == 1 else 400, "save_every": every}

    def batch(self) -> Batch:
        if len(self.seen) == self.batches:
            return self.chance.choice(self.seen)
        inputs, targets = super().batch()
        self.seen.append((inputs[: self.batch_size], targets[: self.batch_size]))
        return self.seen[-1]

    def truth(self) -> Truth | None:
        # Some of these do die, and end at the loss of a constant guess.
        has_learned = statistics.mean(self.losses[-20:]) < 0.7 * statistics.median(self.losses[:5])
        return super().truth() if has_learned else None


class RateJump(Healthy):
    def changes(self, recipe: Recipe) -> dict[str, Any]:
        self.factor = 10 ** self.chance.uniform(2, 3.3)
        return {"steps": self.at + self.chance.randint(12, 30), "schedule": "constant"}

    def rate(self) -> float:
        return super().rate() * (self.factor if self.step >= self.at else 1)

    def truth(self) -> Truth | None:
        # Diverged: the loss left for good, and went to at least twice that of the untrained model.
        before = statistics.mean(self.losses[self.at - 10 : self.at])
        after = [loss if math.isfinite(loss) else math.inf for loss in self.losses[self.at :]]
        blown = [self.at + at for at, loss in enumerate(after) if loss > 2 * self.losses[0]]
        if not blown or statistics.median(after[-8:]) < 1.5 * before:
            return None
        every = self.recipe.save_every
        return Truth("diverged", steps=(self.at, max(self.at + ONSET_DELAY, blown[0]) + every - 1))


class RateJumpSparse(RateJump):
    def changes(self, recipe: Recipe) -> dict[str, Any]:
        self.at *= 3
        return super().changes(recipe) | {"steps": self.at + 50, "save_every": 5}

    def truth(self) -> Truth | None:
        # A run that is finite in one dump and NaN in the next has left no trace of its divergence.
        seen = self.losses[self.at + 1 :][-(self.at + 1) % self.recipe.save_every]
        return super().truth() if math.isfinite(seen) else None


class Poison(Healthy):
    """NaN or Inf, in one element or in all, once or from then on. Some runs stop right there."""

    def changes(self, recipe: Recipe) -> dict[str, Any]:
        self.value = self.chance.choice([math.nan, math.inf])
        self.whole, self.lasting = self.chance.random() < 0.3, self.chance.random() < 0.5
        return {"steps": self.at + self.chance.choice([1, 6, 15])}

    def poisoned(self, tensor: Tensor) -> Tensor:
        if self.step < self.at or (self.step > self.at and not self.lasting):
            return tensor
        mask = torch.full((tensor.numel(),), self.value if self.whole else 0.0, dtype=tensor.dtype)
        mask[self.chance.randrange(len(mask))] = self.value
        return tensor + mask.view(tensor.shape)


class ActivationGradient(Poison):
    def plant(self) -> None:
        # A fault in the last layer's backward cannot be told from one in the loss.
        self.layer, module = self.some_layer(skip_last=1)
        self.on_output_gradient(module, self.poisoned)

    def truth(self) -> Truth | None:
        return Truth("nan_backward", steps=(self.at, self.at), layer=self.layer)


class ParameterGradient(ActivationGradient):
    def plant(self) -> None:
        self.layer, module = self.some_layer()
        self.chance.choice(list(module.parameters(recurse=False))).register_hook(self.poisoned)


class ForwardNan(Poison):
    def plant(self) -> None:
        def hook(_layer: nn.Module, _inputs: object, output: Any) -> Any:
            if isinstance(output, tuple):
                return self.poisoned(output[0]), *output[1:]
            return self.poisoned(output)

        self.some_layer()[1].register_forward_hook(hook)

    def truth(self) -> Truth | None:
        if math.isfinite(self.losses[self.at]):
            return None  # a saturating gate or a ReLU swallowed the Inf
        return Truth("nan_forward", steps=(self.at, self.at))


class NanThenClip(ActivationGradient):
    def changes(self, recipe: Recipe) -> dict[str, Any]:
        changes = super().changes(recipe) | {"clip": 1.0, "saves_clipped": True}
        self.value = math.nan
        return changes

    def truth(self) -> Truth | None:
        return Truth("nan_everywhere", steps=(self.at, self.at))


class BadBatch(Healthy):
    """One or two batches with wrong labels, and a loss many times too large."""

    def plant(self) -> None:
        self.length, self.factor = self.chance.choice([1, 1, 2]), 10 ** self.chance.uniform(0.8, 1.5)

    @property
    def is_bad(self) -> bool:
        return self.at <= self.step < self.at + self.length

    def batch(self) -> Batch:
        inputs, targets = super().batch()
        return inputs, targets.roll(1, 0) if self.is_bad else targets

    def loss(self) -> Tensor:
        return super().loss() * (self.factor if self.is_bad else 1)

    def truth(self) -> Truth | None:
        if not self.stayed_well(self.at):
            return None
        finding = "scaler_overflow" if self.at in self.overflowed else "spike"
        return Truth(
            finding=finding, steps=(self.at, self.at + self.length - 1) if finding == "spike" else None
        )


class RareToken(Healthy):
    """A batch in which one token fills whole sequences."""

    architectures = ("transformer", "lstm")
    tokens = RARE_TOKENS

    def plant(self) -> None:
        self.token = self.chance.choice(self.tokens)
        self.sequences = self.chance.randint(4, 8)

    def batch(self) -> Batch:
        inputs, targets = super().batch()
        if self.step == self.at:
            inputs[: self.sequences] = targets[: self.sequences] = self.token
        return inputs, targets

    def truth(self) -> Truth | None:
        if not self.stayed_well(self.at) or self.at in self.overflowed:
            return None
        return Truth(finding="row_spike", steps=(self.at, self.at), row=self.token)


class CommonToken(RareToken):
    tokens = range(8)


class DeadLayer(Healthy):
    def plant(self) -> None:
        self.layer, module = self.some_layer()
        for parameter in module.parameters(recurse=False):
            parameter.register_hook(lambda grad: grad if self.step < self.at else torch.zeros_like(grad))

    def truth(self) -> Truth | None:
        if not self.stayed_well(self.at):
            return None
        return Truth(finding="dead", steps=(self.at, self.at + 1), layer=self.layer)


class Vanishing(Healthy):
    """The gradient shrinks by many orders of magnitude on its way back through one layer."""

    architectures = ("lstm", "mlp")  # a residual connection would carry it round

    def changes(self, recipe: Recipe) -> dict[str, Any]:
        return {"fp16": False}

    def plant(self) -> None:
        factor = 10 ** -self.chance.uniform(7, 10)
        self.on_output_gradient(
            self.some_layer(skip_last=1)[1],
            lambda gradient: gradient * (factor if self.step >= self.at else 1),
        )

    def truth(self) -> Truth | None:
        return Truth(finding="vanishing", steps=(self.at, self.at + 1)) if self.stayed_well(self.at) else None


class LoudRank(Healthy):
    def changes(self, recipe: Recipe) -> dict[str, Any]:
        self.at -= 10
        self.culprit, self.lasting = self.chance.randrange(4), self.chance.random() < 0.5
        self.factor = 10 ** self.chance.uniform(0.7, 1.3)
        return {"ranks": 4, "steps": self.at + 12, "saves_scaled": True}

    def loss(self) -> Tensor:
        is_due = self.step >= self.at if self.lasting else self.step == self.at
        return super().loss() * (self.factor if is_due and self.rank == self.culprit else 1)

    def truth(self) -> Truth | None:
        if self.at in self.overflowed or not all(map(math.isfinite, self.losses)):
            return None
        return Truth(finding="bad_rank", steps=(self.at, self.at), rank=self.culprit)


class NanRank(ActivationGradient):
    def changes(self, recipe: Recipe) -> dict[str, Any]:
        self.at -= 10
        self.culprit = self.chance.randrange(4)
        return super().changes(recipe) | {"ranks": 4, "saves_scaled": True}

    def poisoned(self, tensor: Tensor) -> Tensor:
        return super().poisoned(tensor) if self.rank == self.culprit else tensor

    def truth(self) -> Truth | None:
        return Truth("nan_backward", "bad_rank", (self.at, self.at), self.layer, self.culprit)


# With the number of runs of each in one round: as many healthy runs as faulty ones.
SCENARIOS: dict[str, tuple[type[Healthy], int]] = {
    "healthy": (Healthy, 10),
    "healthy_sparse": (HealthySparse, 2),
    "healthy_ranks": (HealthyRanks, 1),
    "healthy_clipped": (HealthyClipped, 2),
    "healthy_harsh": (HealthyHarsh, 2),
    "rate_jump": (RateJump, 3),
    "rate_jump_sparse": (RateJumpSparse, 1),
    "activation_gradient": (ActivationGradient, 1),
    "parameter_gradient": (ParameterGradient, 1),
    "forward_nan": (ForwardNan, 1),
    "nan_then_clip": (NanThenClip, 1),
    "bad_batch": (BadBatch, 1),
    "rare_token": (RareToken, 1),
    "common_token": (CommonToken, 1),
    "dead_layer": (DeadLayer, 1),
    "vanishing": (Vanishing, 1),
    "loud_rank": (LoudRank, 1),
    "nan_rank": (NanRank, 1),
}
