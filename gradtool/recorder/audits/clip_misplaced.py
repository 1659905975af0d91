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

_UPDATES = 3  # in a row with a useless clip, before a report
_NO_LIMIT = 1e6  # a clip with such a limit only measures the norm
_MIN_UNSCALED_LIMIT = 0.01  # from here up, the script may have multiplied its limit by the loss scale


class ClipMisplaced(Audit):
    """Gradients are clipped while they still hold the loss scale, as with `clip_grad_norm_` before `unscale_`. Or the
    clip has no effect: it comes before `backward` or after `step`, or is given an exhausted generator of parameters.
    """

    cause = "clip_misplaced"

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._scaler: Any = None
        self._scaled_norm = 0.0
        self._updated: set[int] = set()  # weight ids, since the last backward pass
        self._has_backward = self._is_clipped = False  # since the last update
        self._useless_clip: tuple[Site, str] | None = None  # its line, and why it had no effect
        self._useless_updates = 0

    def after_backward(self, event: events.BackwardFinished) -> None:
        self._scaler, self._updated, self._has_backward = event.scaler, set(), True

    def on_measurement(self, measurement: Measurement) -> None:
        self._scaled_norm = measurement.figures.total.norm(2)

    def on_clip(self, event: events.Clipping) -> Report | None:
        if (limit := float(event.limit)) >= _NO_LIMIT:
            return None
        not_updated = [weight for weight in event.weights if id(weight) not in self._updated]
        if not (self._has_backward or self._updated) or not has_nonzero(
            weight.grad for weight in not_updated
        ):
            if not event.weights:
                reason = "The clip got no weights: a generator such as model.parameters() works only once."
            elif has_nonzero(weight.grad for weight in event.weights):
                reason = "The clip comes after optimizer.step(), which has already used the gradients."
            else:
                reason = "The clipped weights have no gradients at that point."
            self._useless_clip = site_of_caller(), reason
            return None
        self._is_clipped = True
        scale = scale_of(self._scaler) or 1
        if limit < min(_MIN_UNSCALED_LIMIT * scale, self._scaled_norm) and scale > 1:
            unscaled = already_unscaled(self._scaler, not_updated)
            if any(weight.grad is not None and id(weight) not in unscaled for weight in not_updated):
                return Report(
                    "the gradients are clipped while they still hold the loss scale",
                    f"The loss scale is {scale:,g}, so the clip's limit of {limit:g} acts as {limit / scale:.2g}.",
                    "Call scaler.unscale_(optimizer) before the clip.",
                    site_of_caller(),
                )
        return None

    def before_update(self, update: Update) -> Report | None:
        if not (self._has_backward and self.model.has_gradient(update.trained.values())):
            return None
        useless = None if self._is_clipped else self._useless_clip
        self._useless_updates = self._useless_updates + 1 if useless else 0
        if not useless or self._useless_updates < _UPDATES:
            return None
        site, reason = useless
        advice = "Clip between backward() and optimizer.step(), and call model.parameters() each time."
        return Report("the gradient clip has no effect on the updates", reason, advice, site)

    def after_update(self, optimizer: Optimizer, has_run: bool) -> None:
        self._updated |= weights_of([optimizer]).keys()
        if self._has_backward:
            self._useless_clip, self._has_backward, self._is_clipped = None, False, False
