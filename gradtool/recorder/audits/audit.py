"""What an audit is told, and what it answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim import Optimizer

from gradtool.names import abridged, counted
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.audits.samples import Sample, samples_of
from gradtool.recorder.events import Measurement
from gradtool.recorder.hooks import events
from gradtool.recorder.hooks.frames import Site
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.trace.graph import LossGraph
from gradtool.report.origin import shown_path
from gradtool.training.modules import weights_of


@dataclass(frozen=True)
class Report:
    summary: str  # what was seen; the tensors' names are added to it
    detail: str
    advice: str
    site: Site  # of the script's call that matters
    tensors: Sequence[str] = ()
    is_certain: bool = True  # else it may be meant, and is only a finding
    step: int | None = None  # if it is not the step under way

    @property
    def headline(self) -> str:
        return self.summary + (f": {abridged(self.tensors)}" if self.tensors else "")


class Update:
    """An optimizer that is about to run on finite gradients. Its tables are by weight id, and made when asked for."""

    def __init__(self, optimizer: Optimizer, stack: PlainStack) -> None:
        self.optimizer, self._stack = optimizer, stack

    @cached_property
    def weights(self) -> dict[int, Tensor]:
        return weights_of([self.optimizer])

    @cached_property
    def trained(self) -> dict[int, Tensor]:
        return {
            key: weight for key, weight in self.weights.items() if self._stack.gradient_of(weight) is not None
        }

    @cached_property
    def values(self) -> dict[int, Sample]:
        return samples_of({key: self._stack.values_of(weight) for key, weight in self.trained.items()})

    @cached_property
    def gradients(self) -> dict[int, Sample]:
        return samples_of({key: self._stack.gradient_of(weight) for key, weight in self.trained.items()})

    @property
    def rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self.optimizer.param_groups]


class Audit:
    """Its methods are called in the order of a step. Once it has made a certain Report, it is called no more.

    It keeps no optimizer and no graph, whose memory the script may want back.
    """

    cause: ClassVar[str]
    is_kept: ClassVar[bool] = False  # else it is made anew for each stretch of audited steps
    at_every_step: ClassVar[tuple[str, ...]] = ()  # the methods that are called between the stretches too

    def __init__(self, model: AuditedModel) -> None:
        self.model = model

    def after_module(self, module: nn.Module, args: Any, result: Any) -> Report | None:
        """Only at the first steps of a stretch, as is `on_graph`. A compiled module's own calls are not seen."""
        return None

    def on_graph(self, graph: LossGraph) -> Report | None:
        return None

    def before_backward(self) -> Report | None:
        return None

    def after_backward(self, event: events.BackwardFinished) -> Report | None:
        return None

    def on_measurement(self, measurement: Measurement) -> Report | None:
        return None

    def on_read(self, event: events.GradientsRead) -> Report | None:
        return None

    def on_clip(self, event: events.Clipping) -> Report | None:
        return None

    def before_update(self, update: Update) -> Report | None:
        return None

    def after_update(self, optimizer: Optimizer, has_run: bool) -> Report | None:
        """Of any optimizer. `has_run` says that `before_update` was called for it."""
        return None

    def on_scheduler(self, scheduler: Any) -> Report | None:
        return None

    def after_stretch(self) -> Report | None:
        return None

    def at_end(self, is_complete: bool) -> Report | None:
        """`is_complete` if the script came to its own end."""
        return None


def tensors_that(names: Sequence[str], plural: str, singular: str) -> str:
    return f"{counted(len(names), 'tensor')} {singular if len(names) == 1 else plural}"


def at(site: Site) -> str:
    """` at train.py:31`, if that is known."""
    return f" at {shown_path(site.line[0])}:{site.line[1]}" if site.line else ""
