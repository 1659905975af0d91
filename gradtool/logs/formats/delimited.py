"""Tables: CSV and its relatives, with whatever lies among their rows."""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from gradtool.logs.columns import SIGNALS, VALUE, is_needed, quantity_of
from gradtool.logs.formats import notices
from gradtool.logs.formats.header import COMMENT_MARKS, SPACES, Header, cell_spans, header_in
from gradtool.logs.formats.shapes import Field, Folding, Shapes
from gradtool.logs.formats.source import BLOCK_BYTES, Request, Text, decoded
from gradtool.logs.table import Kind, Table, TableBuilder
from gradtool.names import counted, shortened, some_of

_NUMERIC_START = re.compile(r"[\s\"'|]*[+-]?\.?[0-9]")
_RULER = ' \t,;|:-=+"\xa0'


class _Line(Enum):
    ROW = auto()
    SHORT = auto()  # fewer cells than columns
    MISFIT = auto()  # so many or so few that they cannot be told apart
    WORDS = auto()  # no number shows, so the text must be looked at
    EMPTY = auto()


class _Layout(NamedTuple):
    line: _Line
    fields: tuple[Field, ...] = ()
    cells: int = 0
    open_name: str | None = None  # of the cell that the line ends in


def read_delimited(request: Request, text: Text, header: Header, header_line: int) -> Table:
    """`header_line` is its number from 1, or 0 if the file has none."""
    reader = _Reader(request, header)
    first_row = 1
    for block in _with_whole_rows(request, text, header.separator, header_line):
        first_row += reader.read(block, first_row, max(header_line + 1 - first_row, 0), text.is_open_ended)
        if not any(
            quantity_of(name) in (*SIGNALS, VALUE) or name in request.names for name in reader.header.names
        ):
            break  # it may be a data set of any size
    if reader.skipped:
        request.tell(notices.text_skipped(reader.skipped))
    if reader.short:
        request.tell(
            f"fewer cells than columns on line {some_of(reader.short)}; the last were taken as empty"
        )
    return reader.builder.finished(Kind.RECORDS)


