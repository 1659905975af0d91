"""Detects an unsupported framework, by the gradients that it removes from `.grad` during backward.

What is left in `.grad` then says nothing about the training, so the model must get no verdict.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from gradtool.errors import UsageError
from gradtool.recorder.models import FoundModel, known_modules
from gradtool.recorder.trace.graph import LossGraph

_TAKEN_SHARE = 0.25  # of the entries; a hook may drop a few gradients to freeze their weights


class UnknownStackDetector:
    """Notes which weights get a gradient in one backward pass, to see afterwards whether it is still in `.grad`."""

    def __init__(self, roots: Any) -> None:
        self._weights = LossGraph(roots).parameters
        self._sizes: dict[int, int] = {}  # by weight id
        self._hooks = [
            weight.register_hook(partial(self._note, key))
            for key, weight in self._weights.items()
            if weight.requires_grad
        ]

    def _note(self, key: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._sizes[key] = gradient.numel()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def raise_if_gradients_removed(self, found: FoundModel) -> None:
        """Raises UsageError if much of the model's gradient was removed.

        If no model was found, the optimizer may hold master weights, so every known module counts. FSDP2's gathered
        copies are in no module by now, and do not count.
        """
        weights = {id(weight) for model in found.models or known_modules([]) for weight in model.parameters()}
        sizes = {key: size for key, size in self._sizes.items() if key in weights}
        taken = sum(size for key, size in sizes.items() if self._weights[key].grad is None)
        if taken > _TAKEN_SHARE * sum(sizes.values()):
            raise UsageError(
                "this model is not recorded: a library that gradtool does not support removes its gradients from "
                ".grad during backward"
            )
