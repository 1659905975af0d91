"""How printed output ends. Many scripts raise at a NaN before they print its row, so the numbers alone look sound."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from gradtool.names import shortened

_PREFIX = r"^\W*(?:\[?rank0\]?:? *|0: +)?"
_ERROR = (
    rf"{_PREFIX}(?:[\w.]*(?:Error|Exception)(?::|$)|Killed$)"
    r"|out of memory\b|oom[-_]kill|Segmentation fault|Bus error"
)
_STOPPED = rf"{_PREFIX}KeyboardInterrupt|\*\*\* (?:JOB|STEP) .* CANCELLED"
_NONFINITE = r"(?i:\b(?:nans?|inf|infinite|non-?finite|not finite)\b|loss scale already at minimum)"
_GIVING_UP = (
    r"(?i:\b(?:stop(?:ping|ped)?|abort(?:ing|ed)?|exit(?:ing)?|terminat(?:ing|ed)|halting|quitting)\b)"
)
# A quick test, since every kind of line is put to it.
_WORDS = re.compile(
    r"Error|Exception|Interrupt|Killed|CANCELLED|fault|error|memory|kill|(?i:stop|abort|exit|termin|halt|quit)"
)
_LONGEST = 300


class Ending(NamedTuple):
    kind: str  # nonfinite, error or stopped
    text: str
    place: str  # the file and line


def kind_of_ending(line: str) -> str | None:
    """For a line that says that the job gave up."""
    line = line[: 2 * _LONGEST].rstrip()
    # A traceback quotes the `raise` before it gives the error.
    if not _WORDS.search(line) or re.search(r"\braise [\w.]+\(", line):
        return None
    is_error = bool(re.search(_ERROR, line))
    if re.search(_NONFINITE, line) and (is_error or re.search(_GIVING_UP, line)):
        return "nonfinite"
    if is_error:
        return "error"
    return "stopped" if re.search(_STOPPED, line) else None


def ending_among(lines: Sequence[tuple[str, str]]) -> Ending | None:
    """Of such lines after the last training row, each with its place. The first error causes the others."""
    endings = [
        Ending(kind, shortened(text.strip(), _LONGEST), place)
        for text, place in lines
        if (kind := kind_of_ending(re.sub(r"[0-9]+", "0", text)))
    ]
    return min(endings, key=lambda ending: ending.kind != "nonfinite", default=None)