class _Reader:
    def __init__(self, request: Request, header: Header) -> None:
        self.request = request
        self.builder = TableBuilder(request.path)
        self.skipped: list[int] = []
        self.short: list[int] = []
        self._take(header)

    def _take(self, header: Header) -> None:
        self.header = header
        self._layouts: dict[str, _Layout] = {}
        for name in filter(None, header.names):
            self.builder.add_name(name)

    def read(self, block: bytes, first_row: int, start: int, is_open: bool) -> int:
        """Reads the block from that line on, and gives its number of lines."""
        shapes, separator = Shapes(block, _folding_for(self.header.separator)), self.header.separator
        while start < shapes.count:
            if self.header.separator != separator:
                shapes, separator = Shapes(block, _folding_for(self.header.separator)), self.header.separator
            start = self._read_to_next_header(shapes, first_row, start, is_open)
        return shapes.count

    def _read_to_next_header(self, shapes: Shapes, first_row: int, start: int, is_open: bool) -> int:
        layouts = [self._layout_of(shape) for shape in shapes.distinct]
        end, header, left_out = shapes.count, None, []
        unusual = shapes.lines_where(
            is_open or layout.line not in (_Line.ROW, _Line.EMPTY) for layout in layouts
        )
        for line in unusual[unusual >= start].tolist():
            text, layout = shapes.text_of(line), layouts[shapes.ids[line]]
            # A resumed run may write its header again, with other columns.
            found = header_in(text, self.request.names) if layout.line is _Line.WORDS else None
            if found and found.sureness >= self.header.sureness and len(found.names) > 1:
                self.builder.table.restarts.append(first_row + line)
                if found != self.header:
                    end, header = line, found
                    break
                left_out.append(first_row + line)
            elif not self._is_row(text, layout, first_row + line, is_open):
                left_out.append(first_row + line)
        for name, column in shapes.columns([layout.fields for layout in layouts], first_row, start, end):
            self.builder.add(name, column.where(~np.isin(column.rows, left_out)) if left_out else column)
        if header:
            self._take(header)
        return end + 1

    def _is_row(self, text: str, layout: _Layout, number: int, is_open: bool) -> bool:
        width = len(self.header.names)
        if (text.lstrip().startswith(COMMENT_MARKS) and not text.startswith("#N/A")) or not text.strip(
            _RULER
        ):
            return False
        is_incomplete = layout.cells < width or text.count('"') % 2
        if is_open and is_incomplete and (layout.cells != 1 or _NUMERIC_START.match(text)):
            self.request.tell(notices.cut_short(number))
            return False
        if self._is_prose(text, layout):
            self.skipped.append(number)
            return False
        if layout.line is _Line.MISFIT:
            raise self.request.error(
                f"line {number}: {shortened(text, 60)!r} has {counted(layout.cells, 'cell')} and the header "
                f"has {width}; correct or delete it"
                + (", or quote numbers that hold a comma" if self.header.separator == "," else "")
            )
        if layout.line is _Line.SHORT:
            self.short.append(number)
        if is_open and layout.open_name:
            self.builder.table.open_cells.append((number, layout.open_name))
        return True

    def _is_prose(self, text: str, layout: _Layout) -> bool:
        """Whether this is a message among the rows, such as `Resuming from step 500`."""
        if _NUMERIC_START.match(text):
            return False
        if self.header.separator == SPACES and layout.cells != len(self.header.names):
            return True
        cells = [text[start:end] for start, end in cell_spans(text, self.header.separator)]
        is_nonfinite = all(re.fullmatch(r"(?i)[+-]?(nan|inf)|", cell) for cell in cells)
        return not (is_nonfinite or any(map(_NUMERIC_START.match, cells)))

    def _layout_of(self, shape: str) -> _Layout:
        if shape not in self._layouts:
            self._layouts[shape] = self._parsed(shape)
        return self._layouts[shape]

    def _parsed(self, shape: str) -> _Layout:
        names, separator = self.header.names, self.header.separator
        spans = cell_spans(shape, separator)
        cells = [shape[start:end] for start, end in spans]
        if not any(cells):
            return _Layout(_Line.EMPTY)
        is_short = any(names[len(cells) :])
        if not any(cell.lstrip("' ").startswith("0") for cell in cells) or shape.lstrip().startswith("#"):
            line = _Line.WORDS
        elif (any(cells[len(names) :]) and not self.header.has_optional_cells) or (
            separator == SPACES and is_short
        ):
            line = _Line.MISFIT
        else:
            line = _Line.SHORT if is_short else _Line.ROW
        named = [Field(name, *span) for name, span in zip(names, spans, strict=False)]
        fields = tuple(field for field in named if is_needed(field.name, self.request.names))
        open_name = next((field.name for field in fields if field.end == len(shape)), None)
        return _Layout(line, fields, len(cells), open_name)


@lru_cache
def _folding_for(separator: str) -> Folding:
    """Only a cell's first character matters here, which keeps the shapes of a wide table few."""
    marks = f'{separator} \t"\n'.encode()
    classes = dict.fromkeys(b"0123456789", ord("0")) | dict.fromkeys(b"#/", ord("#")) | {m: m for m in marks}
    return Folding(
        lambda text: reduce(np.logical_and, (text != mark for mark in marks)),
        bytes(classes.get(byte, ord("a")) for byte in range(256)),
    )


def _with_whole_rows(request: Request, text: Text, separator: str, header_line: int) -> Iterator[bytes]:
    """A quoted cell may run on into the following lines. They are joined to it, and left empty."""
    opens_cell = re.compile(rb'(?!\s*(#|//))(?:.*%b)? *"(?:[^"]|"")*' % re.escape(separator).encode())
    held: list[bytes] = []
    number = 0
    for block in text:
        if not held and (text.is_open_ended or not _has_odd_quotes(block)):
            number += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            yield block
            continue
        whole = []
        for line in block.split(b"\n")[:-1]:
            number += 1
            is_odd = line.count(b'"') % 2
            if held and is_odd:
                whole += [b" ".join([*held, line]), *[b""] * len(held)]
                held.clear()
            elif held or (is_odd and number > header_line and opens_cell.fullmatch(line)):
                held.append(line)
            else:
                whole.append(line)
        if sum(map(len, held)) > BLOCK_BYTES:
            break
        if whole:
            yield b"\n".join(whole) + b"\n"
    if held:
        shown = shortened(decoded(held[0]), 60)
        raise request.error(
            f"line {number - len(held) + 1}: unbalanced quotes in {shown!r}; correct or delete it"
        )


def _has_odd_quotes(block: bytes) -> bool:
    """Whether any line has an odd number."""
    if b'"' not in block:
        return False
    return b'"' in block.translate(None, bytes(set(range(256)) - set(b'"\n'))).replace(b'""', b"")
