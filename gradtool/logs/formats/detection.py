"""Opens a log, detects its format from its first lines, and parses it into a Table."""

from __future__ import annotations

import contextlib
import gzip
import io
import itertools
import re
import sys
import zlib
from collections.abc import Collection, Iterator
from typing import Any

from gradtool.errors import DumpError, os_cause
from gradtool.logs.errors import EmptyLog, NotALog, UnparsedLog
from gradtool.logs.formats.cells import TableBuilder
from gradtool.logs.formats.delimited import find_header, read_delimited
from gradtool.logs.formats.events import is_events, read_events
from gradtool.logs.formats.exports import with_labels_applied
from gradtool.logs.formats.json_logs import is_json, read_json
from gradtool.logs.formats.text import read_text
from gradtool.logs.table import Format, Table
from gradtool.storage import stores

_BATCH_LINES, _START_BATCHES = 2000, 5
_SNIFFED_BYTES = 4096
# Reading stops after this many characters without a training metric. A job with many ranks prints a lot.
_GIVE_UP_AFTER = {Format.TEXT: 16 << 20, Format.RECORDS: 2 << 20}
_BINARY = re.compile(rb"PK\x03\x04|\x80|.{4}\0{4}[{\0]", re.DOTALL)  # zip, pickle, safetensors
# ANSI colours, a bar's backspaces, the NUL bytes that a crash leaves, and invalid UTF-8.
_NOISE = re.compile("\x1b\\[[0-9;?]*[A-Za-z]|[\0\x08\x1a\x1e\ufeff\ufffd]+")


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        with contextlib.ExitStack() as stack:
            file: Any = sys.stdin.buffer if path == "-" else stack.enter_context(stores.open_stream(path))
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise DumpError(path, f"the gzip data cannot be decompressed ({error})") from error
    except OSError as error:
        raise DumpError(path, f"cannot read the log: {os_cause(error)}") from error


def _is_text(start: bytes) -> bool:
    return not _BINARY.match(start) and len(re.findall(rb"[\x01-\x06]", start[:_SNIFFED_BYTES])) <= 3


def is_log(path: str) -> bool:
    """Whether a regular file begins as text or as TensorBoard's events, and not as other binary data."""
    if stores.is_file(path):
        with contextlib.suppress(DumpError), _opened(path) as file:
            start = file.peek(_SNIFFED_BYTES)
            return bool(start) and (is_events(start) or _is_text(start))
    return False


def read_table(path: str, requested: Collection[str], *, only_start: bool = False) -> Table:
    """Parses a log into a Table, or only its first 10,000 lines. `requested` columns are kept even if unrecognised."""
    builder = TableBuilder(Table((path,), Format.RECORDS), requested)
    with _opened(path) as file:
        start = file.peek(_SNIFFED_BYTES)
        if is_events(start):
            read_events(builder, file)
        elif _is_text(start):
            text = io.TextIOWrapper(file, "utf-8", "replace")
            try:
                limit = _START_BATCHES if only_start else None
                _read_lines(builder, itertools.islice(_batches(builder, text), limit))
            finally:
                text.detach()
        else:
            formats = "CSV, JSONL, a trainer_state.json, TensorBoard events or printed output"
            raise UnparsedLog(
                path, f"is a binary file other than TensorBoard's events; a log can be {formats}"
            )
    return with_labels_applied(builder.finished(), requested)


def _read_lines(builder: TableBuilder, batches: Iterator[list[str]]) -> None:
    opening = next(batches, [])
    first = next(filter(str.strip, opening), None)
    if first is None:
        raise EmptyLog(builder.table.paths[0], "the log is empty")
    builder.table.sample_lines.append((first[:1000].strip(), []))
    lines = itertools.chain(opening, itertools.chain.from_iterable(batches))
    if header := find_header(opening, builder.requested):
        read_delimited(builder, lines, header)
    elif is_json(opening):
        read_json(builder, lines, opening)
    else:
        builder.table.format = Format.TEXT
        read_text(builder, lines)


def _batches(builder: TableBuilder, text: Iterator[str]) -> Iterator[list[str]]:
    """Yields batches of cleaned lines. Each batch's cells are converted before the next is read, to bound memory."""
    table, size, is_cut = builder.table, 0, False
    while not is_cut:
        lines: list[str] = []
        try:
            lines.extend(itertools.islice(text, _BATCH_LINES))
        except EOFError:
            table.add_notice("the gzip data is cut short; what came before the cut was read")
            is_cut = True
        if not (batch_text := "".join(lines)):
            return
        if "\0" * 8 in batch_text:  # UTF-16 and UTF-32 have shorter runs
            table.add_notice(
                "a part of the file is NUL bytes, as a crash leaves them, so steps may be missing"
            )
        if any(mark in batch_text for mark in "\x1b\0\x08\x1a\x1e\ufeff\ufffd"):
            lines = [_NOISE.sub("", line.replace("\0", "")) for line in lines]
        table.has_unfinished_line = bool(lines[-1].strip()) and not lines[-1].endswith("\n")
        yield lines
        builder.flush()
        size += len(batch_text)
        # A JSON document gives no names until all of it is read.
        is_document = table.row_label != Table.row_label
        if size > _GIVE_UP_AFTER[table.format] and not (is_document or builder.has_metrics()):
            raise NotALog(table.paths[0], f"found no training loss in its first {size >> 20} MB")
