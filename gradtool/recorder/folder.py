"""The folder that a recorder writes to, and the room that it leaves on that disk."""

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
from gradtool.recorder.ranks import Patience, RankSync
from gradtool.recorder.warn_once import WarnOnce
from gradtool.storage.locks import Lock
from gradtool.storage.temporaries import clear_abandoned

# What a dump or a batch must leave free. A script often writes a new checkpoint before it removes the old one,
# and may put more in it than the recorder can see.
_CHECKPOINTS, _SPARE_BYTES = 2, 256 << 20
_JOURNAL_SPARE_BYTES = 64 << 10  # beside one checkpoint

# This process's folders, by the paths of their locks.
_holders: WeakValueDictionary[str, OutputFolder] = WeakValueDictionary()
os.register_at_fork(after_in_child=_holders.clear)


class OutputFolder:
    """The one that was asked for, or a subfolder if another live recorder has that. A job's ranks follow rank 0."""

    def __init__(self, asked: str, ranks: RankSync, warn: WarnOnce, checkpoint_bytes: int) -> None:
        self._asked, self._ranks, self._warn, self._checkpoint_bytes = asked, ranks, warn, checkpoint_bytes
        self._path: str | None = None
        self._lock: Lock | None = None
        self._is_displaced = False
        self.make_room: Callable[[], bool] = lambda: False  # deletes a file, if one can be spared

    @property
    def path(self) -> str:
        return self.claim()

    @property
    def is_claimed(self) -> bool:
        return self._path is not None and not self._is_displaced

    def claim(self) -> str:
        """Settles on the folder, and locks the journal if this rank writes one. Does nothing the second time."""
        if self._path is None or self._is_displaced:
            is_first_rank = self._ranks.rank == 0
            if self._path is None:
                self._path = (
                    self._asked
                    if is_first_rank
                    else self._ranks.decide("folder", self._asked, Patience.brief)
                )
            while self._ranks.team.is_first and (rival := self._lock_journal(self._path)):
                taken, name = self._path, f"{APART}{_process_name(os.getpid())}"
                self._path = os.path.join(self._asked, name) if taken == self._asked else f"{taken}+"
                self._warn(f"{rival} is recording to {taken}, so this run is recorded in {self._path}")
            if is_first_rank:
                self._ranks.decide("folder", self._path)
        return self._path

    def _lock_journal(self, folder: str) -> str | None:
        """Returns who has it, if that is another recorder."""
        if self._is_displaced:
            self._is_displaced = False
            return "a later recorder of this process"
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError:  # the first write says why
            return None
        lock = Lock(os.path.join(os.path.realpath(folder), journal_name(self._ranks.rank or None)))
        # A new recorder takes over from one that this process has not closed, as a notebook's cell does.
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
        """Whether that much can be written and the script's next checkpoint still fit. It warns if not."""
        checkpoint = self._checkpoint_bytes
        spare = checkpoint + _JOURNAL_SPARE_BYTES if is_journal else _CHECKPOINTS * checkpoint + _SPARE_BYTES
        with suppress(OSError):  # the write fails next, and says why
            while (free := shutil.disk_usage(self.path).free) < nbytes + spare:
                if not (is_journal and self.make_room()):
                    self._warn(
                        f"only {free / 1e6:,.1f} MB are free in {self.path}, so gradtool leaves out dumps and batches, "
                        "and if need be the journal, to keep room for the script's checkpoints",
                        kind="disk",
                    )
                    return False
        return True

    @contextmanager
    def writing(self) -> Iterator[str]:
        """Gives the path. A write that fails within it warns."""
        if not os.path.isdir(self.path):
            with suppress(OSError):  # the write fails next, and says why
                os.makedirs(self.path, exist_ok=True)
        with self._warn.on_errors():
            try:
                yield self.path
            except OSError as error:
                self._warn(f"could not write to {self.path}: {os_cause(error)}")


def _clear_leftovers(folder: str) -> None:
    clear_abandoned(folder)
    with suppress(OSError):
        for entry in os.scandir(folder):
            is_ours = entry.name == BATCHES or entry.name.startswith("step_")
            if is_ours and entry.is_dir(follow_symlinks=False) and clear_abandoned(entry.path):
                with suppress(OSError):  # an empty one would read as a lost step
                    os.rmdir(entry.path)


@cache
def _process_name(process: int) -> str:
    """A forked child gets its own."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
