"""Captures gradients for optimizers that step within backward, and free each gradient right after it."""

from __future__ import annotations

from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.optim import Optimizer

from gradtool.recorder.hooks import setup
from gradtool.summary import Summary
from gradtool.training import live
from gradtool.training.gradient_stats import REQUEST
from gradtool.training.modules import weights_of
from gradtool.training.summaries import DeferredSummaries

_MOST_GRADIENT_BYTES, _MOST_WEIGHT_BYTES = 64 << 20, 256 << 20  # small, since such loops are short of memory


class BackwardOptimizers(Optimizer):
    """Presents all the optimizers that step within backward as one optimizer that steps just after it."""

    def __init__(self) -> None:
        self.members: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()
        self.state: Any = {}  # empty, since the members' state is always one update ahead
        self.skips_nonfinite = self.keeps_all = False  # for `skip` or `stop`; for a periodic dump
        self._summaries = DeferredSummaries[int](REQUEST)
        self.release()

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in list(self.members.values()) for group in member.param_groups]

    def release(self) -> None:
        """Drops everything captured in the last backward pass."""
        self.gradients: dict[int, Tensor] = {}  # by weight id: a copy, or a sample beyond the memory limit
        self.earlier_weights: dict[int, tuple[Tensor, Tensor]] = {}  # copies of weights with a bad gradient
        self.is_complete, self._taken = True, dict[int, Summary]()
        self._gradient_bytes = self._weight_bytes = 0
        self._summaries.take()

    def summaries(self) -> dict[int, Summary]:
        """Each gradient's Summary, by weight id. It waits for the GPU."""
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
        # Checking each gradient on a GPU would sync throughout backward, so only `skip` and `stop` do it there.
        if (self.skips_nonfinite or not live.is_queued(part.device)) and self.summaries()[key].nonfinite:
            self._weight_bytes += weight.numel() * weight.element_size()
            if self.skips_nonfinite:
                weight.grad = None
            elif self._weight_bytes <= _MOST_WEIGHT_BYTES:
                self.earlier_weights[key] = weight, weight.detach().clone()


@cache
def backward_optimizers() -> BackwardOptimizers:
    return BackwardOptimizers()
