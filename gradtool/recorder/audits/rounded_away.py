"""The `rounded_away` audit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtool.recorder.audits.audit import Audit, Report, Update, tensors_that
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.audits.samples import Sample
from gradtool.recorder.hooks import setup
from gradtool.recorder.trace.operands import dtype_name
from gradtool.signals import Flags

_UPDATES = 10  # before a report
_LOST_SHARE = 0.8  # of a tensor's entries that have a gradient
_MIN_ENTRIES = 8
_CHECKED_OPTIMIZERS = "torch.optim", "transformers.optimization"


@dataclass
class _History:
    """What has happened to the sampled entries of one weight."""

    first: Sample
    first_rate: float
    is_unchanged: Flags
    has_gradient: Flags
    updates: int = 0


class RoundedAway(Audit):
    """80% of a 16-bit tensor's entries never change although they have gradients, because each update is lost to
    rounding. Norm gains at 1.0 in bf16 are the usual case. Only the optimizers of torch and transformers are checked.

    Other optimizers may round stochastically, or carry the remainder over. Below the peak of a learning rate
    schedule, an entry counts only if Adam's step at the peak would be lost too.
    """

    cause = "rounded_away"

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._histories: dict[int, _History] = {}

    def before_update(self, update: Update) -> Report | None:
        if not type(update.optimizer).step.__module__.startswith(_CHECKED_OPTIMIZERS):
            return None
        lost = [
            (weight, rate)
            for group, rate in zip(update.optimizer.param_groups, update.learning_rates, strict=True)
            for weight in group["params"]
            if weight.element_size() == 2 and rate and self._is_lost(weight, group, rate, update)
        ]
        if not lost:
            return None
        (weight, rate), names = lost[0], self.model.names_of(weight for weight, _ in lost)
        size = float(np.median(np.abs(update.values[id(weight)])))
        gap = torch.finfo(weight.dtype).eps * 2 ** np.floor(np.log2(size))
        return Report(
            tensors_that(names, "lose their updates to rounding", "loses its updates to rounding"),
            f"In {_UPDATES} updates, most or all of their entries never changed. Near {size:.3g}, the values of "
            f"{dtype_name(weight)} lie {gap:.2g} apart, and the learning rate is {rate:.3g}.",
            "Keep the trained weights in float32 and use autocast, or use an optimizer with master weights, Kahan "
            "summation or stochastic rounding.",
            setup.optimizers.site_of(update.optimizer),
            names,
        )

    def _is_lost(self, weight: Tensor, group: dict[str, Any], rate: float, update: Update) -> bool:
        values, gradient = update.values.get(id(weight)), update.gradients.get(id(weight))
        if values is None or gradient is None or not gradient.any():
            return False
        history = self._histories.get(id(weight))
        if history is None or history.first.shape != values.shape:
            history = _History(values, rate, ~np.isnan(values), np.zeros(len(gradient), bool))
            self._histories[id(weight)] = history
        history.is_unchanged &= values == history.first
        had_gradient, history.has_gradient = history.has_gradient, history.has_gradient | (gradient != 0)
        history.updates += 1
        if history.updates <= _UPDATES or had_gradient.sum() < _MIN_ENTRIES:
            return False
        is_lost, peak = history.is_unchanged, float(group.get("max_lr") or group.get("initial_lr") or rate)
        if rate > history.first_rate or rate < peak / 2:  # below the schedule's peak
            is_scheduled_adam = "betas" in group and "initial_lr" in group
            is_lost_at_peak = np.abs(values) * torch.finfo(weight.dtype).eps / 4 > max(peak, rate)
            is_lost = is_lost & is_scheduled_adam & is_lost_at_peak
        return bool(is_lost[had_gradient].mean() >= _LOST_SHARE)
