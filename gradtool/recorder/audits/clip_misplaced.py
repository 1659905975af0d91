"""The `clip_misplaced` audit."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from gradtool.recorder.audits.audit import Audit, Report, Update
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.audits.samples import has_nonzero
from gradtool.recorder.events import Measurement
from gradtool.recorder.hooks import events
from gradtool.recorder.hooks.frames import Site, site_of_caller
from gradtool.training.loss_scale import already_unscaled, scale_of
from gradtool.training.modules import weights_of

_UPDATES = 3
_NO_LIMIT = 1e6  # from here on, a clip only measures the norm
_LEAST_LIMIT = 0.01  # that a script would mean, if it has multiplied its limit by the scale


class ClipMisplaced(Audit):
    """Gradients are clipped while they still hold the loss scale, as with `clip_grad_norm_` before `unscale_`. Or the
    clip has no effect: it comes before `backward` or after `step`, or is given an exhausted generator of parameters.
    """

    cause = "clip_misplaced"

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._scaler: Any = None
        self._norm = 0.0  # as measured, with the scale
        self._updated: set[int] = set()  # the weights, since the last backward pass
        self._has_backward = self._is_clipped = False  # since the last update
        self._idle: tuple[Site, str] | None = None  # a clip that had no effect, and why
        self._idle_updates = 0

    def after_backward(self, event: events.BackwardFinished) -> None:
        self._scaler, self._updated, self._has_backward = event.scaler, set(), True

    def on_measurement(self, measurement: Measurement) -> None:
        self._norm = measurement.figures.total.norm(2)

    def on_clip(self, event: events.Clipping) -> Report | None:
        if (limit := float(event.limit)) >= _NO_LIMIT:
            return None
        fresh = [weight for weight in event.weights if id(weight) not in self._updated]
        if not (self._has_backward or self._updated) or not has_nonzero(weight.grad for weight in fresh):
            if not event.weights:
                why = "It is given no weights: a generator such as model.parameters() can be used only once."
            elif has_nonzero(weight.grad for weight in event.weights):
                why = "It comes after the optimizer's step, when the gradients have been used."
            else:
                why = "The weights that it is given have no gradients then."
            self._idle = site_of_caller(), why
            return None
        self._is_clipped = True
        scale = scale_of(self._scaler) or 1
        if limit < min(_LEAST_LIMIT * scale, self._norm) and scale > 1:
            unscaled = already_unscaled(self._scaler, fresh)
            if any(weight.grad is not None and id(weight) not in unscaled for weight in fresh):
                return Report(
                    "the gradients are clipped while they still hold the loss scale",
                    f"The scale is {scale:,g}, so the limit of {limit:g} acts as one of {limit / scale:.2g}.",
                    "Call scaler.unscale_(optimizer) before the clip.",
                    site_of_caller(),
                )
        return None

    def before_update(self, update: Update) -> Report | None:
        if not (self._has_backward and self.model.has_gradient(update.trained.values())):
            return None
        self._idle_updates = (self._idle_updates + 1) * bool(self._idle and not self._is_clipped)
        if not self._idle or self._idle_updates < _UPDATES:
            return None
        site, why = self._idle
        advice = (
            "Clip after backward and before the optimizer's step, with a new model.parameters() each time."
        )
        return Report("the gradient clip has no effect on the updates", why, advice, site)

    def after_update(self, optimizer: Optimizer, has_run: bool) -> None:
        self._updated |= weights_of([optimizer]).keys()
        if self._has_backward:
            self._idle, self._has_backward, self._is_clipped = None, False, False
