"""Renames several files over their targets as one "swap", which can be completed after a crash.

Before the first rename, an intent log that lists all the renames is written to each folder involved. While that log
exists, the listed files may be a mix of old and new, and no command reads them. A process holds the folder's lock
while it writes or applies a log, so a log in an unlocked folder means that its writer was killed.

Some mounts keep each node's locks to itself. There the log excludes other writers, since it is created atomically,
and the targets are checked while it exists. Another node may take a live writer for a killed one and complete its
swap, so two processes can safely apply one log.
"""

from __future__ import annotations

import json
import os
import shlex
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from gradtool.errors import DumpError, WriteError, os_cause
from gradtool.storage.locks import Lock
from gradtool.storage.temporaries import INTENT_LOG_NAME, SUFFIX, Temporaries
from gradtool.storage.urls import is_url

_LOG_VERSION = 1


class _Rename(NamedTuple):
    temporary: str
    old: list[int] | None  # the target's size and mtime
    new: list[int] | None  # the temporary file's size and mtime


def _size_and_mtime(path: str) -> list[int] | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return [status.st_size, status.st_mtime_ns]


def sync_folder(folder: str) -> None:
    # Not every file system can fsync a folder; the rename is atomic regardless.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def folder_lock(folder: str) -> Lock:
    return Lock(os.path.join(folder, "swap"))


@contextmanager
def holding_swap_locks(folders: Iterable[str], notify: Callable[[str], object]) -> Iterator[None]:
    """Holds the folders' swap locks. Takes them in sorted order, to avoid deadlock."""
    with ExitStack() as held:
        for lock in map(folder_lock, sorted(set(folders))):
            held.callback(lock.release)
            if not lock.acquire():
                lock.wait(notify)
        yield


def planned_renames(staged: dict[str, str]) -> dict[str, _Rename]:
    """Records the size and mtime of each target and of the temporary file that will replace it."""
    return {
        target: _Rename(temporary, _size_and_mtime(target), _size_and_mtime(temporary))
        for target, temporary in staged.items()
    }


def rename_together(
    renames: dict[str, _Rename], temporaries: Temporaries, on_commit: Callable[[], object]
) -> None:
    """Renames each temporary file over its target.

    Calls `on_commit` once the renames can no longer be rolled back. For more than one file, the caller must be inside
    `holding_swap_locks`.
    """
    folders = sorted({os.path.dirname(target) for target in renames})
    if len(renames) == 1:
        ((target, rename),) = renames.items()
        os.replace(rename.temporary, target)
        on_commit()
        sync_folder(folders[0])
        return
    with _signals_deferred():
        try:
            for folder in folders:
                _write_log(folder, renames, temporaries)
            if changed := _first_changed(renames):
                raise WriteError(changed, "was replaced by another writer; try again once that has finished")
        except (OSError, WriteError):
            _remove_logs(renames)
            raise
        on_commit()
        _finish(renames)


def _write_log(folder: str, renames: dict[str, _Rename], temporaries: Temporaries) -> None:
    # Relative paths, so that the swap can be completed after the folder has moved.
    listed = {
        os.path.relpath(target, folder): rename._replace(
            temporary=os.path.basename(rename.temporary)
        )._asdict()
        for target, rename in renames.items()
    }
    path = os.path.join(folder, INTENT_LOG_NAME)
    draft = temporaries.beside(path)
    try:
        with open(draft, "w", encoding="ascii") as log:
            json.dump({"version": _LOG_VERSION, "renames": listed}, log)
            log.flush()
            os.fsync(log.fileno())
        _create_from(draft, path)
    except FileExistsError:
        raise WriteError(
            folder,
            f"another write is replacing shards here; try again, or if it was killed, {_recover_hint(folder)}",
        ) from None
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
    sync_folder(folder)


def _create_from(draft: str, path: str) -> None:
    """Gives a file a new name, and raises if that exists. Uses a hard link, which is atomic across NFS clients."""
    try:
        os.link(draft, path)
    except OSError:
        if os.path.lexists(path):
            raise FileExistsError(path) from None
        os.replace(draft, path)  # a file system without hard links has only the locks


