"""The base class of audits, the update that they inspect and the report that they return."""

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
from gradtool.training.modules import weights_of


@dataclass(frozen=True)
class Report:
    """A fault that an audit has found, in words for the user."""

    summary: str  # what was seen; `headline` appends the tensors' names
    detail: str
    advice: str
    site: Site  # the line of the script to show
    tensors: Sequence[str] = ()
    is_certain: bool = True  # False if it may be intended: a finding, not a verdict
    step: int | None = None  # None for the current step

    @property
    def headline(self) -> str:
        return self.summary + (f": {abridged(self.tensors)}" if self.tensors else "")


class Update:
    """An optimizer step that is about to run on finite gradients. The dicts are keyed by weight id, and lazy."""

    def __init__(self, optimizer: Optimizer, stack: PlainStack) -> None:
        self.optimizer, self._stack = optimizer, stack

    @cached_property
    def weights(self) -> dict[int, Tensor]:
        return weights_of([self.optimizer])

    @cached_property
    def trained(self) -> dict[int, Tensor]:
        """The weights that have a gradient."""
        gradient_of = self._stack.gradient_of
        return {key: weight for key, weight in self.weights.items() if gradient_of(weight) is not None}

    @cached_property
    def values(self) -> dict[int, Sample]:
        return samples_of({key: self._stack.values_of(weight) for key, weight in self.trained.items()})

    @cached_property
    def gradients(self) -> dict[int, Sample]:
        return samples_of({key: self._stack.gradient_of(weight) for key, weight in self.trained.items()})

    @property
    def learning_rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self.optimizer.param_groups]


class Audit:
    """Checks a training step for one fault. Override the methods that you need; they are listed in the order of a
    step.

    Any method may return a Report, and a certain Report switches the audit off. The first paragraph of a subclass's
    docstring is its entry in the manual. An audit must not keep an optimizer or an autograd graph alive, since the
    script may need their memory.
    """

    cause: ClassVar[str]
    keeps_state: ClassVar[bool] = False  # False: a new instance is created for each audit window
    at_every_step: ClassVar[tuple[str, ...]] = ()  # the methods that are also called between windows

    def __init__(self, model: AuditedModel) -> None:
        self.model = model

    def after_module(self, module: nn.Module, args: Any, result: Any) -> Report | None:
        """Called after a module returns, outside compiled code. Like `on_graph`, only in a window's first steps."""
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
        """Called after any optimizer's step, even another model's. `has_run` is true if `before_update` was called."""
        return None

    def on_scheduler(self, scheduler: Any) -> Report | None:
        return None

    def after_window(self) -> Report | None:
        return None

    def at_end(self, is_complete: bool) -> Report | None:
        """Called when the script ends. `is_complete` is False if an exception or gradtool cut it short."""
        return None


def tensors_that(names: Sequence[str], plural: str, singular: str) -> str:
    """Counts the tensors and adds the predicate that agrees: "2 tensors are frozen"."""
    return f"{counted(len(names), 'tensor')} {singular if len(names) == 1 else plural}"
