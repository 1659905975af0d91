"""Collects the parts that are missing from a dump: an error, or with --salvage a list of tensors to leave out."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from gradtool.errors import DumpError


class MissingParts:
    def __init__(self, path: str, notify: Callable[[str], None], *, salvage: bool) -> None:
        self._path, self._notify, self._salvage = path, notify, salvage
        self.partial = False
        self.unknown_tensors = False  # whether a file is missing whose tensor names are unknown
        self.tensors: set[str] = set()

    def add(self, cause: str, tensors: Iterable[str] = (), *, unknown_tensors: bool = False) -> None:
        """Raises a DumpError for a missing part. With --salvage, warns instead, and marks its tensors as lost."""
        if not self._salvage:
            raise DumpError(self._path, f"{cause}; --salvage measures the tensors that are intact")
        self._notify(cause)
        self.partial = True
        self.unknown_tensors |= unknown_tensors
        self.tensors.update(tensors)
