"""Notices a stack that gradtool does not know, by the gradients that it takes off the weights during backward.

What is left in `.grad` then says nothing of the training, so the model must get no verdict.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from gradtool.errors import UsageError
from gradtool.recorder.models import FoundModel, known_modules
from gradtool.recorder.trace.graph import LossGraph

_TAKEN_SHARE = 0.25  # of the entries; a hook may drop a few gradients to freeze their weights


class GradientWatch:
    """For one backward pass."""

    def __init__(self, roots: Any) -> None:
        self._weights = LossGraph(roots).parameters
        self._sizes: dict[int, int] = {}  # of the gradients that came
        self._hooks = [
            one.register_hook(partial(self._note, key))
            for key, one in self._weights.items()
            if one.requires_grad
        ]

    def _note(self, key: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._sizes[key] = gradient.numel()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def refuse_if_taken(self, found: FoundModel) -> None:
        """An optimizer of no module's weights may hold masters for any module. FSDP2's copies are in none by now."""
        own = {id(weight) for model in found.models or known_modules([]) for weight in model.parameters()}
        sizes = {key: size for key, size in self._sizes.items() if key in own}
        taken = sum(size for key, size in sizes.items() if self._weights[key].grad is None)
        if taken > _TAKEN_SHARE * sum(sizes.values()):
            raise UsageError(
                "this model is not recorded: code that gradtool does not know takes its gradients off the weights "
                "during backward"
            )
