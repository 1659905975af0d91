"""Draws tables. In a narrow terminal, names are shortened or moved to a line of their own; numbers are never cut."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from gradtool.messages import printable
from gradtool.report.long_names import SharedEnds, shared_ends, split_to_fit
from gradtool.report.screen import Screen
from gradtool.report.text import width_of

_GAP = "  "
_INDENT = "  "
_BLOCK_ROWS = 512
_MOST_ROWS_UNDER_HEAD = 20  # so that the layer's number stays on the screen
_BEFORE_REMARK = re.compile(r"(?= \()")  # as in `lm_head.weight (x3.1)`


class Row(NamedTuple):
    cells: Sequence[str]
    style: str = ""  # a rich style


def draw_table(
    screen: Screen,
    headings: Sequence[str],
    rows: Iterable[Row],
    *,
    left: Sequence[int] = (0,),
    names: Sequence[int] | None = None,
) -> None:
    """Draws a whole table. `left` lists the left-aligned columns; by default the first of them holds the names."""
    Table(screen, headings, left, left[:1] if names is None else names).draw(rows, is_last=True)


class _RowBuffer:
    """Buffers rows until the columns' widths are known. They are compressed, since there can be a million."""

    def __init__(self, rows: Iterable[Row], widths: list[int]) -> None:
        self._blocks: list[bytes] = []
        self.widths, self.count = list(widths), 0
        pending = iter(rows)
        while block := list(islice(pending, _BLOCK_ROWS)):
            cells, styles = zip(*block, strict=True)
            columns = [self._measured(at, column) for at, column in enumerate(zip(*cells, strict=True))]
            lines = map("\0".join, zip(styles, *columns, strict=True))
            self._blocks.append(zlib.compress("\n".join(lines).encode(), 1))
            self.count += len(block)

    def _measured(self, at: int, column: Sequence[str]) -> Sequence[str]:
        """Widens the column to fit these cells, and returns them with control characters escaped."""
        text = "".join(column)
        if not text.isprintable():
            column = list(map(printable, column))
        self.widths[at] = max(self.widths[at], *map(len if text.isascii() else width_of, column))
        return column

    def blocks(self) -> Iterator[list[str]]:
        return (zlib.decompress(block).decode().split("\n") for block in self._blocks)

    def lines(self) -> Iterator[str]:
        return chain.from_iterable(self.blocks())

    def column(self, at: int) -> Iterator[str]:
        return (line.split("\0")[at + 1] for line in self.lines())


