"""What the hooks report of a training loop, in the order of a step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer


class Event:
    __slots__ = ()


class Listener(Protocol):
    def handle(self, event: Event) -> None: ...


@dataclass(frozen=True)
class ForwardStarted(Event):
    """The first module call that wants gradients since the last backward pass or update."""

    module: nn.Module


class NonfiniteLossRead(Event):
    """Before its backward pass, the script has looked at a loss that is NaN or Inf."""


class LossSkipped(Event):
    """The script has left that loss without a backward pass, and calls its model again."""


class BackwardStarted(Event):
    pass


@dataclass(frozen=True)
class BackwardFinished(Event):
    losses: list[Tensor]  # as they went in, with any loss scale
    scaler: Any


@dataclass(frozen=True)
class AutogradGradCalled(Event):
    """The loop may assign these gradients in place of a backward pass."""

    losses: list[Tensor]


@dataclass(frozen=True)
class GradientsRead(Event):
    """The script is about to read or change the gradients."""

    by: str  # "script" for a bare `.grad`; else "clip", "zero_grad" or "unscale", which every rank calls


@dataclass(frozen=True)
class UpdateStarted(Event):
    """It may come twice, since a scaler's `step` calls the optimizer's."""

    optimizer: Optimizer


@dataclass(frozen=True)
class OptimizerRuns(Event):
    """Follows UpdateStarted, unless a scaler skips the update."""

    optimizer: Optimizer


@dataclass(frozen=True)
class UpdateFinished(Event):
    """Also if a scaler skipped the update."""

    optimizer: Optimizer


class ProcessGroupEnding(Event):
    """The last moment at which other ranks can be heard."""


class SecondThreadTrains(Event):
    """No event follows, since the steps of two threads cannot be kept apart."""


@dataclass(frozen=True)
class TrainingEnded(Event):
    error: BaseException | None = None  # that ended it
    is_exiting: bool = False  # the process is
