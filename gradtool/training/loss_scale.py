"""Reads a GradScaler's loss scale, and finds out which gradients it has already unscaled."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.optim import Optimizer

_optimizers: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()


def scale_of(scaler: Any) -> float | None:
    """The loss scale of a GradScaler, or a given number as a float. None if there is no scaler, or its scale is 0."""
    if scaler is None:
        return None
    # A scaler that overflows at every step ends at a scale of 0.
    return float(scaler.get_scale() if hasattr(scaler, "get_scale") else scaler) or None


def register_optimizer(optimizer: Optimizer) -> None:
    """Registers an optimizer, so that `already_unscaled` need not search for it."""
    _optimizers[id(optimizer)] = optimizer


def already_unscaled(scaler: Any, parameters: Iterable[Tensor]) -> set[int]:
    """The ids of the parameters whose gradients `scaler.unscale_` has divided in this step.

    torch has no public way to ask, and the scaler keeps only its optimizers' ids. A recorder registers the
    optimizers; without one, they are found once through the garbage collector.
    """
    states = getattr(scaler, "_per_optimizer_states", {})
    unscaled_ids = {key for key, state in states.items() if state["stage"].name != "READY"}
    if not unscaled_ids.issubset(_optimizers):
        candidates = (candidate for candidate in gc.get_objects() if id(candidate) in unscaled_ids)
        # The id of a freed optimizer may now belong to any other object.
        _optimizers.update(
            (id(candidate), candidate) for candidate in candidates if hasattr(candidate, "param_groups")
        )
    if not unscaled_ids.issubset(_optimizers):  # not found, so assume that one optimizer holds all parameters
        return set(map(id, parameters))
    return {
        id(parameter)
        for key in unscaled_ids
        for group in _optimizers[key].param_groups
        for parameter in group["params"]
    }
