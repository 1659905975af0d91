"""Temporarily replaces functions of torch, where torch has no hook."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import getattr_static
from pkgutil import resolve_name
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling


class Patch:
    """Calls `around(original, *args, **kwargs)` instead of the function at `path`, written "module:Class.name".

    If there is no such function, `is_found` is false and the patch does nothing. Set `breaks_graph` for a function
    at which torch.compile breaks the graph anyway, so that `around` also runs in compiled code.
    """

    def __init__(self, path: str, around: Callable[..., Any], *, breaks_graph: bool = False) -> None:
        self.name = path.replace(":", ".")
        module, _, attributes = path.partition(":")
        owner, _, self._attribute = attributes.rpartition(".")
        try:
            self._owner = resolve_name(f"{module}:{owner}")
            self._stored = getattr_static(self._owner, self._attribute)
            self._is_inherited = self._attribute not in vars(self._owner)
        except (ImportError, AttributeError):
            self._stored = None
        self.is_found = self._stored is not None
        self.original = original = getattr(self._stored, "__func__", self._stored)

        @wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        self.patched: Any = torch.compiler.disable(patched) if breaks_graph else patched
        self._replacement = classmethod(patched) if isinstance(self._stored, classmethod) else self.patched

    def switch(self, on: bool) -> None:
        """Installs or removes the patch. Does nothing if another library has patched the function since."""
        old, new = (self._stored, self._replacement) if on else (self._replacement, self._stored)
        if not self.is_found or vars(self._owner).get(self._attribute, self._stored) is not old:
            return
        if self._is_inherited and not on:
            delattr(self._owner, self._attribute)
        else:
            setattr(self._owner, self._attribute, new)


@contextmanager
def patched(path: str, around: Callable[..., Any]) -> Iterator[None]:
    patch = Patch(path, around)
    patch.switch(True)
    try:
        yield
    finally:
        patch.switch(False)


MODULE_CALL, FUNCTION_APPLY = "torch.nn:Module._call_impl", "torch.autograd:Function.apply"
BACKWARD, SCALE = "torch.autograd:backward", "torch.amp:GradScaler.scale"
