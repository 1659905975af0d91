"""Every message to the user leaves through here: to stderr, or as a Python warning from the library's functions.

Code that reads or computes prints nothing. It passes its messages to the `notify` function of its caller.
"""

from __future__ import annotations

import sys
import warnings
from contextlib import suppress

_NOT_THE_CALLER = {"gradtool", "torch", *sys.stdlib_module_names} - {"__main__"}


def printable(text: str) -> str:
    """Escapes control characters, so that a name cannot move the cursor, break a line or reorder one."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def indented(headline: str, *details: str | None) -> str:
    """A headline, and below it an indented line for each detail that is not empty."""
    return "\n  ".join(printable(line) for line in (headline, *details) if line)


def say(headline: str, *details: str | None) -> None:
    """Prints a message to stderr. It starts on a new line if tqdm has a progress bar there."""
    has_bar = bool(getattr(getattr(sys.modules.get("tqdm"), "tqdm", None), "_instances", None))
    if sys.stderr:
        with suppress(OSError, ValueError):  # stderr is closed, so there is nowhere to report that
            sys.stderr.write("\n" * has_bar + indented(f"gradtool: {headline}", *details) + "\n")
            sys.stderr.flush()


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issues a Python warning that points at the line which called gradtool."""
    frame, depth = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_CALLER:
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, category, stacklevel=depth)
