"""Atomic writes: write a temporary file beside the target, fsync it, and rename it over the target."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import TracebackType

from gradtool.errors import WriteError, os_cause
from gradtool.storage.swap import holding_swap_locks, planned_renames, rename_together, sync_folder
from gradtool.storage.temporaries import Temporaries
from gradtool.storage.urls import is_url

STDOUT = "-"
_FLUSH_BYTES = 32 << 20


@contextmanager
def writing(path: str) -> Iterator[None]:
    """Converts an OSError raised while writing `path` into a WriteError. BrokenPipeError passes through."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise WriteError(path, f"could not be written: {os_cause(error)}") from error


def is_stream(path: str) -> bool:
    """Whether the path is standard output, a pipe or a device, which are written directly and in order."""
    return is_stdout(path) or (os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path))


def is_stdout(path: str | None) -> bool:
    return path in (STDOUT, "/dev/stdout", "/dev/fd/1")


def refuse_url(path: str) -> None:
    if is_url(path):
        raise WriteError(path, "is a URL, and gradtool writes only local files; upload the result yourself")


def refuse_existing(path: str) -> None:
    refuse_url(path)
    if os.path.lexists(path) and not is_stream(path):
        raise WriteError(path, "exists; pass --force to replace it")


class Output:
    """An open output. A file takes writes from any thread at any offset; a stream only from one, in order."""

    def __init__(self, path: str, descriptor: int, sequential: bool) -> None:
        self.path, self.descriptor, self.sequential = path, descriptor, sequential

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        rest, at = memoryview(data), offset
        with writing(self.path):
            while rest:
                done = (
                    os.write(self.descriptor, rest)
                    if self.sequential
                    else os.pwrite(self.descriptor, rest, at)
                )
                rest, at = rest[done:], at + done
            window = at // _FLUSH_BYTES
            if (
                not self.sequential
                and window > max(offset // _FLUSH_BYTES, 1)
                and hasattr(os, "posix_fadvise")
            ):
                # Starts writeback of earlier data now, so that the final fsync has less to wait for.
                os.posix_fadvise(
                    self.descriptor, (window - 2) * _FLUSH_BYTES, _FLUSH_BYTES, os.POSIX_FADV_DONTNEED
                )


class Transaction:
    """New files that replace their targets together on `commit`. Without a commit, they are all removed."""

    def __init__(self, *, overwrite: bool) -> None:
        self._overwrite = overwrite
        self._staged: dict[str, str] = {}  # each target's temporary file
        self._temporaries = Temporaries()
        self._made_folders: list[str] = []

    def __enter__(self) -> Transaction:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        for temporary in self._staged.values():
            with suppress(OSError):
                os.unlink(temporary)
        self._temporaries.release()
        for folder in reversed(self._made_folders):
            with suppress(OSError):
                os.rmdir(folder)

    def make_folder(self, folder: str) -> None:
        folder = os.path.abspath(folder)
        if not os.path.isdir(folder):
            self.make_folder(os.path.dirname(folder))
            with writing(folder):
                self._made_folders.append(folder)
                os.makedirs(folder, exist_ok=True)
                sync_folder(os.path.dirname(folder))

    @contextmanager
    def create(self, path: str, *, mode_of: str | None = None, private: bool = False) -> Iterator[Output]:
        """Opens a temporary file that will replace `path` on commit, or opens `path` itself if it is a stream.

        The file gets the mode of the file that it replaces, else that of `mode_of`, else the default mode. A
        `private` file has mode 0600 from the start.
        """
        refuse_url(path)
        if is_stream(path):
            with writing(path):
                descriptor = os.dup(1) if is_stdout(path) else os.open(path, os.O_WRONLY)
            try:
                if os.isatty(descriptor):
                    raise WriteError(path, "is a terminal; redirect it, or name a file")
                yield Output(path, descriptor, sequential=True)
            finally:
                os.close(descriptor)
            return
        if os.path.isdir(path) or not os.path.basename(path):
            raise WriteError(path, "names a folder, where a file's name is needed")
        if not self._overwrite:
            refuse_existing(path)
        target = os.path.realpath(path)  # writes through a symlink, and keeps the link
        if target in self._staged:
            raise WriteError(path, "would be written twice, by two files of the same name")
        self._staged[target] = self._temporaries.beside(target)
        mode_source = None if private else target if os.path.exists(target) else mode_of
        with writing(path):
            descriptor = os.open(
                self._staged[target],
                os.O_WRONLY | os.O_CREAT | os.O_EXCL,
                0o600 if mode_source or private else 0o666,
            )
        try:
            yield Output(path, descriptor, sequential=False)
            with writing(path):
                if mode_source:
                    _copy_mode(mode_source, descriptor, with_owner=mode_source == target)
                os.fsync(descriptor)
        finally:
            with writing(path):
                os.close(descriptor)

    def commit(
        self, check: Callable[[], None] | None = None, notify: Callable[[str], object] = lambda _: None
    ) -> None:
        """Renames the new files over their targets.

        `check` runs first, under the folders' locks, and should raise if an input that is to be replaced has changed.
        """
        needs_locks = check is not None or len(self._staged) > 1  # one rename is atomic by itself
        with holding_swap_locks(map(os.path.dirname, self._staged) if needs_locks else (), notify):
            # The targets' state is noted before the check, so that no change can slip in between the two.
            renames = planned_renames(self._staged)
            if check:
                check()
            for target in () if self._overwrite else self._staged:
                refuse_existing(target)  # it may have appeared during the write
            if self._staged:
                with writing(next(iter(self._staged))):
                    rename_together(renames, self._temporaries, on_commit=self._staged.clear)
        self._made_folders.clear()


def _copy_mode(mode_source: str, descriptor: int, *, with_owner: bool) -> None:
    status = os.stat(mode_source)
    # Some file systems have no owners or modes, and only root may change a file's owner.
    for owner in (-1, status.st_uid) if with_owner else ():
        with suppress(OSError):
            os.fchown(descriptor, owner, status.st_gid)
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode))


def write_file(path: str, data: bytes, *, overwrite: bool) -> None:
    with Transaction(overwrite=overwrite) as transaction:
        with transaction.create(path) as output:
            output.write_at(0, data)
        transaction.commit()
