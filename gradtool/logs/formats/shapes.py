"""Cutting cells out of a million lines without parsing each.

A line's shape is its text with each run of digits folded into one `0`. A log has few shapes, and lines
of one shape have their cells in the same places. So each shape is parsed once, and numpy does the rest.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradtool.logs.formats.source import decoded
from gradtool.logs.table import Cells, Column, Rows
from gradtool.signals import Flags

Bytes = NDArray[np.uint8]
WIDEST_CELL = 96  # no number is longer, and one long cell would widen its whole column


class Field(NamedTuple):
    name: str
    start: int
    end: int


class Folding(NamedTuple):
    is_folded: Callable[[Bytes], Flags]  # a run of these bytes shows as its first alone
    symbols: bytes  # and as this, through `bytes.translate`


def _is_digit(text: Bytes) -> Flags:
    return text - np.uint8(ord("0")) < 10


DIGITS = Folding(_is_digit, bytes.maketrans(b"123456789", b"0" * 9))


class Shapes:
    """The lines of a block. Shapes are Latin-1, so that a character is a byte."""

    def __init__(
        self,
        block: bytes,
        rule: Folding,
        spared: re.Pattern[bytes] | None = None,
        blurred: re.Pattern[bytes] | None = None,
    ) -> None:
        """What `spared` matches is shown as it is, and the group in `blurred` as a number."""
        self._block = block
        self._bytes = np.frombuffer(block + bytes(WIDEST_CELL), np.uint8)
        text = _with_signs_as_digits(self._bytes)[: len(block)]
        for match in blurred.finditer(block) if blurred else ():
            text[match.start(1) : match.end(1)] = ord("0")
        folded = rule.is_folded(text)
        for match in spared.finditer(block) if spared else ():
            folded[match.start() : match.end()] = False
        shown = np.ones(len(block), bool)
        np.logical_not(folded[1:] & folded[:-1], out=shown[1:])
        self._offsets = np.flatnonzero(shown)  # in the block, of each character of the shapes
        originals = text.take(self._offsets)
        symbols = originals.tobytes().translate(rule.symbols)
        if spared:
            symbols = np.where(folded[self._offsets], np.frombuffer(symbols, np.uint8), originals).tobytes()
        self._starts = np.append(0, np.flatnonzero(originals == ord("\n")) + 1)
        self.count = len(self._starts) - 1
        known: dict[bytes, int] = defaultdict(itertools.count().__next__)
        self.ids = np.fromiter(map(known.__getitem__, symbols.split(b"\n")), np.int64, self.count)
        self.distinct = [shape.decode("latin-1") for shape in known]

    def text_of(self, line: int) -> str:
        start, end = self._offsets[self._starts[line]], self._offsets[self._starts[line + 1] - 1]
        return decoded(self._block[start:end])

    def lines_where(self, of_shape: Iterable[object]) -> Rows:
        return np.flatnonzero(np.fromiter(map(bool, of_shape), bool, len(self.distinct))[self.ids])

    def columns(
        self, fields: Sequence[Iterable[Field]], first_row: int, start: int = 0, end: int | None = None
    ) -> Iterator[tuple[str, Column]]:
        """The cells of those lines, given the fields of each distinct shape."""
        spans: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
        for shape, of_shape in enumerate(fields):
            for name, *span in of_shape:
                spans[name].append((shape, span[0], span[1]))
        ids, line_starts = self.ids[start:end], self._starts[:-1][start:end]
        rows = np.arange(len(ids)) + start + first_row
        for name, found in spans.items():
            shapes, *bounds = np.array(found).T
            starts, ends = by_shape = np.zeros((2, len(fields)), np.int64)
            by_shape[:, shapes] = bounds
            is_filled = ends > starts
            kept = slice(None) if is_filled.all() else np.flatnonzero(is_filled.take(ids))
            at, of_line = line_starts[kept], ids[kept]
            if len(at):
                first, last = (self._offsets.take(at + edge.take(of_line)) for edge in (starts, ends))
                yield name, Column(rows[kept], self._cut(first, last))

    def _cut(self, starts: Rows, ends: Rows) -> Cells:
        lengths = np.minimum(ends - starts, WIDEST_CELL)
        width = int(lengths.max())
        windows = np.ndarray(len(self._block), f"S{width}", self._bytes, strides=(1,))  # one from each byte
        cells = windows[starts]
        text = cells.view(np.uint8).reshape(-1, width)
        text *= np.tri(width + 1, width, -1, np.uint8).take(lengths, axis=0)
        return cells


def _with_signs_as_digits(text: Bytes) -> Bytes:
    """Otherwise each number's sign and exponent would double the shapes of a wide row."""
    text = text.copy()
    signs = np.flatnonzero(text == ord("-"))
    signs = signs[_is_digit(text.take(signs + 1))]
    before = text.take(signs - 1)
    exponents = signs[((before | 32) == ord("e")) & _is_digit(text.take(signs - 2))]
    is_hyphen = _is_digit(before) | ((before | 32) - np.uint8(ord("a")) < 26)
    text[signs[~is_hyphen]] = text[exponents] = text[exponents - 1] = ord("0")
    return text


def told_apart(names: Iterable[str]) -> Iterator[str]:
    """A name that repeats becomes `loss (2)`, so that it can be asked for."""
    seen: Counter[str] = Counter()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 or not name else f"{name} ({seen[name]})"
