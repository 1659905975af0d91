"""Telling a log's format from its content, and reading it into a Table."""

from __future__ import annotations

import itertools
import re

from gradtool.logs.columns import VALUE
from gradtool.logs.errors import EmptyLog, NotALog
from gradtool.logs.formats.delimited import read_delimited
from gradtool.logs.formats.documents import holds_lists, read_document
from gradtool.logs.formats.events import is_events, read_events
from gradtool.logs.formats.exports import MLFLOW_HEADER, MLFLOW_LINE, with_named_values
from gradtool.logs.formats.header import NAMED_NUMBER, Header, first_header, unknown_header
from gradtool.logs.formats.lines import read_lines
from gradtool.logs.formats.source import Request, Text, chunks_of, decoded, is_text
from gradtool.logs.table import Kind, Table

FORMATS = "CSV, JSONL, a trainer_state.json, TensorBoard events or printed output"
_OPENING_BYTES = 1 << 18
_OPENING_LINES = 2000
_JSON_START = re.compile(rb'(?m)^[ \t\x1e]*(\{\s*"|\[\s*(\{\s*"|\[\s*[0-9]))')
_JSON_ROW = re.compile(r'[\s\x1e]*\{\s*".*\}[\s,]*((#|//).*)?')
_BARE_NUMBERS = re.compile(rb"(?:-?[0-9]+\.[0-9]+(?:e[+-][0-9]+)?\n){3}")  # as numpy.savetxt writes
_MOST_TITLE_LINES = 5


def read_table(request: Request) -> Table:
    chunks = chunks_of(request)
    start = next(chunks, b"")
    if request.is_glance:
        chunks = iter(())
    if is_events(start):
        return read_events(request, itertools.chain([start], chunks))
    if not is_text(start):
        raise NotALog(
            request.path, f"is a binary file other than TensorBoard's events; a log can be {FORMATS}"
        )
    text = Text(request.path, start, chunks)
    if not text.opening.strip():
        raise EmptyLog(request.path, "the log is empty")
    table = _read_text(request, text)
    table.first_line = next(filter(str.strip, decoded(text.opening[:_OPENING_BYTES]).split("\n")), "")
    return with_named_values(request, table)


def _read_text(request: Request, text: Text) -> Table:
    opening = text.opening[:_OPENING_BYTES]
    if MLFLOW_LINE.match(opening):
        return read_delimited(request, text, MLFLOW_HEADER, 0)
    if _BARE_NUMBERS.match(opening):
        return read_delimited(request, text, Header((VALUE,), ",", (True, True, True)), 0)
    lines = decoded(opening).split("\n")[:_OPENING_LINES]
    if found := first_header(lines, request.names) or unknown_header(lines):
        return read_delimited(request, text, found[1], found[0] + 1)
    if json_start := _JSON_START.search(opening):
        filled = [line for line in lines if line.strip() and not line.lstrip().startswith(("#", "//"))]
        rows = sum(bool(_JSON_ROW.fullmatch(line)) for line in filled)
        first = opening[json_start.start() :].partition(b"\n")[0]
        is_nested_list = len(filled) == 1 and holds_lists(request, first)
        if _JSON_ROW.fullmatch(decoded(first)) and not is_nested_list:
            if not any(_is_printed_row(line) for line in filled) or rows > 0.9 * len(filled):
                return read_lines(request, text, Kind.RECORDS)
        elif _is_all_json(opening, json_start.start()):
            return read_document(request, text, json_start.start())
    return read_lines(request, text, Kind.PRINTED)


def _is_printed_row(line: str) -> bool:
    is_json = line.lstrip().startswith('{"') or ('":' in line and "{" not in line)
    return not is_json and bool(NAMED_NUMBER.search(line))


def _is_all_json(opening: bytes, start: int) -> bool:
    """A job's output may well begin with its settings as JSON."""
    if opening.count(b"\n", 0, start) > _MOST_TITLE_LINES and b'"log_history"' not in opening:
        return False
    after = re.search(rb"(?m)^[}\]][\s,]*([^\s,{#/][\s\S]*)", opening[start:])
    return after is None or (b'"log_history"' in opening[: start + after.start()])
