"""File fingerprints, which show whether files have changed since they were measured."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence

from gradtool.storage.files import DumpFile
from gradtool.storage.stores import version
from gradtool.storage.urls import is_url

# Each file's path, followed by its `Version`.
Fingerprint = tuple[tuple[str, int, int, int, int], ...]


def fingerprint(paths: Iterable[str]) -> Fingerprint | None:
    """The files' current fingerprint, or None if any file is missing."""
    try:
        return tuple((path, *version(path)) for path in paths)
    except OSError:
        return None


def last_modified(paths: Iterable[str]) -> float:
    """The newest mtime of the files, in seconds. 0 if any is missing or is standard input."""
    return max((modified / 1e9 for *_, modified, _ in fingerprint(paths) or ()), default=0.0)


def fingerprint_as_opened(files: Sequence[DumpFile]) -> Fingerprint | None:
    """The files' fingerprint at the time they were opened. None if any is a pipe."""
    known = tuple((file.path, *file.version) for file in files if file.version)
    return known if len(known) == len(files) else None


def portable_fingerprint(files: Fingerprint) -> list[tuple[str, int, int, int]]:
    """The fields that all cluster nodes agree on. A FUSE mount may invent inode numbers and ctimes."""
    return [
        (path, identity if is_url(path) else 0, size, modified) for path, identity, size, modified, _ in files
    ]


def is_settled(files: Fingerprint, opened_ns: int) -> bool:
    """Whether the files are old enough that any later write will change their fingerprint.

    A write within the same tick of the file system's clock would leave the timestamps as they are.
    """
    return all(abs(opened_ns - changed) > (2e9 if changed % 10**9 == 0 else 2e7) for *_, changed in files)


def paths_in(files: Fingerprint) -> list[str]:
    return [path for path, *_ in files]


def files_unchanged(files: Fingerprint) -> bool:
    """Whether the files still have this fingerprint."""
    return fingerprint(paths_in(files)) == files


def seconds_unchanged(files: Fingerprint) -> float:
    return time.time() - max((changed for *_, changed in files), default=0) / 1e9
