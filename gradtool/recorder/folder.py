"""Locks the folder that a recorder writes to, and keeps room on its disk for the script's checkpoints."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from weakref import WeakValueDictionary

from gradtool.errors import os_cause
from gradtool.inventory.file_names import APART, BATCHES, journal_name
from gradtool.recorder.ranks import RankSync, Timeouts
from gradtool.recorder.warn_once import WarnOnce
from gradtool.storage.locks import Lock
from gradtool.storage.temporaries import clear_abandoned

# A dump or a batch must leave this much free. A script often writes a new checkpoint before it removes the old one,
# and may save more than the recorder can see.
_CHECKPOINTS, _SPARE_BYTES = 2, 256 << 20
_JOURNAL_SPARE_BYTES = 64 << 10  # the journal must leave this much free, plus one checkpoint

# The folders that this process has locked, by the lock's path.
_holders: WeakValueDictionary[str, OutputFolder] = WeakValueDictionary()
os.register_at_fork(after_in_child=_holders.clear)


class OutputFolder:
    """The requested folder, or a new subfolder if another live recorder has locked it. All ranks follow rank 0."""

    def __init__(self, requested: str, ranks: RankSync, warn: WarnOnce, checkpoint_bytes: int) -> None:
        self._requested, self._ranks, self._warn, self._checkpoint_bytes = (
            requested,
            ranks,
            warn,
            checkpoint_bytes,
        )
        self._path: str | None = None
        self._lock: Lock | None = None
        self._is_displaced = False  # a later recorder of this process has taken the lock
        self.make_room: Callable[[], bool] = lambda: False  # deletes a dump, or returns False

    @property
    def path(self) -> str:
        return self.claim()

    @property
    def is_claimed(self) -> bool:
        return self._path is not None and not self._is_displaced

    def claim(self) -> str:
        """Chooses the folder, and locks the journal if this rank writes one. Later calls only return the path."""
        if self._path is None or self._is_displaced:
            is_first_rank = self._ranks.rank == 0
            if self._path is None:
                self._path = (
                    self._requested
                    if is_first_rank
                    else self._ranks.decide("folder", self._requested, Timeouts.brief)
                )
            while self._ranks.rank_group.is_first and (holder := self._lock_journal(self._path)):
                taken, name = self._path, f"{APART}{_unique_name(os.getpid())}"
                self._path = os.path.join(self._requested, name) if taken == self._requested else f"{taken}+"
                self._warn(f"{holder} is recording to {taken}, so this run is recorded in {self._path}")
            if is_first_rank:
                self._ranks.decide("folder", self._path)
        return self._path

    def _lock_journal(self, folder: str) -> str | None:
        """Locks this rank's journal. If another recorder holds it, returns a description of that recorder."""
        if self._is_displaced:
            self._is_displaced = False
            return "a later recorder of this process"
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError:  # the first write reports the error
            return None
        lock = Lock(os.path.join(os.path.realpath(folder), journal_name(self._ranks.rank or None)))
        # Take over from a recorder that this process never closed, as when a notebook's cell is run again.
        if (earlier := _holders.get(lock.path)) and earlier._lock:
            earlier._lock.release()
            earlier._lock, earlier._is_displaced = None, True
        if not lock.acquire(self._warn):
            return lock.holder()
        self._lock, _holders[lock.path] = lock, self
        _clear_leftovers(folder)
        return None

    def release(self) -> None:
        if self._lock:
            self._lock.release()
        self._lock = None

    def has_room(self, nbytes: int, *, is_journal: bool = False) -> bool:
        """Whether `nbytes` can be written and still leave room for the script's checkpoints. Warns if not."""
        checkpoint = self._checkpoint_bytes
        spare = checkpoint + _JOURNAL_SPARE_BYTES if is_journal else _CHECKPOINTS * checkpoint + _SPARE_BYTES
        with suppress(OSError):  # the write that follows reports the error
            while (free := shutil.disk_usage(self.path).free) < nbytes + spare:
                if not (is_journal and self.make_room()):
                    self._warn(
                        f"only {free / 1e6:,.1f} MB are free in {self.path}, so gradtool skips dumps and batches, "
                        "and if necessary journal lines, to keep room for the script's checkpoints",
                        kind="disk",
                    )
                    return False
        return True

    @contextmanager
    def writing(self) -> Iterator[str]:
        """Yields the folder's path, and turns an error in the block into a warning."""
        if not os.path.isdir(self.path):
            with suppress(OSError):  # the write that follows reports the error
                os.makedirs(self.path, exist_ok=True)
        with self._warn.on_errors():
            try:
                yield self.path
            except OSError as error:
                self._warn(f"could not write to {self.path}: {os_cause(error)}")


def _clear_leftovers(folder: str) -> None:
    """Removes the temporary files that a killed recorder left."""
    clear_abandoned(folder)
    with suppress(OSError):
        for entry in os.scandir(folder):
            is_ours = entry.name == BATCHES or entry.name.startswith("step_")
            if is_ours and entry.is_dir(follow_symlinks=False) and clear_abandoned(entry.path):
                with suppress(OSError):  # an empty step folder would be reported as a lost dump
                    os.rmdir(entry.path)


@cache
def _unique_name(pid: int) -> str:
    """A timestamp with a random suffix. It is cached by process id, so that a forked child gets a new one."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
