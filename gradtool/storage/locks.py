"""Exclusive file locks, which the kernel releases when their holder dies.

A lock is held on a hidden file beside its target. The holder removes that file on release; after kill -9, the next
holder does.
"""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from gradtool.errors import os_cause

LOCK_SUFFIX = ".gradtool-lock"
_F_OFD_SETLK = 37  # Linux's number, which Pythons built on old headers do not export
_POLL_SECONDS = 0.05

# The release function of each held lock, by its descriptor.
_releasers: dict[int, Callable[[], object]] = {}
_fork_guard = threading.RLock()


class Lock:
    """An exclusive lock on `target`, which need not exist, though its folder must.

    Two Locks on one target exclude each other even within a process. A lock is released by `release`, by garbage
    collection, or when the process ends. A forked child never inherits it.
    """

    def __init__(self, target: str) -> None:
        folder, name = os.path.split(os.path.abspath(target))
        self.path = os.path.join(folder, f".{name}{LOCK_SUFFIX}")
        self._release: weakref.finalize[[str, int, int], Lock] | None = None

    @property
    def is_held(self) -> bool:
        """Whether this object holds the lock. Always False on a file system without locks."""
        return self._release is not None and self._release.alive

    def acquire(self, notify: Callable[[str], object] = lambda _: None) -> bool:
        """Tries to take the lock. Returns False only if someone else holds it.

        On a file system without locks, warns and returns True.
        """
        try:
            while not self.is_held:
                if not self._attempt():
                    return False
        except OSError as error:
            folder = os.path.dirname(self.path)
            notify(f"{folder}: cannot be locked ({os_cause(error)}), so a second writer would go unnoticed")
        return True

    def wait(self, notify: Callable[[str], object]) -> None:
        """Blocks until the lock is acquired. After a second, tells the user which process holds it."""
        polls = 0
        while not self.acquire(notify):
            if (polls := polls + 1) == round(1 / _POLL_SECONDS):
                notify(f"{os.path.dirname(self.path)}: waiting for {self.holder()}, which is writing there")
            time.sleep(_POLL_SECONDS)

    def holder(self) -> str:
        """Describes the lock's holder for a message, such as "process 4711 on node3"."""
        with suppress(OSError), open(self.path, encoding="utf-8", errors="replace") as file:
            if (line := file.readline(200).strip()) and line.isprintable():
                return line
        return "another process"

    def release(self) -> None:
        if self._release is not None:
            self._release()

    def _attempt(self) -> bool:
        """Tries once. Returns False if someone else holds the lock.

        True without `is_held` means that the previous holder has just removed the lock file, so try again.
        """
        with _fork_guard:
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                is_free = _try_lock(descriptor)
                is_acquired = is_free and _is_same_file(self.path, descriptor)
            except OSError:
                with suppress(OSError):
                    if not os.stat(self.path).st_size:  # if it names a holder, locks work for that process
                        os.unlink(self.path)
                os.close(descriptor)
                raise
            if not is_acquired:
                os.close(descriptor)
                return is_free
            self._release = _releasers[descriptor] = weakref.finalize(
                self, _release, self.path, descriptor, os.getpid()
            )
        with suppress(OSError):  # so that another user can take over after a kill
            os.fchmod(descriptor, 0o666)
        with suppress(OSError):  # on a full disk the lock still works, but names no holder
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {os.uname().nodename}\n".encode())
        return True


def _try_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "linux":
            # An open file description lock. More network file systems share it between nodes than flock, and
            # unlike lockf it survives the process opening the file again. The zeros lock the whole file.
            fcntl.fcntl(descriptor, _F_OFD_SETLK, struct.pack("h30x", fcntl.F_WRLCK))
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        if error.errno != errno.ESTALE:  # on NFS, the file was removed; `_is_same_file` detects that
            raise
    return True


def _is_same_file(path: str, descriptor: int) -> bool:
    """Whether `path` still names the file that the descriptor has open."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        raise


def _release(path: str, descriptor: int, owner: int) -> None:
    with _fork_guard:
        del _releasers[descriptor]
        # Unlink before closing, or another process could lock a file that is about to be removed.
        with suppress(OSError):
            if os.getpid() == owner and _is_same_file(path, descriptor):
                os.unlink(path)
        with suppress(OSError):
            os.close(descriptor)


def _drop_in_child() -> None:
    """Closes inherited lock descriptors. Otherwise DataLoader workers would keep a killed parent's locks."""
    global _fork_guard
    _fork_guard = threading.RLock()
    for release in list(_releasers.values()):
        release()


os.register_at_fork(
    before=lambda: _fork_guard.acquire(),
    after_in_parent=lambda: _fork_guard.release(),
    after_in_child=_drop_in_child,
)
