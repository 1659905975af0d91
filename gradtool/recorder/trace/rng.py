"""The global state that a call depends on: the RNGs, autocast, DTensor's modes and the grad mode."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradtool.recorder.hooks.private import DTensorModes, accelerators, is_any_autocast_enabled

_QUIET_SECONDS, _MAX_WAITS = 0.05, 20


class RngState(NamedTuple):
    cpu: Tensor
    devices: dict[tuple[str, int], Tensor]  # of every device: a model need not be on the current one
    python: Any
    numpy: Any

    @classmethod
    def now(cls) -> RngState:
        devices = {
            (kind, index): module.get_rng_state(index)
            for kind, module in accelerators().items()
            for index in range(module.device_count())
        }
        return cls(torch.get_rng_state(), devices, random.getstate(), np.random.get_state())

    def restore(self, *, only_torch: bool = False) -> None:
        torch.set_rng_state(self.cpu)
        for (kind, index), state in self.devices.items():
            getattr(torch, kind).set_rng_state(state, index)
        if not only_torch:
            random.setstate(self.python)
            np.random.set_state(self.numpy)


def wait_for_quiet_rngs() -> bool:
    """Waits until no other thread draws from Python's or numpy's RNG. Returns False if one keeps drawing.

    Rewinding the RNG under a thread that prefetches batches would repeat its draws. It stops once its queue is full.
    """

    def states() -> tuple[Any, ...]:
        _, keys, *rest = np.random.get_state()
        return random.getstate(), np.asarray(keys).tobytes(), *rest

    for _ in range(_MAX_WAITS):
        before = states()
        time.sleep(_QUIET_SECONDS if threading.active_count() > 1 else 0)
        if states() == before:
            return True
    return False


def _autocast() -> dict[str, torch.dtype]:
    kinds = ("cpu", *accelerators())
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}


class CallState(NamedTuple):
    wants_gradients: bool
    autocast: dict[str, torch.dtype]
    rng: RngState | None  # None if the call draws nothing, or continues from the previous call's state
    dtensor: DTensorModes | None = None

    @staticmethod
    def now(with_rng: bool) -> CallState:
        if (dtensor := DTensorModes.now()) or with_rng or is_any_autocast_enabled():
            rng = RngState.now() if with_rng else None
            return CallState(torch.is_grad_enabled(), _autocast(), rng, dtensor)
        return _DEFAULT_STATES[torch.is_grad_enabled()]

    @contextmanager
    def restored(self, *, only_torch: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.wants_gradients))
            for kind in _autocast() | self.autocast:
                dtype = self.autocast.get(kind)
                stack.enter_context(torch.autocast(kind, dtype, dtype is not None, cache_enabled=False))
            if self.dtensor:
                stack.callback(DTensorModes.of(self.dtensor.dispatcher).restore)
                self.dtensor.restore()
            if self.rng:
                self.rng.restore(only_torch=only_torch)
            yield


_DEFAULT_STATES = CallState(False, {}, None), CallState(True, {}, None)  # by grad mode
