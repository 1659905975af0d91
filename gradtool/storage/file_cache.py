"""Caches a run's measurements outside the run's folder. A damaged or outdated cache file is ignored."""

from __future__ import annotations

import marshal
import os
import sys
import zlib
from collections.abc import Sequence
from typing import Any

from gradtool.errors import FileError
from gradtool.storage.cache_folder import cache_folder, mark_used, trim_cache
from gradtool.storage.freshness import files_unchanged
from gradtool.storage.urls import is_url
from gradtool.version import __version__

_LAYOUT_VERSION = 2


class FileCache:
    """The cached results for one set of input paths and settings.

    The cache file holds a checksum, then marshalled tuples, which load fastest. The first item of each entry is the
    fingerprint of the files that were measured; the entry is valid while those files are unchanged.
    """

    def __init__(self, paths: Sequence[str], settings: object) -> None:
        inputs = [
            os.getcwd() if not all(os.path.isabs(path) or is_url(path) for path in paths) else "",
            *paths,
        ]
        self._key = ascii((_LAYOUT_VERSION, __version__, sys.version_info[:2], inputs, settings))
        self._path = os.path.join(cache_folder("steps"), f"{zlib.crc32(self._key.encode()):08x}.bin")
        self._entries: dict[Any, Any] = {}
        self._used: dict[Any, Any] = {}
        self._dirty = False
        try:
            with open(self._path, "rb") as file:
                checksum, body = file.read(4), file.read()
            if int.from_bytes(checksum, "little") == zlib.crc32(body):
                key, entries = marshal.loads(body)
                if key == self._key:
                    self._entries = entries
                    mark_used(self._path)
        except (OSError, ValueError, EOFError, TypeError):
            return

    def get(self, key: object) -> tuple[Any, ...] | None:
        entry: tuple[Any, ...] | None = self._used.get(key) or self._entries.get(key)
        if entry is None or not files_unchanged(entry[0]):
            return None
        self._used[key] = entry
        return entry

    def put(self, key: object, entry: tuple[Any, ...]) -> None:
        self._used[key], self._dirty = entry, True

    def save(self) -> str | None:
        """Writes new entries to disk. Returns the error text if that fails, else None."""
        if not self._dirty:
            return None
        from gradtool.storage.writer import write_file

        self._entries = {
            key: entry
            for key, entry in self._entries.items()
            if key not in self._used and files_unchanged(entry[0])
        }
        body = marshal.dumps((self._key, self._entries | self._used))
        self._dirty = False
        try:
            os.makedirs(os.path.dirname(self._path), mode=0o700, exist_ok=True)
            write_file(self._path, zlib.crc32(body).to_bytes(4, "little") + body, overwrite=True)
        except (OSError, FileError) as error:
            return str(error)
        trim_cache()
        return None
