"""Copies of buffers, weights and optimizer state, with which `on_nonfinite` "skip" and "stop" undo a bad step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradtool.recorder.hooks.in_backward import BackwardOptimizers
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.trace.operands import has_float_values
from gradtool.recorder.trace.taped_step import nbytes_of
from gradtool.training.modules import optimizer_params

_MOST_BYTES = 256 << 20

_Copies = list[tuple[Tensor, Tensor]]


def _copies(tensors: Iterable[Tensor]) -> _Copies | None:
    """Pairs each tensor with a clone, or returns None if the clones would take too much memory."""
    kept = list(tensors)
    if nbytes_of(kept) > _MOST_BYTES:
        return None
    return [(tensor, tensor.detach().clone()) for tensor in kept]


def _restore(copies: _Copies) -> None:
    with torch.no_grad():
        for tensor, copy in copies:
            tensor.data.copy_(copy)


def copies_of_buffers(buffers: Iterable[Tensor]) -> dict[int, Tensor]:
    """Clones the buffers, by id, so that batch norm's statistics can be restored after a bad forward pass."""
    return {id(buffer): copy for buffer, copy in _copies(filter(has_float_values, buffers)) or ()}


class Backup:
    """The buffers after the last good step, and the weights and optimizer state before the current update."""

    def __init__(self, stack: PlainStack, earlier: Mapping[int, Tensor]) -> None:
        """Starts from the buffer copies in `earlier`, which were made before the first forward pass."""
        self._stack = stack
        self._buffers: dict[str, Tensor] = {}
        self._update: _Copies | None = None
        self._states: dict[Tensor, dict[str, Any]] = {}
        self.save_buffers(earlier)

    def save_buffers(self, earlier: Mapping[int, Tensor] = {}) -> None:
        buffers = self._stack.buffers()
        copies = {**copies_of_buffers(buffers.values()), **earlier}
        self._buffers = {name: copies[id(buffer)] for name, buffer in buffers.items() if id(buffer) in copies}

    def restore_buffers(self) -> None:
        pairs = ((buffer, self._buffers.get(name)) for name, buffer in self._stack.buffers().items())
        _restore(
            [(buffer, copy) for buffer, copy in pairs if copy is not None and buffer.shape == copy.shape]
        )

    def save_update(self, optimizer: Optimizer) -> None:
        if self._stack.owns_update or isinstance(optimizer, BackwardOptimizers):
            return  # the framework keeps master weights, or the update has already happened
        weights = [weight for weight in optimizer_params(optimizer) if weight.grad is not None]
        self._states = {weight: dict(optimizer.state.get(weight, {})) for weight in weights}
        moments = [
            value for state in self._states.values() for value in state.values() if isinstance(value, Tensor)
        ]
        self._update = _copies([*weights, *moments])

    def restore_update(self, optimizer: Optimizer) -> bool:
        """Undoes the update. Returns False if there are no copies, as for a large model."""
        if self._update is not None:
            _restore(self._update)
            optimizer.state.update(self._states)
        return self._update is not None

    def drop_update(self) -> None:
        self._update, self._states = None, {}
