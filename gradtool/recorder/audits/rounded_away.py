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
from gradtool.signals import Flags

_UPDATES = 10
_LOST_SHARE = 0.8  # of a tensor's entries with a gradient
_LEAST_ENTRIES = 8


@dataclass
class _History:
    first: Sample
    first_rate: float
    is_still: Flags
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
        if not type(update.optimizer).step.__module__.startswith(
            ("torch.optim", "transformers.optimization")
        ):
            return None
        lost = [
            (weight, rate)
            for group, rate in zip(update.optimizer.param_groups, update.rates, strict=True)
            for weight in group["params"]
            if weight.element_size() == 2 and rate and self._is_lost(weight, group, rate, update)
        ]
        if not lost:
            return None
        (weight, rate), names = lost[0], self.model.names_of(weight for weight, _ in lost)
        size = float(np.median(np.abs(update.values[id(weight)])))
        gap, dtype = (
            torch.finfo(weight.dtype).eps * 2 ** np.floor(np.log2(size)),
            str(weight.dtype).split(".")[1],
        )
        return Report(
            tensors_that(names, "lose their updates to rounding", "loses its updates to rounding"),
            f"In {_UPDATES} updates, most or all of their entries never changed. Near {size:.3g}, the values of "
            f"{dtype} lie {gap:.2g} apart, and the learning rate is {rate:.3g}.",
            "Keep the trained weights in float32 and use autocast, or take an optimizer with master weights, Kahan "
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
            history = self._histories[id(weight)] = _History(
                values, rate, values == values, gradient != gradient
            )
        history.is_still &= values == history.first
        had_gradient, history.has_gradient = history.has_gradient, history.has_gradient | (gradient != 0)
        history.updates += 1
        if history.updates <= _UPDATES or had_gradient.sum() < _LEAST_ENTRIES:
            return False
        is_lost, peak = history.is_still, float(group.get("max_lr") or group.get("initial_lr") or rate)
        if rate > history.first_rate or rate < peak / 2:
            is_known = "betas" in group and "initial_lr" in group
            is_lost = (
                is_lost & is_known & (np.abs(values) * torch.finfo(weight.dtype).eps / 4 > max(peak, rate))
            )
        return bool(is_lost[had_gradient].mean() >= _LOST_SHARE)
