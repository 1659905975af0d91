"""Reports the arguments of attention, softmax and cross-entropy calls to the watchers that are switched on.

The functions are patched only within a module's call, so the training loop never sees them patched.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from gradtool.recorder.hooks import private
from gradtool.recorder.hooks.calls import CallHooks
from gradtool.recorder.hooks.patches import Patch
from gradtool.training.live import PLAIN_TYPES, without_function_modes

# F.softmax, F.log_softmax, F.cross_entropy and their modules call these.
_FUNCTIONS = {
    "torch.nn.functional:scaled_dot_product_attention": "on_attention",
    "torch:softmax": "on_softmax",
    "torch:Tensor.softmax": "on_softmax",
    "torch:log_softmax": "on_log_softmax",
    "torch:Tensor.log_softmax": "on_log_softmax",
    private.CROSS_ENTROPY: "on_cross_entropy",
}


class LogitWatcher(Protocol):
    """Gets the arguments of attention, softmax and cross-entropy just before torch runs them, on plain tensors only."""

    def on_attention(self, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> None: ...

    def on_softmax(self, input: Tensor, dim: int, *args: Any, **kwargs: Any) -> None: ...

    def on_log_softmax(self, input: Tensor, dim: int, *args: Any, **kwargs: Any) -> None: ...

    def on_cross_entropy(self, input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> None: ...


class LogitHooks:
    def __init__(self, calls: CallHooks) -> None:
        self._calls = calls
        self._watchers: list[LogitWatcher] = []

    def switch(self, watcher: LogitWatcher, is_on: bool) -> None:
        if is_on == (watcher in self._watchers):
            return
        self._watchers = [other for other in self._watchers if other is not watcher] + [watcher] * is_on
        calls, functions = self._calls, _FUNCTIONS.items() if self._watchers else ()
        calls.switch_call_patches(False)
        calls.call_patches = [Patch(path, partial(self._on_call, method)) for path, method in functions]
        calls.function_watcher = self._on_outermost if self._watchers else None
        calls.switch_call_patches(True)

    def _on_outermost(self, function: Any, args: Any, kwargs: Any) -> None:
        """Passes on a `cross_entropy` or `log_softmax` call that the loop makes outside any module."""
        if (name := getattr(function, "__name__", None)) in ("cross_entropy", "log_softmax"):
            self._notify(f"on_{name}", args, kwargs)

    def _on_call(self, method: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Unpatch for the call: tensor subclasses and modes dispatch by comparing with torch's own function.
        self._calls.switch_call_patches(False)
        try:
            self._notify(method, args, kwargs)
            return original(*args, **kwargs)
        finally:
            self._calls.switch_call_patches(True)

    def _notify(self, method: str, args: Any, kwargs: Any) -> None:
        are_plain = all(
            type(argument) in PLAIN_TYPES
            for argument in (*args, *kwargs.values())
            if isinstance(argument, Tensor)
        )
        if are_plain and not (self._calls.is_transformed() or private.is_capturing()):
            with self._calls.paused(), without_function_modes(), torch.no_grad():
                for watcher in self._watchers:
                    with suppress(Exception):  # the real call reports bad arguments
                        getattr(watcher, method)(*args, **kwargs)
