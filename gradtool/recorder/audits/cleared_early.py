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

_UPDATES = 3  # in a row, before a report


class ClearedEarly(Audit):
    """Gradients are cleared before anything has used them: `zero_grad` comes between `backward` and `step`, or runs
    for each micro-batch. It is only a finding if the discarded backward pass is at another line than the one that is
    used.

    A backward pass whose gradients the script reads is not wasted, as in SAM or an adversarial attack.
    """

    cause = "cleared_early"

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._with_gradients: set[int] = set()  # ids of the optimizers, after the last backward pass
        self._empty_updates: Counter[int] = Counter()  # by optimizer: updates in a row that found them gone
        self._unused_pass: tuple[Site, bytes] | None = None  # its line, and a sample of the weights then
        self._lost_passes: list[Site] = []  # since the last update
        self._updates_with_lost_passes = 0  # in a row
        self._backward_site = self._clear_site = Site()

    def _weight_sample(self) -> bytes:
        stack = self.model.stack
        trained = (stack.values_of(weight) for weight in stack.weights.values() if weight.requires_grad)
        return b"" if (sample := sample_of(next(trained, None))) is None else sample.tobytes()

    def before_backward(self) -> None:
        model, unused, self._unused_pass = self.model, self._unused_pass, None
        if not unused or model.script_read_gradients or model.has_gradient(model.stack.weights.values()):
            return
        site, weights = unused
        if weights == self._weight_sample():  # else the script has updated them by hand
            self._lost_passes.append(site)

    def after_backward(self, event: events.BackwardFinished) -> None:
        self._with_gradients = {
            id(optimizer)
            for optimizer in self.model.optimizers
            if self.model.has_gradient(weights_of([optimizer]).values())
        }
        self._backward_site = site_of_caller()
        self._unused_pass = (self._backward_site, self._weight_sample()) if self._with_gradients else None

    def on_read(self, event: events.GradientsRead) -> None:
        if event.by == "zero_grad" and self._with_gradients:
            self._clear_site = site_of_caller()

    def before_update(self, update: Update) -> Report | None:
        key, lost = id(update.optimizer), self._lost_passes
        is_empty = key in self._with_gradients and not self.model.has_gradient(update.weights.values())
        self._empty_updates[key] = (self._empty_updates[key] + 1) * is_empty
        self._updates_with_lost_passes = (self._updates_with_lost_passes + 1) * bool(lost and not is_empty)
        self._with_gradients.discard(key)
        site = self._clear_site if self._clear_site != Site() else self._backward_site
        if self._empty_updates[key] >= _UPDATES:
            return Report(
                "the gradients are cleared before the optimizer's step",
                f"At {_UPDATES} updates in a row, backward computed gradients, but optimizer.step() found none.",
                "Call zero_grad() before backward() or after step(), not between them.",
                site,
                self.model.names_of(weight for weight in update.weights.values() if weight.requires_grad),
            )
        if self._updates_with_lost_passes >= _UPDATES:
            return Report(
                f"only the last of {len(lost) + 1} backward passes reaches each update",
                "The gradients of the other passes are cleared before anything has used them.",
                "To accumulate gradients, call zero_grad only once for each optimizer step.",
                site,
                is_certain=self._backward_site in lost,  # a pass at another line may feed hooks, as in K-FAC
            )
        return None

    def after_update(self, optimizer: Optimizer, has_run: bool) -> None:
        self._unused_pass, self._lost_passes = None, []
