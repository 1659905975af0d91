"""Writes a report or an HTML page to a file, without overwriting the user's own files.

An earlier report may be replaced. A table or CSV cannot be recognised by its content, so the cache keeps a checksum
of each report that gradtool writes.
"""

from __future__ import annotations

import hashlib
import os
import re
from contextlib import suppress

from gradtool.errors import WriteError
from gradtool.inventory.file_names import is_journal
from gradtool.storage.cache_folder import cache_folder, trim_cache
from gradtool.storage.files import reading
from gradtool.storage.writer import refuse_url, write_file

_START_BYTES = 4096
# Matches the first key of each command's JSON.
_JSON_REPORT = re.compile(rb'\{"schema": [0-9]+, "(dumps|a|steps?|verdict|runs)": ')


def refuse_data_file(path: str) -> None:
    """Refuses a path that holds a dump, a journal or other binary data. Not even --force overrides this."""
    refuse_url(path)
    if os.path.isfile(path):
        if (
            b"\0" in _read(path, _START_BYTES)
            or path.endswith((".safetensors", ".index.json"))
            or is_journal(path)
        ):
            raise WriteError(path, "holds data, not an earlier report; name another file")
    elif not os.path.isdir(os.path.dirname(path) or "."):
        raise WriteError(path, "its folder does not exist")


def save_report(path: str, text: str, *, force: bool) -> None:
    """Writes the text. Without `force`, it replaces only an empty file or an unchanged earlier report."""
    data = text.encode(errors="backslashreplace")
    if os.path.isfile(path) and not force and not _is_report(path, data):
        raise WriteError(path, "exists, and is not an unchanged gradtool report; pass --force to replace it")
    write_file(path, data, overwrite=True)
    if os.path.isfile(path):
        with suppress(OSError):  # without the checksum, the next different report needs --force
            os.makedirs(cache_folder("reports"), mode=0o700, exist_ok=True)
            with open(_checksum_path(path), "wb") as record:
                record.write(hashlib.sha256(data).digest())
        trim_cache()


def _is_report(path: str, new: bytes) -> bool:
    old = _read(path)
    if old in (b"", new) or _JSON_REPORT.match(old):
        return True
    with suppress(OSError), open(_checksum_path(path), "rb") as record:
        return record.read() == hashlib.sha256(old).digest()
    return False


def _checksum_path(path: str) -> str:
    name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:32]
    return os.path.join(cache_folder("reports"), name)


def _read(path: str, most: int = -1) -> bytes:
    with reading(path), open(path, "rb") as file:
        return file.read(most)
