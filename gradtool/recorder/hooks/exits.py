"""Hooks for the end of a process."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module


def before_threads_end(function: Callable[[], None]) -> None:
    """Unlike atexit's, it is called in multiprocessing's workers too, and before thread pools are shut down."""
    import_module("concurrent.futures.thread")  # its own is then registered earlier, and called later
    with suppress(RuntimeError):  # the process is exiting already
        threading._register_atexit(function)  # type: ignore[attr-defined]


class Stalled(BaseException):
    """The script's `except Exception` must not catch it."""


@contextmanager
def stall_limit(seconds: float, progress: Callable[[], object]) -> Iterator[None]:
    """Raises Stalled in the main thread if `progress()` stays the same that long, as in a wait on an empty queue.

    It takes over SIGALRM, so it is only for a process whose script has ended.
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
