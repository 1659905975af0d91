"""Path operations that work on both local paths and URLs. Failures are OSErrors, as in `os`."""

from __future__ import annotations

import os
import stat
import sys
from typing import BinaryIO, NamedTuple

from gradtool.errors import DumpError
from gradtool.storage.files import STDIN, DiskFile, DumpFile, Pipe, Version, reading, version_of
from gradtool.storage.urls import is_url


class Entry(NamedTuple):
    path: str
    name: str
    is_folder: bool
    is_file: bool
    is_link: bool = False


def version(path: str) -> Version:
    if is_url(path):
        from gradtool.storage import remote

        return remote.status(path).version
    return version_of(os.stat(path))


def _kind(path: str) -> int:
    """The path's `stat.S_IF*` file type, or 0 if it cannot be found."""
    try:
        if not is_url(path):
            return stat.S_IFMT(os.stat(path).st_mode)
        from gradtool.storage import remote

        return stat.S_IFDIR if remote.status(path).is_folder else stat.S_IFREG
    except (OSError, ValueError):
        return 0


def is_folder(path: str) -> bool:
    return _kind(path) == stat.S_IFDIR


def is_file(path: str) -> bool:
    """Whether the path is a regular file, and not a pipe or a folder."""
    return _kind(path) == stat.S_IFREG


def exists(path: str) -> bool:
    return _kind(path) != 0


def entries(folder: str) -> list[Entry]:
    if is_url(folder):
        from gradtool.storage import remote

        found = remote.listing(folder)
        return [
            Entry(os.path.join(folder, name), name, is_subfolder, not is_subfolder)
            for name, is_subfolder in found
        ]
    with os.scandir(folder) as listing:
        return [
            # `DirEntry.is_dir` raises for a symlink loop.
            Entry(item.path, item.name, is_folder(item.path), is_file(item.path), is_link=True)
            if item.is_symlink()
            else Entry(item.path, item.name, item.is_dir(), item.is_file())
            for item in listing
        ]


def names_in(folder: str) -> list[str]:
    return [entry.name for entry in entries(folder)] if is_url(folder) else os.listdir(folder or os.curdir)


def readable_names(folder: str) -> list[str]:
    """The names in a folder, or an empty list if it cannot be listed."""
    try:
        return names_in(folder)
    except OSError:
        return []


def open_file(path: str) -> DumpFile:
    with reading(path):
        if is_url(path):
            from gradtool.storage.remote import RemoteFile

            return RemoteFile(path)
        if path != STDIN:
            status = os.stat(path)
            if stat.S_ISDIR(status.st_mode):
                raise DumpError(path, "is a folder, where a file is needed")
            # A deleted file given as /dev/fd/N has no real path to reopen, so it is read as a pipe.
            if stat.S_ISREG(status.st_mode) and status.st_nlink:
                return DiskFile(path, status)
        return Pipe(path)


def open_stream(path: str) -> BinaryIO:
    if is_url(path):
        from gradtool.storage import remote

        return remote.open_stream(path)
    return open(path, "rb")


def real(path: str) -> str:
    return normal(path) if is_url(path) else os.path.realpath(path)


def absolute(path: str) -> str:
    return normal(path) if is_url(path) else os.path.abspath(path)


def normal(path: str) -> str:
    return path.rstrip("/") if is_url(path) else os.path.normpath(path)


def forget() -> None:
    """Clears the cached listings and versions of URLs, before a live run is read again."""
    if remote := sys.modules.get("gradtool.storage.remote"):
        remote.forget()
