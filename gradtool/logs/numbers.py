"""Numbers as loggers, spreadsheets and locales spell them."""

from __future__ import annotations

import contextlib
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gradtool.logs.decimals import parse_decimals
from gradtool.logs.formats.source import decoded
from gradtool.logs.table import Cells, Column
from gradtool.signals import Flags, Floats

_ABSENT = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "#n/a", "<na>", "none", "null", "no log"}
_ABSENT_CELLS = np.array([form.encode() for word in _ABSENT for form in (word, word.upper(), word.title())])
_PRINTED_OBJECT = re.compile(
    r"(?:tensor|array|np\.float\d+)\(\[?([^,\])]+)\]?(?:, .*)?\)|\[\s*([^,]+?)(?:,\s*\2)*\s*\]|=\"+(.*?)\"+"
)
_FIRST_OF_LIST = re.compile(r"\[\s*([^,\s]+),.*")
_PLAIN_BYTES = b"\0 0123456789.+-eEnNaAiIfFtTyY"
_PIECE = 1 << 13  # so many cells stay in the processor's cache
_MARK_SAMPLE = 2000
_NAN = re.compile(r"[+-]?(\.?nan(\(\w*\))?|1\.#(qnan|snan|ind)0*)")
_INFINITY = re.compile(r"[+-]?(\.?inf(inity)?|1\.#inf0*|∞)")
_SPACED_THOUSANDS = re.compile(r"(?<=[0-9])[\s'_\u2019](?=[0-9]{3}(?![0-9]))")
_EITHER_WAY = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
_OTHER_MARK = {".": ",", ",": "."}
_SPELLINGS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?[0-9])([0-9]*|[1-9][0-9]{{0,2}}([{other}][0-9]{{3}})+)([{mark}][0-9]*)?(e[+-]?[0-9]+)?"
    )
    for mark, other in _OTHER_MARK.items()
}


class NumberError(ValueError):
    """Completes the sentence "the value ...", and gives the fix."""


class Numbers(NamedTuple):
    column: Column  # of floats
    faults: Column  # the cells that are no numbers
    first_fault: str  # what is wrong with the first of them


def without_absent(column: Column) -> Column:
    """Leaves out `null`, `N/A` and the like."""
    if column.cells.dtype.kind != "S" or not len(column):
        return column
    first_bytes = column.cells.view(np.uint8)[:: column.cells.itemsize]
    wordy = np.flatnonzero(first_bytes - np.uint8(ord("0")) > 9)
    absent = wordy[np.isin(column.cells[wordy], _ABSENT_CELLS)]
    return column.where(np.delete(np.arange(len(column)), absent)) if len(absent) else column


def decimal_marks(columns: Iterable[Column]) -> set[str]:
    """The decimal marks that the cells show beyond doubt: `0,5` does, `1,234` does not."""
    marks: set[str] = set()
    for column in columns:
        if column.cells.dtype.kind == "S":
            for cell in set(column.cells[:: len(column) // _MARK_SAMPLE + 1].tolist()):
                text = _tidied(decoded(cell)) if b"." in cell or b"," in cell else ""
                fitting = [mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(text)]
                marks.update(fitting if len(fitting) == 1 else ())
    return marks


def numbers_in(
    column: Column, neighbours: Iterable[Column] = (), *, counts: bool = False, groups: bool = False
) -> Numbers:
    """A column that does not show its decimal mark goes by its `neighbours`.

    `1,234` is only read as 1234 in a column of `counts`. With `groups`, a list stands for its first entry.
    """
    if column.cells.dtype.kind != "S" or not len(column):
        column = Column(column.rows, column.cells.astype(np.float64, copy=False))
        return Numbers(column, column.where(slice(0)), "")
    values = np.empty(len(column))
    is_odd = np.zeros(len(column), bool)
    pieces = [slice(start, start + _PIECE) for start in range(0, len(column), _PIECE)]
    has_commas = any(b"," in column.cells[piece].tobytes() for piece in pieces)
    for piece in pieces:
        values[piece], is_odd[piece] = _plain_numbers(column.cells[piece], doubt_points=counts or has_commas)
    if not is_odd.any():
        return Numbers(Column(column.rows, values), column.where(slice(0)), "")
    marks = decimal_marks([column]) or decimal_marks(neighbours)
    is_number, is_fault, faults = ~is_odd, np.zeros(len(column), bool), []
    for at, cell in zip(np.flatnonzero(is_odd).tolist(), column.cells[is_odd].tolist(), strict=True):
        text = _tidied(decoded(cell))
        if groups and (first := _FIRST_OF_LIST.fullmatch(text)):
            text = _tidied(first[1])
        try:
            if text not in _ABSENT:
                values[at], is_number[at] = _number_in(text, marks, may_be_thousands=counts), True
        except NumberError as error:
            is_fault[at] = True
            faults.append(str(error))
    return Numbers(Column(column.rows, values).where(is_number), column.where(is_fault), "".join(faults[:1]))


def _plain_numbers(cells: Cells, *, doubt_points: bool) -> tuple[Floats, Flags]:
    """The values that `float` reads rightly, and which cells need a closer look."""
    values, is_plain = parse_decimals(cells)
    is_odd = ~is_plain
    if is_odd.any() and not cells[is_odd].tobytes().translate(None, _PLAIN_BYTES):
        with contextlib.suppress(ValueError), np.errstate(over="ignore"):
            values[is_odd], is_odd = cells[is_odd].astype(np.float64), np.zeros(len(cells), bool)
    if doubt_points and b"." in cells.tobytes():  # 65.536
        is_odd |= (np.char.str_len(cells) - np.char.find(cells, b".") == 4) & (np.char.find(cells, b".") > 0)
    return values, is_odd


def _number_in(text: str, marks: set[str], *, may_be_thousands: bool) -> float:
    if doubtful := _EITHER_WAY.fullmatch(text):
        mark = doubtful[1]
        if marks == {mark} or (not marks and mark == "." and not may_be_thousands):
            return _read(text, mark)
        if may_be_thousands and marks == {_OTHER_MARK[mark]}:
            return _read(text, _OTHER_MARK[mark])
        raise NumberError(
            f"could be {_read(text, mark):g} or {text.replace(mark, '')}; "
            "save the log with decimal points and no thousands separators"
        )
    for mark, spelling in _SPELLINGS.items():
        if spelling.fullmatch(text):
            return _read(text, mark)
    if _NAN.fullmatch(text):
        return math.nan
    if _INFINITY.fullmatch(text):
        return -math.inf if text[0] == "-" else math.inf
    raise NumberError("is not a number; correct it or delete that row")


def _tidied(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).strip().strip("'").lower().replace("\N{MINUS SIGN}", "-")
    if printed := _PRINTED_OBJECT.fullmatch(text):
        text = printed[printed.lastindex or 0]
    return _SPACED_THOUSANDS.sub("", text)


def _read(text: str, decimal_mark: str) -> float:
    return float(text.replace(_OTHER_MARK[decimal_mark], "").replace(",", "."))
