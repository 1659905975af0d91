"""Drops what a replay prints, logs or warns of, and nothing that the script's other threads do."""

from __future__ import annotations

import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

from gradtool.recorder.hooks.patches import patched


class _Stream:
    def __init__(self, stream: Any, thread: int) -> None:
        self._stream, self._thread = stream, thread

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def silenced() -> Iterator[None]:
    thread = threading.get_ident()
    out: Any = sys.stdout and _Stream(sys.stdout, thread)
    errors: Any = sys.stderr and _Stream(sys.stderr, thread)

    def handle(original: Any, logger: logging.Logger, record: logging.LogRecord) -> None:
        if threading.get_ident() != thread:
            original(logger, record)

    with (
        redirect_stdout(out),
        redirect_stderr(errors),
        patched("logging:Logger.handle", handle),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


@contextmanager
def descriptors_silenced() -> Iterator[None]:
    """Drops what any thread writes to stdout and stderr by any means, so it is for a script that has ended."""
    with ExitStack() as stack, open(os.devnull, "wb") as nowhere:
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            with suppress(OSError, ValueError):  # it is closed
                stream.flush()
                descriptor = stream.fileno()
                stack.callback(os.close, saved := os.dup(descriptor))
                stack.callback(os.dup2, saved, descriptor)
                stack.callback(stream.flush)
                os.dup2(nowhere.fileno(), descriptor)
        yield
