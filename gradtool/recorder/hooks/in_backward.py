"""Keeps what can be kept of the gradients that optimizers use up within a backward pass, one tensor at a time."""

from __future__ import annotations

from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.optim import Optimizer

from gradtool.recorder.hooks import setup
from gradtool.summary import Summary
from gradtool.training import live
from gradtool.training.figures import REQUEST
from gradtool.training.modules import weights_of
from gradtool.training.summaries import DeferredSummaries

_MOST_GRADIENT_BYTES, _MOST_WEIGHT_BYTES = 64 << 20, 256 << 20  # the loop does this to save memory


class BackwardOptimizers(Optimizer):
    """Stands for all the optimizers that step within backward, as if they were one that steps just after it."""

    def __init__(self) -> None:
        self.members: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()
        self.state: Any = {}  # theirs is of no use, since it is always one update ahead
        self.skips_nonfinite = self.keeps_all = False  # for `skip` or `stop`, and for a dump that is due
        self._summaries = DeferredSummaries[int](REQUEST)
        self.release()

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in list(self.members.values()) for group in member.param_groups]

    def release(self) -> None:
        self.gradients: dict[int, Tensor] = {}  # by weight: a copy, or beyond the limit a few of its entries
        self.earlier_weights: dict[int, tuple[Tensor, Tensor]] = {}  # that a nonfinite gradient has spoiled
        self.is_complete, self._taken = True, dict[int, Summary]()
        self._gradient_bytes = self._weight_bytes = 0
        self._summaries.take()

    def summaries(self) -> dict[int, Summary]:
        """By weight. It waits for a GPU."""
        self._taken |= self._summaries.take()
        return self._taken

    def before_step(self, optimizer: Optimizer) -> None:
        if not self.members:
            setup.optimizers.note(self, setup.optimizers.site_of(optimizer))
        self.members[id(optimizer)] = optimizer
        for key, weight in weights_of([optimizer]).items():
            if weight.grad is not None:
                self._keep(key, weight, weight.grad)

    def _keep(self, key: int, weight: Tensor, gradient: Tensor) -> None:
        part = live.local(gradient)
        self._summaries.add(key, part)
        part = live.stored_values(part)
        self._gradient_bytes += part.numel() * part.element_size()
        if self._gradient_bytes <= _MOST_GRADIENT_BYTES or self.keeps_all:
            self.gradients[key] = gradient.detach().to(
                "cpu" if self.keeps_all else gradient.device, copy=True
            )
        else:
            self.gradients[key], self.is_complete = live.sample(part), False
        # To look at each gradient would make the host wait for a GPU all through the pass.
        if (self.skips_nonfinite or not live.is_queued(part.device)) and self.summaries()[key].nonfinite:
            self._weight_bytes += weight.numel() * weight.element_size()
            if self.skips_nonfinite:
                weight.grad = None
            elif self._weight_bytes <= _MOST_WEIGHT_BYTES:
                self.earlier_weights[key] = weight, weight.detach().clone()


@cache
def backward_optimizers() -> BackwardOptimizers:
    return BackwardOptimizers()
