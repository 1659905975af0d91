"""Finds the error or NaN warning that ended a job in its printed output.

Many scripts raise at a NaN before they print its row, so the numbers alone look healthy.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from gradtool.logs.columns import GRAD_NORM, LOSS
from gradtool.logs.table import Table
from gradtool.names import shortened
from gradtool.storage.urls import hide_secrets

_PREFIX = r"^\W*(?:\[?rank\d+\]?:? *|\d+: +)?"
_ERROR = (
    rf"{_PREFIX}(?:[\w.]*(?:Error|Exception)(?::|$)|Killed$)"
    r"|out of memory\b|oom[-_]kill|Segmentation fault|Bus error"
)
_STOPPED = rf"{_PREFIX}KeyboardInterrupt|\*\*\* (?:JOB|STEP) .* CANCELLED"
_NONFINITE = r"(?i:\b(?:nans?|inf|infinite|non-?finite|not finite)\b|loss scale already at minimum)"
_GIVING_UP = (
    r"(?i:\b(?:stop(?:ping|ped)?|abort(?:ing|ed)?|exit(?:ing)?|terminat(?:ing|ed)|halting|quitting)\b)"
)
# A cheap filter, since every distinct line is tested.
_ENDING_HINT = re.compile(
    r"Error|Exception|Interrupt|Killed|CANCELLED|fault|error|memory|kill|(?i:stop|abort|exit|termin|halt|quit)"
)
_SUBJECT, _BAD = r"(loss|grad)(?:ient)?s?(?:[ _]norm)?", r"(?:nan|inf|infinite|non-?finite|not finite)s?\b"
_WARNING = re.compile(
    rf"\b{_SUBJECT} (?:is|was|are|became|went|has|contains?) {_BAD}"
    rf"|^(?=.*(?:warn|detect|found|skip|encounter)).*?\b{_BAD} (?:(?:values?|detected|found|in|the) )*{_SUBJECT}\b"
)
# A negation, a condition, a count of 0, or quoted source code.
_NO_WARNING = re.compile(r"\b(no|if|whether|when|check\w*)\b|\(f?['\"]|[:=] ?(0|false)\s*$|^\s*#")
_INDENTED = r"^(\[?rank\d+\]?: |\d+: )?\s"
_TRACEBACK = "Traceback (most recent call last)"
# The line above a traceback that the program caught.
_CAUGHT = re.compile(r"Exception ignored|--- Logging error|(?i:warn(ing)?\b.*(:\s*$|fail|could not|retry))")
# What launchers, trackers and Python itself print while a job dies.
_SHUTDOWN = re.compile(
    r"(?i)error|exception|traceback|warn|exit|kill|signal|fail|abort|terminat|shut|clos(ed|ing)|clean|destroy"
    rf"|nccl|wandb|slurm|srun|%\||^\W*$|{_INDENTED}"
)
_LOGGED = re.compile(r"\bINFO\b|(?i:\b(step|epoch|iter(ation)?)\W+\d)")
_LONGEST = 300


class Ending(NamedTuple):
    """The line of output that ended a job."""

    kind: str  # nonfinite, error or stopped
    text: str
    place: str  # the file and line


class EndingFinder:
    """Records in a table the lines that may have ended the job, and the last ordinary line after them."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._has_traceback = self._is_caught = False

    def read(self, row: int, line: str, previous: str) -> None:
        kind = kind_of_ending(line)
        if _TRACEBACK in line:
            self._has_traceback, self._is_caught = True, bool(_CAUGHT.search(previous[:_LONGEST]))
        elif self._is_caught and kind != "nonfinite":
            if not re.match(_INDENTED, line):  # the unindented exception line ends the traceback
                self._is_caught = self._has_traceback = False
        elif kind:
            self._table.endings.append((row, kind, line))
            self._is_caught = False
        elif self._table.endings and self._is_routine(line):
            self._table.last_routine_row, self._has_traceback = row, False

    def _is_routine(self, line: str) -> bool:
        # An exception's message may go on for lines, so after a traceback only a logger's line counts.
        return not _SHUTDOWN.search(line) and (not self._has_traceback or bool(_LOGGED.search(line)))


def kind_of_ending(line: str) -> str | None:
    """Returns `nonfinite`, `error` or `stopped` for a line that says that the job ended, else None."""
    line = line[: 2 * _LONGEST].rstrip()
    # A traceback quotes the `raise` before it gives the error.
    if not _ENDING_HINT.search(line) or re.search(r"\braise [\w.]+\(", line):
        return None
    is_error = bool(re.search(_ERROR, line))
    if re.search(_NONFINITE, line) and (is_error or re.search(_GIVING_UP, line)):
        return "nonfinite"
    if is_error:
        return "error"
    return "stopped" if re.search(_STOPPED, line) else None


def nan_warning_in(line: str) -> str | None:
    """The quantity that a line such as `grad norm is nan, update skipped` warns about, or None."""
    line = line[: 2 * _LONGEST].lower()
    if not (found := _WARNING.search(line)) or _NO_WARNING.search(line):
        return None
    return LOSS if "loss" in found.groups() else GRAD_NORM


def ending_after(table: Table, last_row: int) -> Ending | None:
    """The ending after the last training row: the first line that names a NaN, or else the first error."""
    endings = [ending for ending in table.endings if ending[0] >= last_row]
    if not endings:
        return None
    row, kind, text = min(endings, key=lambda ending: ending[1] != "nonfinite")
    place = f"{table.path_of(row)}, {table.place_of(row)}"
    return Ending(kind, shortened(hide_secrets(text.strip()), _LONGEST), place)
