"""Hooks for the exit of a process."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module


def before_threads_end(function: Callable[[], None]) -> None:
    """Calls the function at exit, before thread pools shut down. Unlike atexit, it runs in multiprocessing too."""
    import_module("concurrent.futures.thread")  # so that its handler is registered earlier, and runs later
    with suppress(RuntimeError):  # the process is exiting already
        threading._register_atexit(function)  # type: ignore[attr-defined]


class Stalled(BaseException):
    """Ends a replay that hangs. It is no Exception, so that the script's `except Exception` does not catch it."""


@contextmanager
def stall_limit(seconds: float, progress: Callable[[], object]) -> Iterator[None]:
    """Raises Stalled in the main thread if the value of `progress()` does not change for `seconds`.

    This ends a hang, such as a wait on an empty queue. It replaces the SIGALRM handler, so use it only after the
    user's script has ended.
    """
    seen: list[object] = [None]

    def check(*_: object) -> None:
        if seen[0] == (now := progress()):
            raise Stalled(f"it made no progress for {seconds:g} seconds")
        seen[0] = now

    signal.signal(signal.SIGALRM, check)
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
