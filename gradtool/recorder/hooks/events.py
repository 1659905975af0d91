"""The events that the hooks report of a training loop, in the order of a step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer


class Event:
    __slots__ = ()


class Listener(Protocol):
    def handle(self, event: Event) -> None: ...


@dataclass(frozen=True)
class BatchLoaded(Event):
    iterator: Any  # of a DataLoader
    batch: Any


@dataclass(frozen=True)
class ForwardStarted(Event):
    """The first module call with gradients enabled since the last backward pass or update."""

    module: nn.Module


class NonfiniteLossRead(Event):
    """The script has read or tested a loss that is NaN or Inf, before its backward pass."""


class LossSkipped(Event):
    """The script has skipped the backward pass of a nonfinite loss, and calls its model again."""


@dataclass(frozen=True)
class BackwardStarted(Event):
    roots: Any  # the tensors passed to `backward`


@dataclass(frozen=True)
class BackwardFinished(Event):
    losses: list[Tensor]  # as passed to backward, with any loss scale
    scaler: Any


@dataclass(frozen=True)
class AutogradGradCalled(Event):
    """The loop has called `torch.autograd.grad`, and may assign the result instead of calling backward."""

    losses: list[Tensor]


@dataclass(frozen=True)
class GradientsRead(Event):
    """The script is about to read or change the gradients."""

    by: str  # "script" for a bare `.grad`; else "clip", "zero_grad" or "unscale"
    owner: Optimizer | nn.Module | None = None  # the object whose `zero_grad` was called

    @property
    def is_on_every_rank(self) -> bool:
        return self.by != "script" and not isinstance(self.owner, nn.Module)


@dataclass(frozen=True)
class Clipping(Event):
    """The gradients of these weights are about to be clipped."""

    weights: Sequence[Tensor]
    limit: float | Tensor
    is_of_norm: bool  # false for `clip_grad_value_`


@dataclass(frozen=True)
class UpdateStarted(Event):
    """An update begins. It may be sent twice, since a scaler's `step` calls the optimizer's."""

    optimizer: Optimizer


@dataclass(frozen=True)
class OptimizerRuns(Event):
    """Follows UpdateStarted, unless a scaler skips the update. A framework may send one for each model part."""

    optimizer: Optimizer
    running: Optimizer  # `optimizer`, or an inner one that it calls


@dataclass(frozen=True)
class UpdateFinished(Event):
    """An update has ended, or a loss scaler has skipped it."""

    optimizer: Optimizer


@dataclass(frozen=True)
class SchedulerStepped(Event):
    scheduler: Any


@dataclass(frozen=True)
class OptimizerDestroyed(Event):
    """DeepSpeed has destroyed the engine that holds this optimizer."""

    optimizer: Any


class ProcessGroupEnding(Event):
    """The process group is about to be destroyed. This is the last chance to reach the other ranks."""


class SecondThreadTrains(Event):
    """A second thread has called backward. No event follows, since two threads' steps cannot be told apart."""


@dataclass(frozen=True)
class TrainingEnded(Event):
    error: BaseException | None = None  # the exception that ended the training
    is_exiting: bool = False  # the process is exiting
    is_cut_short: bool = False  # gradtool itself ended the training
