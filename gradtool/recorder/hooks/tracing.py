"""The patches that are on while the tracer runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from gradtool.recorder.hooks.patches import BACKWARD, FUNCTION_APPLY, MODULE_CALL, SCALE, patched

Around = Callable[..., Any]


@contextmanager
def intercepted(on_module: Around, on_custom_function: Around, on_backward: Around) -> Iterator[None]:
    """Routes this thread's module, Function and backward calls through the handlers, uncompiled and unfused."""
    thread = threading.get_ident()

    def on_this_thread(around: Around, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return around(original, *args, **kwargs)
        return original(*args, **kwargs)

    with ExitStack() as stack:
        for path, around in {
            MODULE_CALL: on_module,
            FUNCTION_APPLY: on_custom_function,
            BACKWARD: on_backward,
        }.items():
            stack.enter_context(patched(path, partial(on_this_thread, around)))
        # A GPU's backward pass would run on its own thread, with separate node numbers and without the caller's
        # frames.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        if hasattr(torch.compiler, "set_stance"):  # since torch 2.6
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def scalers_seen() -> Iterator[list[Any]]:
    """Yields a list that collects each enabled GradScaler that scales a loss within the block."""
    scalers: list[Any] = []

    def on_scale(original: Any, scaler: Any, outputs: Any) -> Any:
        scalers.extend([scaler] * scaler.is_enabled())
        return original(scaler, outputs)

    with patched(SCALE, on_scale):
        yield scalers
