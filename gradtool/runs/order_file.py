"""Reads the file given to --order: tensor names or prefixes in forward order."""

from __future__ import annotations

import json

from gradtool.errors import DumpError
from gradtool.formats import limits
from gradtool.storage.files import reading
from gradtool.storage.stores import open_stream


def read_order(path: str) -> list[str]:
    """The names in a text file with one on each line, or in a JSON list."""
    with reading(path), open_stream(path) as file:
        raw = file.read(limits.INDEX_BYTES)
    try:
        text = raw.decode(json.detect_encoding(raw)).strip()
        lines = json.loads(text) if text.startswith("[") else text.splitlines()
        names = [line.strip() for line in lines]
    except (ValueError, AttributeError, RecursionError) as error:
        raise DumpError(path, "must hold one tensor name on each line, or a JSON list of names") from error
    names = [name for name in names if name and not name.startswith("#")]
    if not names:
        raise DumpError(path, "holds no names")
    return names
