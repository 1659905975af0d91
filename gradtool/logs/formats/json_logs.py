"""Parses JSON logs: JSON Lines, or one document that holds the rows."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from gradtool.logs.columns import STEP, VALUE, names_evaluation, quantity_of
from gradtool.logs.errors import NotALog
from gradtool.logs.formats.cells import TableBuilder
from gradtool.names import some_of

_DECODER = json.JSONDecoder(strict=False)
_START = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|\[[0-9]|$))')
_ROW = re.compile(r'\s*\{\s*"')
_IN_JSON = re.compile(r'[\s{\[]*"')
_PRINTED_ROW = re.compile(r"(?i)(loss|reward).{0,20}?([0-9]|nan)")
_LOWER_CASE = re.compile(r"(?<=[ :,\[])(-?)(nan|inf)(?= *[,}\]])")
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_FEW_LINES, _DEEPEST, _LONG_LINE = 5, 4, 1 << 20


def is_json(lines: list[str]) -> bool:
    """Whether a file's first lines are a JSON log, and not printed output that begins with its settings as JSON."""
    starts = [at for at, line in enumerate(lines) if _START.match(line)]
    printed = [line for line in lines if not _IN_JSON.match(line) and _PRINTED_ROW.search(line[:2000])]
    rows = sum(bool(_ROW.match(line)) for line in lines)
    return bool(starts) and (starts[0] < _FEW_LINES or rows > 2) and len(printed) < max(2, rows / 10)


def read_json(builder: TableBuilder, lines: Iterator[str], opening: list[str]) -> None:
    starts = [line for line in opening if _START.match(line)]
    try:
        if len(starts) > 1 and sum(line.rstrip(", \n").endswith("}") for line in starts) * 2 >= len(starts):
            _read_rows(builder, lines)
        else:
            _read_document(builder, itertools.dropwhile(lambda line: not _START.match(line), lines), opening)
    except RecursionError:
        raise NotALog(builder.table.paths[0], "the JSON is nested too deeply to be a log") from None


def _read_rows(builder: TableBuilder, lines: Iterator[str]) -> None:
    damaged = []
    for row, line in enumerate(lines, 1):
        try:
            record, end = _DECODER.raw_decode(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and end >= len(line) - 2:
            builder.add(row, tuple(record), record.values())
            continue
        if not re.search(r'^\s*\{|\{\s*"', line):
            continue
        records, is_whole = _values_in(line, line.index("{"))
        # If a kill left two records on one line, the last is used.
        if records and isinstance(records[-1], dict):
            builder.add(row, tuple(records[-1]), records[-1].values())
        damaged += [row] * (len(records) != 1 or not (is_whole or "#" in line or "//" in line))
    if damaged:
        builder.table.add_notice(f"skipped JSON that is cut short or malformed: line {some_of(damaged)}")


def _values_in(text: str, at: int) -> tuple[list[Any], bool]:
    """Parses consecutive JSON values from position `at`. Also says whether they reach the end of the text or list."""
    if "nan" in text or "inf" in text:  # as Python prints them
        text = _LOWER_CASE.sub(lambda found: "NaN" if found[2] == "nan" else f"{found[1]}Infinity", text)
    values = []
    with contextlib.suppress(ValueError):
        while at < len(text):
            value, at = _DECODER.raw_decode(text, at)
            values.append(value)
            at = _BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
    return values, text[at : at + 1] in ("", "]")


def _read_document(builder: TableBuilder, lines: Iterator[str], opening: list[str]) -> None:
    table = builder.table
    if re.search(r"(?i)loss|norm|reward|lr|\[\[", "".join(opening)[:_LONG_LINE]) or builder.requested:
        table.row_label = "entry {}"  # this also lifts the size limit in `_batches`
    text = "".join(lines).lstrip()
    table.has_unfinished_line = False
    values, _ = _values_in(text, 0)
    if not values and (start := re.search(r'\[\s*(?=\{\s*")', text)):
        values = [_values_in(text, start.end())[0]]
        table.add_notice(f"the JSON is cut short; its {len(values[0]):,} complete rows were read")
    _add_lists(builder, "", values[0] if len(values) == 1 else values, {}, 0)
    if len(values) == 1 and isinstance(values[0], dict) and not any(table.names.values()):
        builder.add(1, tuple(values[0]), values[0].values())


def _add_lists(
    builder: TableBuilder, name: str, value: Any, first_rows: dict[object, int], depth: int
) -> None:
    """Adds every list of rows or numbers in a JSON value. Equally long lists of numbers share their rows.

    `first_rows` holds the first row that was given to each length or name of a list, and under None the next free
    row.
    """
    if isinstance(value, dict):
        lists = [inner for inner in value.values() if isinstance(inner, list) and inner]
        tables = [rows[0].keys() for rows in lists if isinstance(rows[0], dict)]
        are_runs = len(tables) > 1 and tables[0] == tables[1] and not any(map(names_evaluation, value))
        for key, inner in value.items() if depth < _DEEPEST else ():
            builder.table.names |= {key: 0} if key == "log_history" else {}
            keeps_prefix = quantity_of(name) or "train" in name
            _add_lists(
                builder,
                (f"{name}/{key}" if keeps_prefix else key) + " - " * are_runs,
                inner,
                first_rows,
                depth + 1,
            )
    elif isinstance(value, list) and value:
        is_flat = not isinstance(value[0], dict | list)
        first = first_rows.setdefault(len(value) if is_flat else name, first_rows.get(None, 1))
        first_rows[None] = max(first_rows.get(None, 1), first + len(value))
        if is_flat:
            builder.add_column(name or VALUE, range(first, first + len(value)), value)
        for row, entry in enumerate(() if is_flat or names_evaluation(name) else value, first):
            if isinstance(entry, dict):
                prefix = name if " - " in name else ""  # the run, in a document of several
                builder.add(row, tuple(prefix + key for key in entry), entry.values())
            elif isinstance(entry, list) and len(entry) == 3:  # as TensorBoard exports them
                builder.add(row, ("wall_time", STEP, name or VALUE), entry)
        builder.flush()
