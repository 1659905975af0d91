"""The errors that a folder search handles differently from a damaged log."""

from __future__ import annotations

from collections.abc import Sequence

from gradtool.errors import DumpError

ONE_AT_A_TIME = "give one run at a time, or use `gradtool compare`"


class NotALog(DumpError):
    """The file has no training metrics."""


class EmptyLog(NotALog):
    """The file is empty. Beside other files that is no error, since a job may die before it prints anything."""


class UnparsedLog(NotALog):
    """The file is binary, or too damaged to show any metrics. That is an error only if it is named like a log."""


class SeveralRuns(DumpError):
    """The input holds more than one run."""

    def __init__(self, path: str, cause: str, runs: Sequence[str] = ()) -> None:
        super().__init__(path, cause)
        self.runs = runs  # the file or folder of each


class MissingColumn(DumpError):
    """The log lacks a column that the user named."""


class AmbiguousColumn(DumpError):
    """The log can be read only if the user names a column."""
