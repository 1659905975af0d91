"""JSON logs: a row on each line, or one document that holds the rows."""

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
    """A job's output may begin with its settings as JSON, and then print its rows."""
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
        raise NotALog(builder.table.paths[0], "its JSON is nested too deeply to be a log") from None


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
        if records and isinstance(records[-1], dict):  # of two that share a line, only one can be its row
            builder.add(row, tuple(records[-1]), records[-1].values())
        damaged += [row] * (len(records) != 1 or not (is_whole or "#" in line or "//" in line))
    if damaged:
        builder.table.tell(f"left out what is cut short or malformed: line {some_of(damaged)}")


def _values_in(text: str, at: int) -> tuple[list[Any], bool]:
    """The JSON values that follow one another from there, and whether they reach the end of a list or the text."""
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
        table.row_label = "entry {}"
    text = "".join(lines).lstrip()
    table.is_open_ended = False
    values, _ = _values_in(text, 0)
    if not values and (start := re.search(r'\[\s*(?=\{\s*")', text)):
        values = [_values_in(text, start.end())[0]]
        table.tell(f"its JSON is cut short; its {len(values[0]):,} whole rows were read")
    _add_lists(builder, "", values[0] if len(values) == 1 else values, {}, 0)
    if len(values) == 1 and isinstance(values[0], dict) and not any(table.names.values()):
        builder.add(1, tuple(values[0]), values[0].values())


def _add_lists(builder: TableBuilder, name: str, value: Any, firsts: dict[object, int], depth: int) -> None:
    """Adds the lists of rows and of numbers in a value. Lists of numbers that are equally long share their rows."""
    if isinstance(value, dict):
        tables = [
            one[0].keys()
            for one in value.values()
            if isinstance(one, list) and one and isinstance(one[0], dict)
        ]
        are_runs = len(tables) > 1 and tables[0] == tables[1] and not any(map(names_evaluation, value))
        for key, inner in value.items() if depth < _DEEPEST else ():
            builder.table.names |= {key: 0} if key == "log_history" else {}
            is_telling = quantity_of(name) or "train" in name
            _add_lists(
                builder, (f"{name}/{key}" if is_telling else key) + " - " * are_runs, inner, firsts, depth + 1
            )
    elif isinstance(value, list) and value:
        is_flat = not isinstance(value[0], dict | list)
        first = firsts.setdefault(len(value) if is_flat else name, firsts.get(None, 1))
        firsts[None] = max(firsts.get(None, 1), first + len(value))
        if is_flat:
            builder.add_column(name or VALUE, range(first, first + len(value)), value)
        for row, entry in enumerate(() if is_flat or names_evaluation(name) else value, first):
            if isinstance(entry, dict):
                builder.add(
                    row,
                    tuple(f"{name}{key}" for key in entry) if " - " in name else tuple(entry),
                    entry.values(),
                )
            elif isinstance(entry, list) and len(entry) == 3:  # as TensorBoard exports them
                builder.add(row, ("wall_time", STEP, name or VALUE), entry)
        builder.flush()
