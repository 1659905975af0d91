"""Writes a report as a table, JSON, JSONL, CSV or TSV. Rows are streamed, so long output takes no memory."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TextIO

from gradtool.errors import FileError
from gradtool.messages import printable
from gradtool.report.screen import Screen
from gradtool.report.text import exact

SCHEMA = 1
Record = dict[str, Any]
_encode = json.JSONEncoder(allow_nan=False).encode
_FORMULA_STARTS = ("=", "+", "-", "@")
_COLUMN_PREFIXES = {"norms": "norm", "finite_norms": "finite_norm"}


class StreamedRecord(Record):
    """A JSON object that is written lazily. An iterator value becomes an array, and a function value is called."""


class Cell(Record):
    """A nested record that CSV keeps as one column of JSON, because its keys differ from row to row."""


class Report(NamedTuple):
    """A command's result in every format. Only one field is ever consumed, so they may share an iterator."""

    document: StreamedRecord  # for JSON
    rows: Iterable[Record]  # for JSONL, CSV and TSV
    draw: Callable[[Screen], None]  # for a table
    write_delimited: Callable[[str, TextIO], None] | None = None  # a faster way to write `rows`


def error_records(errors: Sequence[FileError]) -> Callable[[], list[Record]]:
    """Returns a document's lazy `errors` value, since errors are still added while it is written."""
    return lambda: [{"path": error.path, "error": error.cause} for error in errors]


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
    """Encodes valid JSON: NaN and Inf become the strings "NaN", "Infinity" and "-Infinity"."""
    try:
        return _encode(value)
    except ValueError:
        return _encode(_nonfinite_as_text(value))


def _nonfinite_as_text(value: object) -> object:
    if isinstance(value, dict):
        return {key: _nonfinite_as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_nonfinite_as_text, value))
    return exact(value) if isinstance(value, float) and not math.isfinite(value) else value


def _write_json(value: object, stream: TextIO) -> None:
    if type(value) is StreamedRecord:
        stream.write("{")
        for at, (key, item) in enumerate(value.items()):
            stream.write(f"{', ' if at else ''}{_encode(key)}: ")
            _write_json(item() if callable(item) else item, stream)
        stream.write("}")
    elif type(value) is not dict and isinstance(value, Iterator):
        stream.write("[")
        for at, item in enumerate(value):
            stream.write(",\n" if at else "\n")
            _write_json(item, stream)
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
    """Formats a value for CSV or TSV."""
    if isinstance(value, str):
        # A leading apostrophe keeps a spreadsheet from running the text as a formula.
        text = printable(value)
        return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text
    if isinstance(value, float):
        return exact(value)
    return strict_json(value) if isinstance(value, bool | list | tuple | Cell) else value
