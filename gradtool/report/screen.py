"""Lines and tables: fitted to a terminal, and whole and plain anywhere else."""

from __future__ import annotations

import os
import shutil
from typing import TextIO

from gradtool.messages import printable
from gradtool.report.long_names import wrapped
from gradtool.report.text import width_of

_WIDEST_PARAGRAPH = 110


class Screen:
    def __init__(self, stream: TextIO, terminal: bool) -> None:
        self._stream, self.is_terminal = stream, terminal
        self.width = _columns(stream) if terminal else 100
        self.has_blocks = (stream.encoding or "utf-8").lower().startswith("utf")
        self._escapes: dict[str, list[str]] = {}

    def line(self, text: str = "", style: str = "") -> None:
        """Wrapped on a terminal, if it must be; one line, for grep, in a pipe."""
        self._wrap(printable(text), style, self.width)

    def paragraph(self, text: str, indent: str = "", style: str = "") -> None:
        """The same, in lines that are short enough to read."""
        self._wrap(indent + printable(text), style, min(self.width, _WIDEST_PARAGRAPH))

    def write(self, text: str, style: str = "") -> None:
        """Printable lines, as they are."""
        if style and self.is_terminal:
            text = text.join(self._escapes_of(style))
        self._stream.write(text + "\n")

    def _wrap(self, text: str, style: str, room: int) -> None:
        for line in wrapped(text, room) if self.is_terminal and width_of(text) > room else [text]:
            self.write(line, style)

    def _escapes_of(self, style: str) -> list[str]:
        """What goes before and after the text. Asked of rich once, since it is slow to print each line."""
        if style not in self._escapes:
            from rich.console import Console

            console = Console(file=self._stream)
            with console.capture() as captured:
                console.print("X", style=style, end="")
            self._escapes[style] = captured.get().split("X")
        return self._escapes[style]


def _columns(stream: TextIO) -> int:
    """The stream may be stderr, while stdout is a pipe."""
    try:
        own = os.get_terminal_size(stream.fileno()).columns
    except (OSError, ValueError):
        own = 0
    return shutil.get_terminal_size((own or 80, 24)).columns