def _read_log(folder: str) -> dict[str, _Rename] | None:
    path = os.path.join(folder, INTENT_LOG_NAME)
    if not os.path.exists(path):
        return None
    try:
        with open(path, encoding="ascii") as file:
            log = json.load(file)
        renames = {}
        for target, entry in log["renames"].items():
            target, temporary = os.path.normpath(os.path.join(folder, target)), entry["temporary"]
            if log["version"] != _LOG_VERSION or os.sep in temporary or not temporary.endswith(SUFFIX):
                raise ValueError(temporary)
            renames[target] = _Rename(
                os.path.join(os.path.dirname(target), temporary), entry["old"], entry["new"]
            )
    except FileNotFoundError:  # its writer has just finished
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DumpError(
            path,
            "cannot read this log of an interrupted gradtool write: it is damaged or from a newer gradtool; "
            "the files in this folder may be a mix of old and new",
        ) from error
    return renames


def _first_changed(renames: dict[str, _Rename]) -> str | None:
    """The first target that something other than this swap has changed since the intent log was written, or None."""
    for target, (temporary, old, new) in renames.items():
        # In this order, a rename by another process between the two calls is no change.
        if (_size_and_mtime(temporary), _size_and_mtime(target)) not in ((new, old), (new, new), (None, new)):
            return target
    return None


def _finish(renames: dict[str, _Rename]) -> None:
    """Does the renames that remain, and removes the intent logs."""
    folders = sorted({os.path.dirname(target) for target in renames})
    for target, (temporary, _, new) in renames.items():
        try:
            os.replace(temporary, target)
        except OSError as error:
            if os.path.lexists(temporary) or _size_and_mtime(target) != new:
                raise WriteError(
                    target, f"could not be replaced ({os_cause(error)}); {_recover_hint(folders[0])}"
                ) from error
    for folder in folders:
        sync_folder(folder)
    _remove_logs(renames)


def _folders_with_log(renames: dict[str, _Rename]) -> set[str]:
    """The folders that hold this swap's intent log, and not another writer's."""
    return {folder for folder in set(map(os.path.dirname, renames)) if _read_log(folder) == renames}


def _remove_logs(renames: dict[str, _Rename]) -> None:
    for folder in _folders_with_log(renames):
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, INTENT_LOG_NAME))
        sync_folder(folder)


def _recover_hint(folder: str) -> str:
    return f"`gradtool recover {shlex.quote(folder)}` completes the write"


def refuse_interrupted_swap(paths: Iterable[str]) -> None:
    """Raises if any of the files is part of a swap that is in progress or was interrupted."""
    real = {os.path.realpath(path) for path in paths if not is_url(path)}
    for folder in {os.path.dirname(path) for path in real}:
        renames = _read_log(folder)
        if renames is None or real.isdisjoint(renames):
            continue
        lock = folder_lock(folder)
        if not lock.acquire():
            raise DumpError(
                folder, f"{lock.holder()} is replacing its shards; try again once it has finished"
            )
        try:
            if _read_log(folder) is not None:
                raise DumpError(
                    folder, f"an interrupted write left old and new shards mixed; {_recover_hint(folder)}"
                )
        finally:
            lock.release()


def complete_swap(folder: str, notify: Callable[[str], object]) -> int:
    """Finishes an interrupted swap in this folder. Returns the number of files in it, or 0 if there is none."""
    folder = os.path.realpath(folder)
    while renames := _read_log(folder):
        folders = {os.path.dirname(target) for target in renames}
        with holding_swap_locks(folders, notify), _signals_deferred():
            if _read_log(folder) != renames:  # its writer was alive, and has finished
                continue
            if _folders_with_log(renames) != folders and all(
                _size_and_mtime(path) == old for path, (_, old, _) in renames.items()
            ):
                # Killed before every folder had its log. Nothing was renamed, and new files may be gone: roll back.
                _remove_logs(renames)
                return 0
            if changed := _first_changed(renames):
                raise DumpError(
                    changed,
                    "the interrupted write cannot be completed, as this file or its replacement has changed since; "
                    f"restore all the shards from a copy, and then remove {INTENT_LOG_NAME}",
                )
            _finish(renames)
            return len(renames)
    return 0


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Delays Ctrl-C, SIGTERM and SIGHUP until the block ends, so that they cannot split the renames."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    previous = [signal.signal(number, lambda number, _: caught.append(number)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])
