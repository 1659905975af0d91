"""Lines and tables, drawn by rich on a terminal and as plain aligned text anywhere else."""

from __future__ import annotations

import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple, TextIO

from gradtool.report.text import printable

_MOST_RICH_ROWS = 500  # rich lays out about 2,000 rows a second
_LEAST_NAME_WIDTH = 12
_GAP = 2


class Row(NamedTuple):
    cells: Sequence[str]
    style: str = ""  # a rich style


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


class _Lines:
    """Rows that wait for their columns' widths. Compressed in blocks, as there can be a million."""

    def __init__(self) -> None:
        self.count = 0
        self._blocks: list[bytes] = []
        self._latest: list[str] = []

    def append(self, line: str) -> None:
        self.count += 1
        self._latest.append(line)
        if len(self._latest) == 4096:
            self._blocks.append(zlib.compress("\n".join(self._latest).encode(), 1))
            self._latest = []

    def __iter__(self) -> Iterator[str]:
        for block in self._blocks:
            yield from zlib.decompress(block).decode().split("\n")
        yield from self._latest


class Screen:
    def __init__(self, stream: TextIO, terminal: bool) -> None:
        self._stream, self._terminal = stream, terminal
        self.width = shutil.get_terminal_size().columns if terminal else 100
        self.has_blocks = (stream.encoding or "utf-8").lower().startswith("utf")

    def line(self, text: str = "", style: str = "") -> None:
        if self._terminal and style:
            from rich.console import Console
            from rich.text import Text

            Console(file=self._stream).print(Text(printable(text), style), soft_wrap=True)
        else:
            self._stream.write(printable(text) + "\n")

    def paragraph(self, text: str, indent: str = "") -> None:
        """Wrapped on a terminal; one line, for grep, in a pipe."""
        import textwrap

        width = min(self.width, 110) - len(indent)
        for line in (
            textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)
            if self._terminal
            else [text]
        ):
            self.line(indent + line)

    def table(
        self,
        headings: Sequence[str],
        rows: Iterable[Row],
        *,
        left: Sequence[int] = (0,),
        continuing: Sequence[int] | None = None,
    ) -> list[int]:
        """Columns are right-aligned except for those in `left`. The first of those may fold; no figure ever does.

        Returns the columns' widths. Pass them as `continuing` to add rows under the table.
        """
        widths = list(continuing or map(_width, headings))
        packed = _Lines()
        for cells, style in rows:
            if not all(map(str.isprintable, cells)):
                cells = list(map(printable, cells))
            line = "\0".join((style, *cells))
            widths = list(map(max, widths, map(len if line.isascii() else _width, cells)))
            packed.append(line)
        names = widths[left[0]]
        fits = self.width - (sum(widths) - names) - _GAP * (len(widths) - 1) >= min(names, _LEAST_NAME_WIDTH)
        if self._terminal and not continuing and packed.count <= _MOST_RICH_ROWS and fits:
            self._rich_table(headings, [line.split("\0") for line in packed], left)
            return widths
        pattern = (" " * _GAP).join(
            f"{{:{'<' if at in left else '>'}{width}}}" for at, width in enumerate(widths)
        )
        for line in packed if continuing else chain(["\0".join(("", *headings))], packed):
            cells = line.split("\0")[1:]
            text = pattern.format(*cells) if line.isascii() else _padded(cells, widths, left)
            self._stream.write(text.rstrip() + "\n")
        return widths

    def _rich_table(self, headings: Sequence[str], rows: list[list[str]], left: Sequence[int]) -> None:
        from rich import box
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for at, heading in enumerate(headings):
            table.add_column(
                Text(heading),
                justify="left" if at in left else "right",
                no_wrap=at != left[0],
                overflow="fold",
            )
        for style, *cells in rows:
            table.add_row(*map(Text, cells), style=style or None)
        Console(file=self._stream, width=self.width).print(table)


def _padded(cells: Sequence[str], widths: Sequence[int], left: Sequence[int]) -> str:
    fillers = [" " * (width - _width(cell)) for cell, width in zip(cells, widths, strict=True)]
    padded = (
        cell + fill if at in left else fill + cell
        for at, (cell, fill) in enumerate(zip(cells, fillers, strict=True))
    )
    return (" " * _GAP).join(padded)
