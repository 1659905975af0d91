"""Discards the output of a replay: what it prints, logs and warns of, and at exit what it writes to files."""

from __future__ import annotations

import io
import logging
import os
import stat
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from gradtool.recorder.hooks.frames import site_of_caller
from gradtool.recorder.hooks.patches import patched
from gradtool.recorder.trace.variables import instances_of

_PLAIN_FILES = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO
_DESTRUCTIVE_EVENTS = {"os.remove", "os.rename", "os.rmdir", "os.truncate"}
_temporary_files: set[str] = set()  # made by the running replay


class _ThreadMutedStream:
    def __init__(self, stream: Any, thread: int) -> None:
        self._stream, self._thread = stream, thread

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def silenced() -> Iterator[None]:
    """Discards this thread's prints and log records, and all warnings. Other threads still print."""
    thread = threading.get_ident()
    out: Any = sys.stdout and _ThreadMutedStream(sys.stdout, thread)
    errors: Any = sys.stderr and _ThreadMutedStream(sys.stderr, thread)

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
def writes_discarded() -> Iterator[None]:
    """Discards writes to stdout, stderr and Python's files, so that a replay at exit leaves the script's files alone.

    It affects every thread, so use it only after the script has ended.
    """
    with ExitStack() as undo, open(os.devnull, "wb") as null:
        files = _open_files()
        _flush(files)
        for descriptor in {_descriptor_of(file) for file in files}:
            undo.callback(os.close, saved := os.dup(descriptor))
            undo.callback(os.dup2, saved, descriptor)
            os.dup2(null.fileno(), descriptor)
        undo.callback(_flush, files)
        for path in ("builtins:open", "io:open", "pathlib:Path.open"):
            undo.enter_context(patched(path, _open_without_writing))
        undo.enter_context(patched("torch:save", _save_without_writing))
        # A file that is removed or replaced would not be written again.
        for name in ("remove", "unlink", "rename", "replace", "rmdir", "truncate"):
            undo.enter_context(patched(f"os:{name}", _only_on_new_files))
        undo.enter_context(_existing_files_protected())
        yield


@contextmanager
def _existing_files_protected() -> Iterator[None]:
    """Raises at any removal that the patches miss, as after `from os import remove`, and removes temporary files."""
    is_active = True

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if is_active and event == "tempfile.mkstemp":
            _temporary_files.add(os.fsdecode(args[0]))
        elif (
            is_active
            and event in _DESTRUCTIVE_EVENTS
            and not _may_change(*args[: 1 + (event == "os.rename")])
        ):
            raise PermissionError(f"gradtool's replay does not change the file {args[0]}")

    sys.addaudithook(audit)  # it cannot be removed, but the process is ending
    try:
        yield
    finally:
        for path in _temporary_files:
            with suppress(OSError):
                os.remove(path)
        is_active = False
        _temporary_files.clear()


def _may_change(*paths: Any) -> bool:
    """Whether the replay made these files itself, or Triton is writing a kernel to its cache."""
    is_triton = "triton" in (site_of_caller().library or ("",))[0]
    return is_triton or all(
        not isinstance(path, int) and os.fsdecode(path) in _temporary_files for path in paths
    )


def _only_on_new_files(original: Any, *args: Any, **kwargs: Any) -> None:
    if args and _may_change(*args[: 1 + (original.__name__ in ("rename", "replace"))]):
        original(*args, **kwargs)


def _save_without_writing(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    """Skips a save to a path, which torch opens in C++. A buffer or an open file is written as usual."""
    if not isinstance(f, str | os.PathLike):
        original(obj, f, *args, **kwargs)


def _open_files() -> list[Any]:
    """stdout, stderr, and the regular files that are open for writing."""
    streams = [stream for stream in instances_of(io.IOBase) if _descriptor_of(stream) >= 0]
    # A gzip file's checksum would still cover the discarded bytes, so its descriptor is left alone.
    wrapped = {_descriptor_of(stream) for stream in streams if type(stream) not in _PLAIN_FILES}
    files = [stream for stream in streams if _descriptor_of(stream) not in wrapped and stream.writable()]
    regular = [file for file in files if stat.S_ISREG(os.fstat(file.fileno()).st_mode)]
    return regular + [stream for stream in (sys.__stdout__, sys.__stderr__) if _descriptor_of(stream) >= 0]


def _descriptor_of(stream: Any) -> int:
    """The stream's file descriptor, or -1 if the stream is closed or is not backed by a file."""
    with suppress(Exception):
        os.fstat(descriptor := stream.fileno())
        return int(descriptor)
    return -1


def _flush(files: list[Any]) -> None:
    for file in files:
        with suppress(OSError, ValueError):  # it has been closed
            file.flush()


def _open_without_writing(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if set(mode) & set("wax") and not (isinstance(file, int) or _may_change(file)):
        file, mode = Path(os.devnull), mode.replace("x", "w")
    return original(file, mode, *args, **kwargs)
