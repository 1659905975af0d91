"""Keeps Python's warnings pointing at the script, although gradtool's frames lie between the script and torch."""

from __future__ import annotations

import os
import re
import sys
import warnings
from contextlib import suppress
from types import FrameType
from typing import Any

_RECORDER = os.path.dirname(os.path.dirname(__file__))
_INTERCEPTORS = os.path.join(_RECORDER, "hooks"), os.path.join(_RECORDER, "trace")
_ALWAYS = ("always", None, Warning, re.compile(r"gradtool\.recorder\.(hooks|trace)\."), 0)


def switch_filter(on: bool) -> None:
    """Puts a filter first that passes these warnings to `on_warning`, so the script's filters see its own module."""
    filters: Any = warnings.filters
    with suppress(ValueError):
        filters.remove(_ALWAYS)
    if on:
        filters.insert(0, _ALWAYS)


def on_new_filter(add: Any, *args: Any, **kwargs: Any) -> None:
    add(*args, **kwargs)
    switch_filter(True)


def on_warning(show: Any, warning: warnings.WarningMessage) -> None:
    """Shows a warning. One that blames an intercepting frame is issued again, for the frame that made the call."""
    frame: FrameType | None = sys._getframe(2)  # beyond the patch
    while frame and frame.f_code.co_filename != warning.filename:
        frame = frame.f_back
    if not (frame and warning.filename.startswith(_INTERCEPTORS) and (caller := _caller_of(frame))):
        show(warning)
        return
    frame.f_globals.pop("__warningregistry__", None)  # so that the same warning from another line shows too
    warnings.warn_explicit(
        warning.message,
        warning.category,
        caller.f_code.co_filename,
        caller.f_lineno,
        caller.f_globals.get("__name__", "<string>"),
        caller.f_globals.setdefault("__warningregistry__", {}),
    )


def _is_dynamo_wrapper(frame: FrameType) -> bool:
    """Whether this is the `torch.compiler.disable` through which the function mode calls its handler."""
    caller = frame.f_back and frame.f_back.f_code
    return bool(
        caller and caller.co_name == "__torch_function__" and caller.co_filename.startswith(_INTERCEPTORS)
    )


def _caller_of(frame: FrameType | None) -> FrameType | None:
    while frame and (frame.f_code.co_filename.startswith(_INTERCEPTORS) or _is_dynamo_wrapper(frame)):
        frame = frame.f_back
    # A torch function that is written in Python calls the mode through this, and the mode calls it again.
    if frame and frame.f_code.co_name == "handle_torch_function" and frame.f_back:
        return _caller_of(frame.f_back.f_back)
    return frame
