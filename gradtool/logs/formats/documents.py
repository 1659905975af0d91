"""JSON that is not a row to a line: trainer_state.json, a list of rows, or a list for each name."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradtool.logs.columns import (
    EPOCH,
    GRAD_NORM,
    LOSS,
    STEP,
    VALUE,
    bare,
    is_needed,
    names_evaluation,
    quantity_of,
)
from gradtool.logs.errors import NotALog
from gradtool.logs.formats.lines import JSON_PATIENCE, read_lines
from gradtool.logs.formats.shapes import WIDEST_CELL, Bytes
from gradtool.logs.formats.source import BLOCK_BYTES, Request, Text, decoded
from gradtool.logs.table import Column, Kind, Rows, Table, TableBuilder
from gradtool.names import counted

_HISTORY = re.compile(rb'"(log_?history)"\s*:\s*\[', re.IGNORECASE)
_LIST_OF_ROWS = re.compile(rb'"([^"]*)"\s*:\s*\[(?=\s*\{[^\]]{0,2000}?(?:loss|norm))', re.IGNORECASE)
_LIST_OF_NUMBERS = re.compile(
    rb'"([^"\n]{1,200})"\s*:\s*(?:\[[\s\[]*|\{\s*"[01]"\s*:\s*)(?:-?[0-9]|NaN|null)'
)
_COMMENT = re.compile(rb'("[^"\n]*")|(?:#|//).*|/\*[\s\S]*?\*/')
_BRACKET_DEPTHS = np.zeros(256, np.int8)
_BRACKET_DEPTHS[list(b"{[")], _BRACKET_DEPTHS[list(b"}]")] = 1, -1


def holds_lists(request: Request, opening: bytes) -> bool:
    """Whether this object is a whole log, and not a row of one."""
    return bool(_list_of_rows(opening)) or _has_lists_of_numbers(request, opening)


def read_document(request: Request, text: Text, start: int) -> Table:
    """`start` is where the JSON begins, below any title."""
    opening = text.opening[start:]
    kind, label = Kind.RECORDS, "entry {}"
    if re.match(rb"\s*\[\s*\[", opening):
        return _read_lists(request, text, start)
    if opening.lstrip().startswith(b"["):
        start += opening.index(b"[") + 1
    elif listed := _list_of_rows(opening):
        start += listed.end()
        if bare(name := decoded(listed[1])) == "loghistory":
            kind, label = Kind.TRAINER_STATE, f"entry {{}} of {name}"
    elif not re.search(rb"(?m)^\}[\s,]*\{", opening) and _has_lists_of_numbers(request, opening):
        return _read_lists(request, text, start)
    return read_lines(request, _entries_as_lines(request, text, start), kind, label)


def _list_of_rows(opening: bytes) -> re.Match[bytes] | None:
    others = (
        key
        for key in _LIST_OF_ROWS.finditer(opening, 0, BLOCK_BYTES)
        if not names_evaluation(decoded(key[1]))
    )
    return _HISTORY.search(opening) or next(others, None)


def _has_lists_of_numbers(request: Request, opening: bytes) -> bool:
    keys = map(decoded, _LIST_OF_NUMBERS.findall(opening, 0, JSON_PATIENCE))
    return any(key in request.names or quantity_of(key) in (STEP, EPOCH, LOSS, GRAD_NORM) for key in keys)


def _entries_as_lines(request: Request, text: Text, start: int) -> Iterator[bytes]:
    """The objects from `start` to the end of their list, one to a line."""
    depth, pending, entries = 0, b"", 0
    for flat, brackets in _brackets(text, start):
        depths = depth + np.cumsum(_BRACKET_DEPTHS.take(flat.take(brackets)))
        list_end = brackets[depths < 0].min(initial=len(flat))
        ends = brackets[(depths == 0) & (brackets < list_end)] + 1
        depth = int(depths[-1]) if len(depths) else depth
        if len(ends):
            yield pending + np.insert(flat[: ends[-1]], ends, ord("\n")).tobytes()
            pending, entries = b"", entries + len(ends)
        pending += flat[ends.max(initial=0) :].tobytes()
        if list_end < len(flat):
            return
        if len(pending) > JSON_PATIENCE:
            request.tell(f"entry {entries + 1} is too large for a row; the entries before it were read")
            return
    if depth or pending.strip():
        request.tell(f"the JSON is cut short; its {counted(entries, 'whole row')} could be read")


def _brackets(text: Text, start: int) -> Iterator[tuple[Bytes, Rows]]:
    """The text in pieces without line ends, and where each has a bracket that is in no string."""
    for block in text:
        block, start = _without_hiding_places(block[start:]), max(start - len(block), 0)
        in_string = False
        for at in range(0, len(block), BLOCK_BYTES):
            flat = np.frombuffer(block[at : at + BLOCK_BYTES].replace(b"\n", b" "), np.uint8)
            curly = flat | 32  # square brackets too
            marks = np.flatnonzero((curly == ord("{")) | (curly == ord("}")) | (flat == ord('"')))
            is_quote = flat.take(marks) == ord('"')
            is_quoted = np.logical_xor.accumulate(is_quote) ^ in_string
            in_string = bool(is_quoted[-1]) if len(marks) else in_string
            yield flat, marks[~is_quote & ~is_quoted]


def _without_hiding_places(block: bytes) -> bytes:
    """After this, a bracket counts unless it is between two quotes."""
    if b"\\" in block:
        block = block.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    if b"#" in block or (b"/" in block and (b"//" in block or b"/*" in block)):
        block = _COMMENT.sub(lambda match: match[1] or b"", block)
    return block


def _read_lists(request: Request, text: Text, start: int) -> Table:
    """Keras's history, a DataFrame by columns, or TensorBoard's export as JSON."""
    try:
        document = json.loads(decoded(b"".join(text)[start:]), strict=False)
    except json.JSONDecodeError as error:
        raise NotALog(
            request.path, f"it begins as JSON, but line {error.lineno} is not ({error.msg})"
        ) from error
    except (RecursionError, ValueError) as error:
        raise NotALog(
            request.path, "it is JSON that is nested too deeply, or has too long a number, to be read"
        ) from error
    builder = TableBuilder(request.path)
    builder.table.row_label = "entry {}"
    lists = dict(_lists_in(document, VALUE if isinstance(document, list) else ""))
    is_paired = {name: all(isinstance(v, list) and len(v) in (2, 3) for v in lists[name]) for name in lists}
    first_row = 1
    for name, values in lists.items():
        builder.add_name(name)
        if is_needed(name, request.names) and is_paired[name]:  # [step, value], after the time or not
            builder.add(STEP, _column([value[-2] for value in values], first_row))
            builder.add(name, _column([value[-1] for value in values], first_row))
            first_row += len(values)
        elif is_needed(name, request.names) and len(values) > 1 and not any(is_paired.values()):
            builder.add(name, _column(values, 1))
    table = builder.finished(Kind.RECORDS)
    return (
        table
        if first_row > 1
        else _of_equal_lengths(table, {name: len(lists[name]) for name in table.columns})
    )


def _lists_in(value: object, name: str) -> Iterator[tuple[str, list[Any]]]:
    if isinstance(value, dict) and value and all(map(str.isdigit, value)):
        value = list(value.values())
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _lists_in(inner, f"{name}/{key}" if name and name != "history" else key)
    else:
        yield name, value if isinstance(value, list) and value else [value]


def _column(values: list[object], first_row: int) -> Column:
    cells = np.array([str(value)[:WIDEST_CELL].encode(errors="replace") for value in values], np.bytes_)
    return Column(np.arange(len(values)) + first_row, cells)


def _of_equal_lengths(table: Table, lengths: dict[str, int]) -> Table:
    """Lists of different lengths were not appended to together, so their entries do not pair up."""
    longest = max((lengths[name] for name in table.holding(LOSS) + table.holding(GRAD_NORM)), default=None)
    table.columns = {
        name: column for name, column in table.columns.items() if longest in (None, lengths[name])
    }
    return table
