"""Logs with a row on a line, and the names on each: JSONL and printed output."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from gradtool.logs.columns import (
    EVALUATION,
    GRAD_NORM,
    GUESS,
    LOSS,
    SIGNALS,
    VALUE,
    is_needed,
    preference_of,
    quantity_of,
)
from gradtool.logs.endings import kind_of_ending
from gradtool.logs.formats import notices
from gradtool.logs.formats.dicts import DICT_START, dict_fields
from gradtool.logs.formats.header import COMMENT_MARKS
from gradtool.logs.formats.printed import plain, printed_fields
from gradtool.logs.formats.shapes import DIGITS, Field, Shapes, told_apart
from gradtool.logs.formats.source import BLOCK_BYTES, Request, Text, decoded
from gradtool.logs.table import Kind, Table, TableBuilder
from gradtool.names import some_of

_HINT = r"loss|norm|step|iter|epoch|lr|learning|scale|batch|nll|mse|entropy|trl|0/ *0"
_RESTART = re.compile(
    r"resum(ing|ed) (\w+ )?(from|at)|continuing training from|successfully loaded checkpoint"
    r"|restored all states|finished loading the checkpoint",
    re.IGNORECASE,
)
# A file is given up once this many bytes have had no training figure. A job of many ranks prints a great deal.
JSON_PATIENCE, _PRINTED_PATIENCE = 2 << 20, 16 << 20
_SHAPE_PATIENCE = 30_000  # or this many kinds of line
_MANY_ROWS = 20
_LONGEST_PRINTED_LINE = 20_000
# Samples and hashes give each line a shape of its own, unless they are blurred.
_LONG_STRING = re.compile(rb'": ?"(?![0-9/]+")(?=[^"]{8})([^"\\\n]*(?:\\.[^"\\\n]*)*)')
_HASH = re.compile(rb"(?<![\w.])([0-9a-f]{8,})(?![\w.])")
_FEW_SHAPES = 200
_MOST_NAMES = 1000
_MOST_ENDINGS = 5000  # of a block; each rank may print its own
_MOST_LAYOUTS = 100_000


class _Layout(NamedTuple):
    fields: tuple[Field, ...] = ()
    names: tuple[str, ...] = ()  # also of the fields that are not needed
    is_text: bool = False  # among JSON
    is_damaged: bool = False
    is_restart: bool = False
    is_ending: bool = False
    open_name: str | None = None  # of the number that the line ends in


def read_lines(request: Request, blocks: Iterable[bytes], kind: Kind, row_label: str = "line {}") -> Table:
    reader = _Reader(request, is_json=kind is not Kind.PRINTED)
    reader.builder.table.row_label = row_label
    patience = _PRINTED_PATIENCE if kind is Kind.PRINTED else JSON_PATIENCE
    first_row, size = 1, 0
    for block in blocks:
        first_row += reader.read(block, first_row, isinstance(blocks, Text) and blocks.is_open_ended)
        size += len(block)
        if (size > patience or reader.parsed_shapes > _SHAPE_PATIENCE) and not reader.has_figures():
            return replace(
                reader.builder.finished(kind), columns={}, extent=f"in its first {size / 1e6:.0f} MB, "
            )
    table = reader.builder.finished(kind)
    first = min((int(column.rows[0]) for column in table.columns.values()), default=first_row)
    if skipped := [number for number in reader.skipped if number > first]:
        request.tell(notices.text_skipped(skipped))
    if reader.damaged == [first_row - 1]:
        request.tell(notices.cut_short(first_row - 1))
    elif reader.damaged:
        request.tell(
            f"left out what is cut short or malformed: {table.row_label.format(some_of(reader.damaged))}"
        )
    return table


class _Reader:
    def __init__(self, request: Request, *, is_json: bool) -> None:
        self.request, self.is_json = request, is_json
        self.builder = TableBuilder(request.path)
        self.skipped: list[int] = []
        self.damaged: list[int] = []
        self._names: set[str] = set()
        self._layouts: dict[str, _Layout] = {}
        self._requested = request.names | {_folded(name) for name in request.names}
        self._hint = re.compile("|".join([_HINT, *(re.escape(name.lower()) for name in self._requested)]))
        self._numbered_words: set[str] = set()
        self._blurred: re.Pattern[bytes] | None = None
        self.parsed_shapes = 0

    def has_figures(self) -> bool:
        """Prose has a number after a word like `losses` now and then, and settings have a rate."""
        return any(
            name in self.request.names
            or (quantity_of(name) in (*SIGNALS, VALUE) and size >= _MANY_ROWS)
            or (quantity_of(name) in (LOSS, GRAD_NORM) and preference_of(name) < GUESS and size > 1)
            for name, size in self.builder.sizes().items()
        )

    def read(self, block: bytes, first_row: int, is_open: bool) -> int:
        """Gives the number of lines."""
        shapes, layouts = self._shaped(block)
        if any("}{" in shape or "} {" in shape for shape in shapes.distinct):  # two writers at once
            shapes, layouts = self._shaped(re.sub(rb"\} ?\{", b"}\n{", block))
        for name in dict.fromkeys(name for layout in layouts for name in layout.names):
            if name not in self._names and len(self._names) < _MOST_NAMES:
                self._names.add(name)
                self.builder.add_name(name if is_needed(name, self._requested) else _as_written(name, block))
        for name, column in shapes.columns([layout.fields for layout in layouts], first_row):
            self.builder.add(name, column)
        table = self.builder.table
        self.skipped += (shapes.lines_where(layout.is_text for layout in layouts) + first_row).tolist()
        self.damaged += (shapes.lines_where(layout.is_damaged for layout in layouts) + first_row).tolist()
        table.restarts += (shapes.lines_where(layout.is_restart for layout in layouts) + first_row).tolist()
        kept = shapes.lines_where(layout.is_ending for layout in layouts)[-_MOST_ENDINGS:].tolist()
        table.last_words += [(first_row + line, plain(shapes.text_of(line))) for line in kept]
        if is_open and (name := layouts[shapes.ids[-1]].open_name):
            table.open_cells.append((first_row + shapes.count - 1, name))
        return shapes.count

    def _shaped(self, block: bytes) -> tuple[Shapes, list[_Layout]]:
        """Folding would make one name of `loss_1` and `loss_2`, so such words are spared once they are met."""
        while True:
            patterns = list(map(_unfolding, sorted(self._numbered_words)))
            spared = re.compile("|".join(patterns).encode()) if patterns else None
            shapes = Shapes(block, DIGITS, spared, self._blurred)
            if not self._blurred and len(shapes.distinct) > max(_FEW_SHAPES, shapes.count // 4):
                self._blurred = _LONG_STRING if self.is_json else _HASH
                continue
            layouts = [self._layout_of(shape) for shape in shapes.distinct]
            if len(self._numbered_words) == len(patterns):
                return shapes, layouts

    def _layout_of(self, shape: str) -> _Layout:
        if shape not in self._layouts:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            self._layouts[shape] = self._parsed(shape)
            self.parsed_shapes += 1
        return self._layouts[shape]

    def _parsed(self, shape: str) -> _Layout:
        is_restart = not shape.startswith("{") and bool(_RESTART.search(shape, 0, 300))
        if self.is_json:
            return self._json_layout(shape)._replace(is_restart=is_restart)
        shape, layout = plain(shape), _Layout()
        if len(shape) <= _LONGEST_PRINTED_LINE and self._hint.search(shape.lower()):
            layout = self._printed_layout(shape)
        return layout._replace(is_restart=is_restart, is_ending=bool(kind_of_ending(shape)))

    def _json_layout(self, shape: str) -> _Layout:
        content = shape.lstrip(" \t,\x1e")
        if not content.startswith("{"):
            return _Layout(is_text=bool(content.strip("[], \t")) and not content.startswith(COMMENT_MARKS))
        if len(shape) > BLOCK_BYTES:
            return _Layout()
        if not (found := dict_fields(shape, len(shape) - len(content))):
            return _Layout(is_damaged=True)
        names = told_apart(field.name for field in found[0])
        return self._layout([field._replace(name=name) for field, name in zip(found[0], names, strict=True)])

    def _printed_layout(self, shape: str) -> _Layout:
        if not (start := DICT_START.search(shape)):
            layout = self._layout(printed_fields(shape))
            is_open = layout.fields and re.fullmatch(r"[eE][+-]?|,|", shape[layout.fields[-1].end :])
            return layout._replace(open_name=layout.fields[-1].name if is_open else None)
        around = printed_fields(shape[: start.start()])
        if found := dict_fields(shape, start.start()):
            inside, end = found
            self.builder.table.has_dicts |= any(field.name == "loss" for field in inside)
            return self._layout(inside + around + printed_fields(" " * end + shape[end:]))
        return self._layout(around)._replace(
            is_damaged=bool(re.search(r"""['"]loss['"]: ['"]?-?[0ni]""", shape))
        )

    def _layout(self, fields: list[Field]) -> _Layout:
        """Of a name that repeats, the first counts."""
        named: dict[str, Field] = {}
        for field in fields:
            name = decoded(field.name.encode("latin-1"))
            named.setdefault(name, field._replace(name=name))
        needed = [field for field in named.values() if is_needed(field.name, self._requested)]
        for name in (field.name for field in needed if quantity_of(field.name) != EVALUATION):
            # A nested key is written as its parts.
            for word in (name, *re.split(r"[/ ]", name)):
                if re.search(r"[0-9]", word) and re.search(r"[A-Za-z]", word):
                    self._numbered_words.add(_folded(word))
        return _Layout(tuple(sorted(needed, key=lambda field: field.start)), tuple(named))


def _as_written(name: str, block: bytes) -> str:
    """With the digits that were folded."""
    found = "0" in name and re.search(_unfolding(name).encode(), block)
    return decoded(found[0]) if found else name


def _unfolding(folded: str) -> str:
    return re.escape(folded).replace("0", "[0-9]+")


def _folded(name: str) -> str:
    return re.sub(r"[0-9]+", "0", name)
