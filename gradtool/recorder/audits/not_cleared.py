"""The `not_cleared` audit."""

from __future__ import annotations

from torch import Tensor
from torch.optim import Optimizer

from gradtool.recorder.audits.audit import Audit, Report, Update, tensors_that
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.audits.samples import seems_nonzero
from gradtool.recorder.hooks import events
from gradtool.recorder.hooks.frames import Site, site_of_caller
from gradtool.training.modules import weights_of


class NotCleared(Audit):
    """A backward pass adds to gradients that an update has already used, and the next update uses the sum. Usually
    `zero_grad` is missing, or is missing from one branch of the loop.

    Gradients that are cleared before their own optimizer's next step, as a discriminator's are, do no harm.
    """

    cause = "not_cleared"
    keeps_state = True
    # `zero_grad` may be missing from a branch that is seldom taken.
    at_every_step = ("before_backward", "after_backward", "before_update", "after_update")

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._used: dict[int, Tensor] = {}  # weights that may still hold the last update's gradient
        self._versions: dict[int, tuple[int, int] | None] = {}
        self._added_to: set[int] = set()  # those of `_used` whose gradient a backward pass has added to
        self._site = Site()

    def after_update(self, optimizer: Optimizer, has_run: bool) -> None:
        weights = weights_of([optimizer])
        self._added_to -= weights.keys()
        if has_run:
            self._used |= weights
        elif self._used:
            self._used = {key: weight for key, weight in self._used.items() if key not in weights}

    def before_backward(self) -> None:
        gradient_of = self.model.stack.gradient_of
        kept = {key: weight for key, weight in self._used.items() if gradient_of(weight) is not None}
        if kept and not self.model.is_audited:  # sampling all costs too much between windows
            first, *_, last = *kept.items(), next(reversed(kept.items()))
            kept = dict((first, last))
        self._used = {key: weight for key, weight in kept.items() if seems_nonzero(gradient_of(weight))}
        self._versions = {
            key: self.model.stack.gradient_version(weight) for key, weight in self._used.items()
        }
        self._added_to &= self._used.keys()

    def after_backward(self, event: events.BackwardFinished) -> None:
        if self._used:
            stamps = {key: self.model.stack.gradient_version(self._used[key]) for key in self._versions}
            self._added_to |= {key for key, stamp in stamps.items() if stamp != self._versions[key]}
            self._versions, self._site = stamps, site_of_caller()

    def before_update(self, update: Update) -> Report | None:
        if not self._added_to:
            return None
        gradient_of = self.model.stack.gradient_of
        # If the loop has replaced `.grad` since, the old gradient is not used.
        summed = [
            self._used[key]
            for key in self._added_to & update.trained.keys()
            if (version := self._versions[key]) and version[0] == id(gradient_of(self._used[key]))
        ]
        if not self.model.has_gradient(summed):
            return None
        names = self.model.names_of(summed if self.model.is_audited else update.trained.values())
        return Report(
            tensors_that(names, "are updated with old gradients", "is updated with an old gradient"),
            "The previous update's gradients were not cleared, so this backward pass added to them.",
            "Call optimizer.zero_grad() after each step, in every branch of the loop, and for each optimizer.",
            self._site,
            names,
        )
