"""Writes lines of text: wrapped and coloured in a terminal, and whole and plain in a pipe or file."""

from __future__ import annotations

import os
import shutil
from typing import TextIO

from gradtool.messages import printable
from gradtool.report.long_names import wrapped
from gradtool.report.text import width_of

ALARM, BOLD = "red", "bold"  # rich styles
_WIDEST_PARAGRAPH = 110


class Screen:
    """An output stream, with its width and whether it can show block characters."""

    def __init__(self, stream: TextIO, terminal: bool) -> None:
        self._stream, self.is_terminal = stream, terminal
        self.width = _columns(stream) if terminal else 100
        self.has_blocks = (stream.encoding or "utf-8").lower().startswith("utf")
        self._escapes: dict[str, list[str]] = {}

    def line(self, text: str = "", style: str = "") -> None:
        """Writes a line. It is wrapped in a terminal, and stays one line in a pipe, for grep."""
        self._wrap(printable(text), style, self.width)

    def paragraph(self, text: str, indent: str = "", style: str = "") -> None:
        """Like `line`, but wraps at a readable width even in a wide terminal."""
        self._wrap(indent + printable(text), style, min(self.width, _WIDEST_PARAGRAPH))

    def write(self, text: str, style: str = "") -> None:
        """Writes text unchanged. The caller must have escaped its control characters."""
        if style and self.is_terminal:
            text = text.join(self._escapes_of(style))
        self._stream.write(text + "\n")

    def _wrap(self, text: str, style: str, room: int) -> None:
        for line in wrapped(text, room) if self.is_terminal and width_of(text) > room else [text]:
            self.write(line, style)

    def _escapes_of(self, style: str) -> list[str]:
        """Returns the escape codes that go before and after styled text. Cached, since rich is slow for each line."""
        if style not in self._escapes:
            from rich.console import Console

            console = Console(file=self._stream)
            with console.capture() as captured:
                console.print("X", style=style, end="")
            self._escapes[style] = captured.get().split("X")
        return self._escapes[style]


def _columns(stream: TextIO) -> int:
    """Returns the terminal's width. It asks the stream itself, which may be stderr while stdout is a pipe."""
    try:
        columns = os.get_terminal_size(stream.fileno()).columns
    except (OSError, ValueError):
        columns = 0
    return shutil.get_terminal_size((columns or 80, 24)).columns
