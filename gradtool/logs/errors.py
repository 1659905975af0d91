"""Refusals that a search of a folder treats differently from a damaged log."""

from __future__ import annotations

from collections.abc import Sequence

from gradtool.errors import DumpError

ONE_AT_A_TIME = "give one run at a time, or use `gradtool compare`"


class NotALog(DumpError):
    """No training figures were found in the file."""


class EmptyLog(NotALog):
    """No fault among other files: a job may die before it writes anything."""


class SeveralRuns(DumpError):
    def __init__(self, path: str, cause: str, runs: Sequence[str] = ()) -> None:
        super().__init__(path, cause)
        self.runs = runs  # the file or folder of each


class MissingColumn(DumpError):
    """The file lacks a name that the user gave."""
