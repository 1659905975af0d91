"""What readers ask of a path, whether it is on disk or a URL. Failures are OSErrors, as from `os`."""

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
    """A regular one, which can be read twice."""
    return _kind(path) == stat.S_IFREG


def exists(path: str) -> bool:
    return _kind(path) != 0


def entries(folder: str) -> list[Entry]:
    if is_url(folder):
        from gradtool.storage import remote

        found = remote.listing(folder)
        return [Entry(os.path.join(folder, name), name, is_below, not is_below) for name, is_below in found]
    with os.scandir(folder) as listing:
        return [
            # `is_dir` raises for a link that leads to itself.
            Entry(one.path, one.name, is_folder(one.path), is_file(one.path), is_link=True)
            if one.is_symlink()
            else Entry(one.path, one.name, one.is_dir(), one.is_file())
            for one in listing
        ]


def names_in(folder: str) -> list[str]:
    return [entry.name for entry in entries(folder)] if is_url(folder) else os.listdir(folder or os.curdir)


def readable_names(folder: str) -> list[str]:
    """Nothing, if it cannot be listed."""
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
            # A deleted file can still be named as /dev/fd/N, but only opened that way.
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
    """Drops what is remembered of remote folders, before a live run is looked at again."""
    if remote := sys.modules.get("gradtool.storage.remote"):
        remote.forget()
