"""Finding the line that names a table's columns, and what separates them."""

from __future__ import annotations

import itertools
import re
from functools import lru_cache
from typing import NamedTuple

from gradtool.logs.columns import EPOCH, KEY, SIGNALS, STEP, VALUE, quantity_of
from gradtool.logs.formats.shapes import told_apart

SPACES = " "
COMMENT_MARKS = ("#", "//")
_SEPARATORS = (",", ";", "\t", "|", SPACES)
_HINT = re.compile(r"step|iter|update|epoch|loss|norm|value|lr|rate", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?[0-9.,]*[0-9][0-9.,]*(e[+-]?[0-9]+)?|[+-]?(nan|inf)", re.IGNORECASE)
NAMED_NUMBER = re.compile(r"(loss|norm)\w*['\"]?\s*[:= ]\s*['\"]?(-?[0-9]|nan|inf)", re.IGNORECASE)
_ENDS_IN_NUMBER = re.compile(r"[:=\s]-?([0-9][0-9.e/+-]*|nan|inf)$", re.IGNORECASE)
_NO_HEADER = re.compile(r"""^\s*[{\[]|["']:""")
_TWO_WORDS = re.compile(r"(?:(?:training|validation|learning|grad|global) )?\S+", re.IGNORECASE)
_CONTENT = re.compile(r"[^\s,;|:=+\-]")
_LONGEST_HEADER = 100_000
_MOST_HEADERS_TRIED = 200
_MOST_NOTES = 3  # between a header and its rows, if rows are not most of what follows
_SAMPLED_LINES = 100
_LINES_TO_FIRST_ROW = 10


class Header(NamedTuple):
    names: tuple[str, ...]
    separator: str
    # A title or comment can read like a header ("loss per step"). It never replaces a surer one.
    sureness: tuple[bool, bool, bool]
    has_optional_cells: bool = False  # a row may go on past the last column


def cell_spans(line: str, separator: str) -> list[tuple[int, int]]:
    """Where each cell's content is, without its padding and quotes."""
    spans = []
    for match in _cell_pattern(separator).finditer(line):
        spans.append(match.span("quoted" if match["quoted"] is not None else "plain"))
        if not match["separator"]:
            break
    return spans


@lru_cache
def _cell_pattern(separator: str) -> re.Pattern[str]:
    quoted = r'"(?P<quoted>[^"]*(?:""[^"]*)*)"'
    if separator == SPACES:
        return re.compile(rf"(?:{quoted}(?![^ \t])|(?P<plain>[^ \t]+))(?P<separator>[ \t]*)")
    padding, mark = " " if separator == "\t" else " \t", re.escape(separator)
    plain = rf"(?P<plain>(?:[^{mark}]*[^{mark}{padding}])?)"
    return re.compile(rf"[{padding}]*(?:{quoted}|{plain})[{padding}]*(?:(?P<separator>{mark})|$)")


def _cells(line: str, separator: str) -> list[str]:
    return [line[start:end].strip() for start, end in cell_spans(line, separator)]


def header_in(line: str, requested: frozenset[str] = frozenset()) -> Header | None:
    """The header that this line would be, going by its names alone."""
    if len(line) > _LONGEST_HEADER or not (requested or _HINT.search(line)) or _NO_HEADER.search(line):
        return None
    best, most_known = None, 0
    for separator in _SEPARATORS:
        names = _cells(line.lstrip("#/ "), separator)
        if (
            separator == SPACES and "  " in line.strip()
        ):  # wider gaps part the columns of `Step  Training Loss`
            names = _TWO_WORDS.findall(line.lstrip("#/ ")) if '"' not in line else names
        if any(map(_NUMBER.fullmatch, names)):
            continue
        quantities = {quantity_of(name) for name in names if not _ENDS_IN_NUMBER.search(name)}
        has_signal = (
            not (quantities.isdisjoint(SIGNALS) and requested.isdisjoint(names)) or VALUE in quantities
        )
        known = len(quantities & {STEP, EPOCH, KEY, VALUE, *SIGNALS}) + len(requested.intersection(names))
        if has_signal:
            is_split = len(names) > 1
            if (score := 2 * known + is_split) > most_known:
                is_comment = line.lstrip().startswith(COMMENT_MARKS)
                sureness = (STEP in quantities, not is_comment, separator != SPACES and is_split)
                best, most_known = Header(tuple(told_apart(names)), separator, sureness), score
    return best


def first_header(lines: list[str], requested: frozenset[str]) -> tuple[int, Header] | None:
    """The index of the line that begins a table, unless the text is mostly something else."""
    filled = [(index, line) for index, line in enumerate(lines) if _CONTENT.search(line)]
    texts = [line for _, line in filled]
    hinting = (at for at, line in enumerate(texts) if requested or _HINT.search(line))
    for at in itertools.islice(hinting, _MOST_HEADERS_TRIED):
        if not (header := header_in(texts[at], requested)):
            continue
        nearest = texts[at + 1 : at + 1 + _LINES_TO_FIRST_ROW]
        above_rows = nearest[: [*(_is_row(line, header) for line in nearest), True].index(True)]
        rivals = (header_in(line, requested) for line in above_rows)
        is_sure = all(header.sureness)
        if (above_rows == nearest and not is_sure) or any(r and r.sureness > header.sureness for r in rivals):
            continue
        sample = texts[at + 1 :: len(texts) // _SAMPLED_LINES + 1]
        rows = sum(_is_row(line, header) for line in sample)
        printed = sum(bool(NAMED_NUMBER.search(line)) and not _is_row(line, header) for line in sample)
        is_most = rows > printed and 4 * rows >= len(sample)
        if is_most or (is_sure and rows >= printed and len(above_rows) <= _MOST_NOTES):
            return filled[at][0], header
    return None


def _is_row(line: str, header: Header) -> bool:
    cells = _cells(line, header.separator)
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    if header.separator == SPACES or len(header.names) == 1:
        if re.match(r"\s*[^\s0-9]+: ", line):  # a setting
            return False
        return len(cells) <= len(header.names) and 2 * numbers >= len(cells) and not NAMED_NUMBER.search(line)
    return len(cells) >= len(header.names) and numbers > 0


def unknown_header(lines: list[str]) -> tuple[int, Header] | None:
    """A first line of names that mean nothing here, above numbers: a table, if not one that can be used."""
    for separator in _SEPARATORS[:-1]:
        names = _cells(lines[0], separator)
        header = Header(tuple(told_apart(names)), separator, (False, True, True))
        has_numbers = any(_NUMBER.fullmatch(name) or _ENDS_IN_NUMBER.search(name) for name in names)
        is_names = len(names) > 1 and not has_numbers and not _NO_HEADER.search(lines[0])
        if is_names and any(_is_row(line, header) for line in lines[1:3]):
            return 0, header
    return None
