"""Looks up single steps in the journal of earlier attempts, without reading the rest."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass, field
from mmap import ACCESS_READ, mmap
from typing import Any

Line = dict[str, Any]
_STEP = b'\n{"step":'


@dataclass(frozen=True)
class EarlierSteps:
    """Searches the part of a journal that was written before this attempt began."""

    path: str
    size: int  # the file's size when this attempt began
    is_of_this_process: bool = False
    _found: dict[bytes, Line | None] = field(default_factory=dict)  # caches the searches

    def line_with(self, key: str, value: str) -> Line | None:
        """The latest step line in which the key has this string value."""
        return self._line(f'"{key}":"{value}"'.encode())

    def lines(self, first: int, count: int) -> list[Line]:
        """The latest line of each of `count` steps from `first`, up to the first step that is missing."""
        found: list[Line] = []
        while len(found) < count and (line := self._line(b"%s%d," % (_STEP, first + len(found)))):
            found.append(line)
        return found

    @property
    def first_step(self) -> int | None:
        line = self._search(_STEP, is_first=True)
        return line["step"] if line else None

    def _line(self, part: bytes) -> Line | None:
        if part not in self._found:
            self._found[part] = self._search(part)
        return self._found[part]

    def _search(self, part: bytes, *, is_first: bool = False) -> Line | None:
        with (
            suppress(OSError, ValueError),  # the file is empty, or the line is damaged
            open(self.path, "rb") as file,
            mmap(file.fileno(), 0, access=ACCESS_READ) as text,
        ):
            if (place := (text.find if is_first else text.rfind)(part, 0, self.size)) >= 0:
                text.seek(text.rfind(b"\n", 0, place + 1) + 1)
                line: Line = json.loads(text.readline())
                return line if type(line.get("step")) is int else None
        return None
