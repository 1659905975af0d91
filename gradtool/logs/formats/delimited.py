"""Parses CSV and TSV logs, with commas, semicolons or tabs."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from gradtool.errors import DumpError
from gradtool.logs.columns import SIGNALS, STEP, VALUE, quantity_of
from gradtool.logs.formats.cells import TableBuilder, is_number
from gradtool.names import some_of

# A line of MLflow's file store: milliseconds, the value, the step, and maybe a data set's name and digest.
_MLFLOW_LINE = re.compile(r"[0-9]{12,14} \S+ -?[0-9]+( \S+ \S+)?\s*")
_PRINTED_VALUE = re.compile(r"[a-zA-Z] *[:=] *[-\d]|(?i:loss) +-?\d+\.\d|^\W*[{\[]")
_DECIMAL = {mark: re.compile(rf" *-?\d*[{mark}]\d+([eE][-+]?\d+)? *") for mark in ".,"}
_DECIMAL_OR_THOUSANDS = re.compile(r" *-?[1-9]\d{0,2}[.,]\d{3} *")
_METRICS = (*SIGNALS, VALUE)
_SAMPLED_LINES, _LONGEST_LINE = 50, 100_000


class Header(NamedTuple):
    """A table's column names and layout."""

    names: tuple[str, ...]
    delimiter: str
    line: int  # from 1, or 0 if the file has none
    has_decimal_commas: bool = False
    ambiguous: str | None = None  # a cell such as `2,345`, if no other cell shows which mark is decimal


def find_header(lines: list[str], requested: Collection[str]) -> Header | None:
    """The first line that has a known column name and rows of numbers below it, or else a plausible first line."""
    if _MLFLOW_LINE.fullmatch(lines[0]):
        return Header(("timestamp", VALUE, STEP, "", ""), " ", 0)
    filled = [(number, line[:_LONGEST_LINE]) for number, line in enumerate(lines, 1) if line.strip(",; \t\n")]
    unknown = None
    for at, (number, line) in enumerate(filled):
        delimiter = max(",;\t", key=line.count)
        if _PRINTED_VALUE.search(line) and not line.startswith('"'):
            continue
        names = _names(_cells(line.lstrip("#"), delimiter))
        known = [i for i, name in enumerate(names) if name in requested or quantity_of(name) in _METRICS]
        is_title = len(names) == 1 and (not known or len(names[0].split()) > 2)
        if is_title or not (known or (at == 0 and not any(map(is_number, names)))):
            continue
        below = filled[at + 1 : at + _SAMPLED_LINES]
        rows = [_cells(text, delimiter) for _, text in below if not text.startswith("#")]
        numeric = [row for row in rows if _is_row(row, len(names), known if at else [])]
        if 2 * len(numeric) >= len(rows) and (numeric or (at == 0 and known and len(names) > 1)):
            header = _with_decimal_mark(Header(names, delimiter, number), numeric)
            if known:
                return header
            unknown = header
    return unknown


def _is_row(cells: list[str], width: int, metrics: list[int]) -> bool:
    """Whether cells are a data row. Below a title the test is stricter, to tell a table from prose or code."""
    numbers = [is_number(cell) or is_number(cell.replace(",", ".")) for cell in cells]
    if metrics:
        return len(cells) == width and any(numbers) and any(numbers[at] or not cells[at] for at in metrics)
    return (len(cells) > 1) == (width > 1) and any(numbers)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _names(cells: list[str]) -> tuple[str, ...]:
    """A header's column names. A repeated name is numbered: `loss`, `loss (2)`."""
    names, seen = [], Counter[str]()
    for name in map(str.strip, cells):
        seen[name] += 1
        names.append(f"{name} ({seen[name]})" if name and seen[name] > 1 else name)
    return tuple(names)


def _with_decimal_mark(header: Header, rows: list[list[str]]) -> Header:
    cells = [cell for row in rows for cell in row]
    clear = [cell for cell in cells if not _DECIMAL_OR_THOUSANDS.fullmatch(cell)]
    if any(map(_DECIMAL[","].fullmatch, clear)):
        return header._replace(has_decimal_commas=True)
    if header.delimiter != ";" or any(map(_DECIMAL["."].fullmatch, clear)):
        return header
    return header._replace(ambiguous=next((c for c in cells if _DECIMAL_OR_THOUSANDS.fullmatch(c)), None))


def _with_decimal_point(cell: str) -> str:
    is_grouped = re.fullmatch(r" *-?[1-9]\d{0,2}(\.\d{3})+(,\d*)? *", cell)
    return (cell.replace(".", "") if is_grouped else cell).replace(",", ".")


def read_delimited(builder: TableBuilder, lines: Iterator[str], header: Header) -> None:
    table, names, malformed = builder.table, header.names, []
    if cell := header.ambiguous:
        readings = f"{cell.replace(',', '.')} or {re.sub('[.,]', '', cell)}"
        raise DumpError(
            table.paths[0],
            f"{cell!r} could be {readings}; save the file comma-separated, with decimal points",
        )
    known, count, row = set(names) - {""}, 0, header.line
    below = (line if line[:1] != "#" else "\n" for line in itertools.islice(lines, header.line, None))
    reader = csv.reader(below, delimiter=header.delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if cells and cells[-1].endswith("\n"):  # the cell ran on to the file's end
                raise csv.Error("unbalanced quotes")
            row = header.line + reader.line_num
            if len(cells) != len(names) or cells[0] in known or cells[-1] in known:
                if len(known.intersection(map(str.strip, cells))) >= min(2, len(known)):
                    names = _names(cells)  # a resumed job writes its header again
                    continue
                if len(cells) < 2 or any(cells[len(names) :]):
                    malformed += [row] * any(map(str.strip, cells))
                    continue
                cells = (cells + [""] * len(names))[: len(names)]
            builder.add(
                row, names, list(map(_with_decimal_point, cells)) if header.has_decimal_commas else cells
            )
            count += 1
    except csv.Error as error:
        raise DumpError(table.paths[0], f"line {row + 1}: {error}") from error
    if len(malformed) > count:
        raise DumpError(table.paths[0], f"line {malformed[0]} does not have the header's {len(names)} cells")
    if malformed:
        table.add_notice(
            f"skipped rows that do not have the header's {len(names)} cells: line {some_of(malformed)}"
        )
    if table.has_unfinished_line and row not in malformed:
        table.add_notice(
            f"line {row} has no newline; if the job was killed while writing it, its last number may be cut"
        )
