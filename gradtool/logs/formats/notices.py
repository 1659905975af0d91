"""What the readers of text say about lines that they leave out."""

from __future__ import annotations

from gradtool.names import counted, some_of


def cut_short(number: int) -> str:
    return f"line {number} is cut short and was left out"


def text_skipped(numbers: list[int]) -> str:
    return f"skipped {counted(len(numbers), 'line')} of text among the rows (line {some_of(numbers)})"
