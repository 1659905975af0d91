"""The `cleared_early` audit."""

from __future__ import annotations

from collections import Counter

from torch.optim import Optimizer

from gradtool.recorder.audits.audit import Audit, Report, Update
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.audits.samples import sample_of
from gradtool.recorder.hooks import events
from gradtool.recorder.hooks.frames import Site, site_of_caller
from gradtool.training.modules import weights_of

_UPDATES = 3


class ClearedEarly(Audit):
    """Gradients are cleared before anything has used them: `zero_grad` comes between `backward` and `step`, or runs
    for each micro-batch. It is only a finding if the discarded backward pass is at another line than the one that is
    used.

    A backward pass whose gradients the script reads is not wasted, as in SAM or an adversarial attack.
    """

    cause = "cleared_early"

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._given: set[int] = set()  # the optimizers that the last backward pass left with gradients
        self._empty: Counter[int] = Counter()  # for each, the updates in a row at which those were gone
        self._pending: tuple[Site, bytes] | None = None  # the last pass and its weights, while it is unused
        self._lost: list[Site] = []  # the passes since the last update whose gradients were cleared
        self._lossy_updates = 0
        self._backward = self._clearing = Site()

    def _weights(self) -> bytes:
        stack = self.model.stack
        trained = (stack.values_of(weight) for weight in stack.weights.values() if weight.requires_grad)
        return b"" if (sample := sample_of(next(trained, None))) is None else sample.tobytes()

    def before_backward(self) -> None:
        pending, self._pending = None if self.model.was_read else self._pending, None
        if (
            pending
            and not self.model.has_gradient(self.model.stack.weights.values())
            and pending[1] == self._weights()
        ):
            self._lost.append(pending[0])

    def after_backward(self, event: events.BackwardFinished) -> None:
        given = {
            id(one) for one in self.model.optimizers if self.model.has_gradient(weights_of([one]).values())
        }
        self._given = given
        self._backward = site_of_caller()
        self._pending = (self._backward, self._weights()) if given else None

    def on_read(self, event: events.GradientsRead) -> None:
        if event.by == "zero_grad" and self._given:
            self._clearing = site_of_caller()

    def before_update(self, update: Update) -> Report | None:
        key, lost = id(update.optimizer), self._lost
        is_empty = key in self._given and not self.model.has_gradient(update.weights.values())
        self._empty[key] = (self._empty[key] + 1) * is_empty
        self._lossy_updates = (self._lossy_updates + 1) * bool(lost and not is_empty)
        self._given.discard(key)
        site = self._clearing if self._clearing != Site() else self._backward
        if self._empty[key] >= _UPDATES:
            return Report(
                "the gradients are cleared before the optimizer's step",
                f"At {_UPDATES} updates in a row, backward gave the optimizer gradients, and its step found none.",
                "Call zero_grad before backward or after the step, and not between them.",
                site,
                self.model.names_of(weight for weight in update.weights.values() if weight.requires_grad),
            )
        if self._lossy_updates >= _UPDATES:
            return Report(
                f"only the last of {len(lost) + 1} backward passes reaches each update",
                "The gradients of the others are cleared before anything has used them.",
                "To accumulate gradients, call zero_grad only once for each optimizer step.",
                site,
                is_certain=self._backward in lost,  # a pass at another line may serve hooks, as K-FAC's does
            )
        return None

    def after_update(self, optimizer: Optimizer, has_run: bool) -> None:
        self._pending, self._lost = None, []
