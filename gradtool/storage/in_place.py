"""Locks a dump for in-place writing, and cleans up after writers that were killed."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from gradtool.errors import WriteError
from gradtool.names import counted
from gradtool.storage.locks import LOCK_SUFFIX, Lock
from gradtool.storage.stores import readable_names
from gradtool.storage.swap import complete_swap, folder_lock
from gradtool.storage.temporaries import clear_abandoned
from gradtool.storage.urls import is_url

_IN_PLACE = ".in-place"


@contextmanager
def holding_in_place_lock(
    paths: Iterable[str], notify: Callable[[str], object], *, needs_lock: bool
) -> Iterator[None]:
    """Holds the in-place lock of the dump with these files, waiting for any other writer of that dump.

    Other dumps in the folder are not blocked. Writers whose sets of files only overlap may run together: the later
    one finds at commit that its input has changed, and writes nothing. That check is also the only guard on a mount
    that does not share locks between nodes.
    """
    files = sorted(os.path.realpath(path) for path in paths if not is_url(path) and os.path.isfile(path))
    if not files:
        yield
        return
    folder, name = os.path.split(files[0])
    lock = Lock(os.path.join(folder, f"{zlib.crc32(os.fsencode(name)):08x}" + _IN_PLACE))
    try:
        lock.wait(notify)
        if needs_lock and not lock.is_held:
            raise WriteError(
                folder,
                "cannot be locked, so two writers could mix up the shards; "
                "use -o, or pass --force if nothing else writes here",
            )
        for folder in sorted(set(map(os.path.dirname, files))):
            completed, removed = recover_folder(folder, notify)
            if completed:
                notify(f"{folder}: completed an interrupted write first")
            if removed:
                notify(f"{folder}: removed {counted(removed, 'temporary file')} that a killed write left")
        yield
    finally:
        lock.release()


def recover_folder(folder: str, notify: Callable[[str], object]) -> tuple[int, int]:
    """Completes an interrupted swap, and removes the locks and temporary files of killed writers.

    Returns the number of files in the completed swap, and the number of temporary files removed.
    """
    completed = complete_swap(folder, notify)
    # Leaves journal locks alone: a recorder that found its lock taken would assume a second run and go elsewhere.
    names = [name for name in readable_names(folder) if name.endswith(_IN_PLACE + LOCK_SUFFIX)]
    locks = [Lock(os.path.join(folder, name[1:].removesuffix(LOCK_SUFFIX))) for name in names]
    for lock in (*locks, folder_lock(folder)):
        if os.path.lexists(lock.path):
            lock.acquire()
            lock.release()
    return completed, clear_abandoned(folder)
