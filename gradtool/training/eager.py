"""Keeps gradtool's functions out of torch.compile, which cannot trace their numpy, C and file operations."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """Like `torch.compiler.disable`, but does not spend seconds importing the compiler in runs that never use it."""
    disabled: list[Callable[..., Any]] = []

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not disabled:
            if "torch._dynamo" not in sys.modules:
                return function(*args, **kwargs)
            disabled.append(_disabled(function, call))
        return disabled[0](*args, **kwargs)

    call._torchdynamo_disable = True  # type: ignore[attr-defined]  # the caller's graph breaks here
    return cast(Function, call)


def _disabled(function: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    # All wrappers share one code object. Dynamo would recompile it for each, hit its recompile limit, and warn.
    import_module("torch._dynamo.eval_frame").skip_code(wrapper.__code__)
    return cast(Callable[..., Any], import_module("torch.compiler").disable(function))
