"""Names the temporary files of atomic writes, and removes those that killed writers left behind.

Each name contains its writer's id: host, process number and a random part. The writer holds a lock named after that
id while it runs, so a free lock marks the files as abandoned.
"""

from __future__ import annotations

import os
import re
import time
import zlib
from collections import defaultdict
from contextlib import suppress

from gradtool.storage.locks import LOCK_SUFFIX, Lock

SUFFIX = ".gradtool-tmp"
# While a folder has this file, its temporary files are the new shards of an unfinished swap. See swap.py.
INTENT_LOG_NAME = ".gradtool-swap.json"
_OLD_DRAFT = INTENT_LOG_NAME + ".tmp"  # version 0.1.0's temporary name for the intent log
_WRITER_ID = re.compile(
    rf"\.([0-9a-f]{{8}}-[0-9]{{1,9}}-[0-9a-f]+)(?:{re.escape(SUFFIX)}|{re.escape(LOCK_SUFFIX)})$"
)
# Some mounts keep each node's locks to itself, so a free lock does not prove that another node's writer is gone.
_IDLE_SECONDS = 15 * 60


def _host() -> str:
    return f"{zlib.crc32(os.uname().nodename.encode()):08x}"


class Temporaries:
    """Names one writer's temporary files, and holds the locks that protect them until `release`."""

    def __init__(self) -> None:
        self._writer = f"{_host()}-{os.getpid()}-{os.urandom(4).hex()}"
        self._locks: dict[str, Lock] = {}
        self._count = 0

    def beside(self, target: str) -> str:
        """A temporary path in the target's folder, hidden and with a suffix that no dump has.

        The first call for a folder also removes the abandoned temporary files there.
        """
        folder, name = os.path.split(target)
        if folder not in self._locks:
            clear_abandoned(folder)
            self._locks[folder] = Lock(os.path.join(folder, self._writer))
            while not self._locks[folder].acquire():  # another process's cleanup holds it briefly
                time.sleep(0.001)
        self._count += 1
        return os.path.join(folder, f".{name[:40]}.{self._count}.{self._writer}{SUFFIX}")

    def release(self) -> None:
        for lock in self._locks.values():
            lock.release()


def clear_abandoned(folder: str) -> int:
    """Removes the temporary files that killed writers left in this folder. Returns their number.

    Never raises, and skips subfolders. Keeps a live writer's files, and those that an interrupted swap still needs.
    """
    by_writer: dict[str, list[str]] = defaultdict(list)
    with suppress(OSError):
        for name in os.listdir(folder or os.curdir):
            if name.startswith(".") and (match := _WRITER_ID.search(name)):
                by_writer[match[1]].append(os.path.join(folder, name))
    removed = _remove([os.path.join(folder, _OLD_DRAFT)])
    for writer, paths in by_writer.items():
        lock = Lock(os.path.join(folder, writer))
        try:
            if _is_writer_dead(writer, lock, paths) and not os.path.lexists(
                os.path.join(folder, INTENT_LOG_NAME)
            ):
                removed += _remove([path for path in paths if path.endswith(SUFFIX)])
        finally:
            lock.release()
    return removed


def _is_writer_dead(writer: str, lock: Lock, paths: list[str]) -> bool:
    host, process, _ = writer.split("-")
    if host != _host() and not _is_idle(paths):
        return False
    if os.path.lexists(lock.path) and not lock.acquire():
        return False
    # Checks the process number only if there are no locks: it can be reused, or belong to another container.
    return lock.is_held or host != _host() or not _is_running(int(process))


def _is_idle(paths: list[str]) -> bool:
    try:
        return time.time() - max(os.stat(path).st_mtime for path in paths) > _IDLE_SECONDS
    except OSError:
        return False


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)  # signal 0 only checks that the process exists
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _remove(paths: list[str]) -> int:
    removed = 0
    for path in paths:
        with suppress(OSError):
            os.unlink(path)
            removed += 1
    return removed
