"""Inspects the Python call stack, for the running line and for facts that no hook gives."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from gradtool.training.callers import Owner, owner_of

_ENGINE = "_engine_run_backward"
_USER, _LIBRARY = Owner.USER, Owner.LIBRARY

Line = tuple[str, int]  # a file and a line number


class Site(NamedTuple):
    """Where a call was made: the innermost line of the user's code, and the innermost library line below it."""

    user: Line | None = None
    library: Line | None = None

    @property
    def line(self) -> Line | None:
        """The line to show to the user."""
        return self.user or self.library

    def within(self, outer: Site) -> Site:
        """This site, with the user's line taken from `outer` if it has none of its own."""
        return self if self.user else Site(outer.user, self.library or outer.library)


def site_of_caller(until: FrameType | None = None, *, in_backward: bool = False) -> Site:
    """The Site of the current call. The search stops at the frame `until`, and with `in_backward` at autograd."""
    frame: FrameType | None = sys._getframe(1)
    library = None
    while frame is not None and frame is not until and not (in_backward and frame.f_code.co_name == _ENGINE):
        file = frame.f_code.co_filename
        owner = owner_of(file)
        if owner is _USER:
            return Site((file, frame.f_lineno), library)
        if owner is _LIBRARY and library is None:
            library = file, frame.f_lineno
        frame = frame.f_back
    return Site(None, library)


def running_modules() -> Iterator[object]:
    """The modules whose calls are on the stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "_wrapped_call_impl":
            yield frame.f_locals.get("self")
        frame = frame.f_back


def is_in_checkpoint() -> bool:
    """Whether this runs under activation checkpointing. Within backward, only a recomputation counts."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != _ENGINE:
        if os.path.basename(frame.f_code.co_filename).startswith("checkpoint"):
            return True
        frame = frame.f_back
    return False


def is_in_gradless_checkpoint() -> bool:
    """Whether this runs in a reentrant checkpoint with no input that requires grad, which then gets no gradient."""
    frame: FrameType | None = sys._getframe(1)
    is_cut = False
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and os.path.basename(code.co_filename).startswith("checkpoint"):
            is_cut = not any(getattr(frame.f_locals.get("ctx"), "needs_input_grad", [True]))
        frame = frame.f_back
    return is_cut
