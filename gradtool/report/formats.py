"""One report in any of the five formats. Everything is written as it comes, so long output takes no memory."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, TextIO

from gradtool.messages import printable
from gradtool.report.screen import Screen
from gradtool.report.text import exact

SCHEMA = 1
Record = dict[str, Any]
_encode = json.JSONEncoder(allow_nan=False).encode
_FORMULA_STARTS = ("=", "+", "-", "@")
_COLUMN_PREFIXES = {"norms": "norm", "finite_norms": "finite_norm"}


class StreamedRecord(Record):
    """A record whose values may be iterators, which become arrays, or functions, called when their turn comes."""


class Cell(Record):
    """A record whose keys differ from row to row. In CSV it is one column of JSON."""


class Report(NamedTuple):
    """Only one of them is used, so they may share an iterator."""

    document: StreamedRecord
    rows: Iterable[Record]
    draw: Callable[[Screen], None]
    write_delimited: Callable[[str, TextIO], None] | None = None  # a faster way to write `rows`


def write_report(report: Report, form: str, stream: TextIO, *, terminal: bool = False) -> None:
    if form == "table":
        report.draw(Screen(stream, terminal))
    elif form == "json":
        _write_json(StreamedRecord(schema=SCHEMA, **report.document), stream)
        stream.write("\n")
    elif form == "jsonl":
        stream.writelines(strict_json(row) + "\n" for row in report.rows)
    else:
        write = report.write_delimited or partial(_write_delimited, report.rows)
        write("\t" if form == "tsv" else ",", stream)


def strict_json(value: object) -> str:
    try:
        return _encode(value)
    except ValueError:
        return _encode(_spelled(value))


def _spelled(value: object) -> object:
    if isinstance(value, dict):
        return {key: _spelled(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_spelled, value))
    return exact(value) if isinstance(value, float) and not math.isfinite(value) else value


def _write_json(value: object, stream: TextIO) -> None:
    if type(value) is StreamedRecord:
        stream.write("{")
        for at, (key, member) in enumerate(value.items()):
            stream.write(f"{', ' if at else ''}{_encode(key)}: ")
            _write_json(member() if callable(member) else member, stream)
        stream.write("}")
    elif type(value) is not dict and isinstance(value, Iterator):
        stream.write("[")
        for at, member in enumerate(value):
            stream.write(",\n" if at else "\n")
            _write_json(member, stream)
        stream.write("]")
    else:
        stream.write(strict_json(value))


def _write_delimited(rows: Iterable[Record], delimiter: str, stream: TextIO) -> None:
    import csv

    writer = csv.writer(stream, delimiter=delimiter, lineterminator="\n")
    for at, row in enumerate(rows):
        cells = dict(_flattened(row, ""))
        if at == 0:
            writer.writerow(map(csv_cell, cells))
        writer.writerow(cells.values())


def _flattened(record: Record, prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in record.items():
        if type(value) is dict:
            yield from _flattened(value, f"{prefix}{_COLUMN_PREFIXES.get(key, key)}_")
        else:
            yield prefix + key, csv_cell(value)


def csv_cell(value: object) -> object:
    if isinstance(value, str):
        # A spreadsheet would run it; the apostrophe is the convention for "this is text".
        text = printable(value)
        return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text
    if isinstance(value, float):
        return exact(value)
    return strict_json(value) if isinstance(value, bool | list | tuple | Cell) else value