class Table:
    """A table that can be drawn in several batches of rows.

    `left` lists the left-aligned columns, and `names` those that hold names or paths: the first, the last, or both.
    The names' shared prefix and suffix come from `known_names` if given, and else from the first batch.
    """

    def __init__(
        self,
        screen: Screen,
        headings: Sequence[str],
        left: Sequence[int],
        names: Sequence[int],
        known_names: Sequence[str] = (),
    ) -> None:
        self._screen, self._headings, self._left, self._names = screen, headings, left, names
        self._widths, self._has_headings = list(map(width_of, headings)), False
        self._known_names = known_names
        self._shown = list(range(len(headings)))
        self._ends: dict[int, SharedEnds] = {}
        self._head, self._rows_under_head = "", 0

    def draw(self, rows: Iterable[Row], *, is_last: bool) -> None:
        """Draws a batch of rows, and before the first batch the headings."""
        pending = _RowBuffer(rows, self._widths)
        self._widths = [
            self._widths[at] if at in self._ends else width for at, width in enumerate(pending.widths)
        ]
        if self._screen.is_terminal:
            self._draw_fitted(pending, is_last)
        else:
            self._draw_whole(pending)
        self._has_headings = True

    def _draw_whole(self, rows: _RowBuffer) -> None:
        pattern = _GAP.join(
            f"%{-width if at in self._left else width}s" for at, width in enumerate(self._widths)
        )

        def padded(line: str) -> str:
            cells = line.split("\0")[1:]
            return (pattern % tuple(cells)).rstrip() if line.isascii() else self._padded(cells)

        if not self._has_headings:
            self._screen.write(self._padded(self._headings))
        for block in rows.blocks():
            self._screen.write("\n".join(map(padded, block)))

    def _draw_fitted(self, rows: _RowBuffer, is_last: bool) -> None:
        if not self._has_headings:
            self._shorten_names(rows)
            if is_last and self._excess > 0 and rows.count > 2:
                self._drop_uniform_columns(rows)
        if 0 in self._names:
            self._widths[0] = max(self._widths[0] - max(self._excess, 0), width_of(self._headings[0]))
        if not self._has_headings:
            self._screen.write(self._padded(self._headings), "bold")
            rule = "─" if self._screen.has_blocks else "-"
            self._screen.write(rule * (self._screen.width + min(self._excess, 0)))
        for line in rows.lines():
            style, *cells = line.split("\0")
            for at in self._ends:
                cells[at] = self._short(at, cells[at])
            self._draw_row(cells, style)

    @property
    def _excess(self) -> int:
        """By how many cells the table is wider than the terminal."""
        return sum(self._widths[at] + len(_GAP) for at in self._shown) - len(_GAP) - self._screen.width

    def _shorten_names(self, rows: _RowBuffer) -> None:
        """Replaces the names' shared prefix and suffix with a mark, and prints a legend for it."""
        for at in self._names:
            sample = islice(rows.column(at), 0, None, rows.count // 2000 + 1)
            names = self._known_names or [_BEFORE_REMARK.split(cell)[0] for cell in sample]
            ends = shared_ends(names, "…" if self._screen.has_blocks else "~")
            if ends.is_long or (self._excess > 0 and ends.legend):
                self._ends[at] = ends
                cells = chain([self._headings[at]], (self._short(at, cell) for cell in rows.column(at)))
                self._widths[at] = max(map(width_of, cells))
                self._screen.line(ends.legend, "dim")

    def _short(self, at: int, cell: str) -> str:
        name, *remarks = _BEFORE_REMARK.split(cell)
        return "".join([self._ends[at].short(name), *remarks])

    def _drop_uniform_columns(self, rows: _RowBuffer) -> None:
        """Hides the columns that are the same in every row, and states their values once above the table."""
        uniform = []
        for at in range(1, len(self._headings)):
            cells = filter(None, rows.column(at))
            if at not in self._names and (first := next(cells, "")) and all(cell == first for cell in cells):
                self._shown.remove(at)
                uniform.append(f"{self._headings[at]} {first}")
        if uniform:
            self._screen.line(f"in every row: {', '.join(uniform)}", "dim")

    def _draw_row(self, cells: list[str], style: str) -> None:
        if 0 in self._names:
            cells[0] = self._under_head(cells[0], style)
        line, last = self._padded(cells), len(cells) - 1
        if last and last in self._left and width_of(line) > self._screen.width:
            if start := self._padded([*cells[:last], ""]):
                self._screen.write(start, style)
            indent = max(self._screen.width - max(self._widths[last], width_of(cells[last])), len(_INDENT))
            self._screen.line(" " * indent + cells[last], style)
        else:
            self._screen.write(line, style)

    def _under_head(self, name: str, style: str) -> str:
        """Moves the start of a long name to a line of its own, and returns the rest. Later rows may share that line."""
        room = self._widths[0] - len(_INDENT)
        rest = name.removeprefix(self._head)
        if rest and rest != name and self._head.endswith((".", "/")) and width_of(rest) <= room:
            if self._rows_under_head < _MOST_ROWS_UNDER_HEAD:
                self._rows_under_head += 1
                return _INDENT + rest
        elif width_of(name) <= self._widths[0]:
            self._head = ""
            return name
        else:
            self._head, rest = split_to_fit(name, room)
        self._screen.line(self._head, style)
        self._rows_under_head = 1
        return _INDENT + rest

    def _padded(self, cells: Sequence[str]) -> str:
        def padded(at: int) -> str:
            filler = " " * (self._widths[at] - width_of(cells[at]))
            return cells[at] + filler if at in self._left else filler + cells[at]

        return _GAP.join(map(padded, self._shown)).rstrip()
