"""What every format is read into: named columns of cells that are not yet interpreted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradtool.errors import DumpError
from gradtool.logs.columns import quantity_of
from gradtool.signals import Flags

Rows = NDArray[np.int64]
Cells = NDArray[Any]  # byte strings as written, or floats where the format stores numbers
LINE_BITS = 40  # an origin is a file's index above these bits, and a line's number in them


class Kind(Enum):
    RECORDS = auto()  # CSV or JSON: each row was written as data
    TRAINER_STATE = auto()
    EVENTS = auto()
    EXPORT = auto()  # each row is one value of one quantity
    PRINTED = auto()  # rows lie among other text, some of which looks like them


@dataclass(frozen=True)
class Column:
    """An empty cell is left out."""

    rows: Rows  # rising
    cells: Cells

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, kept: Flags | Rows | slice) -> Column:
        if isinstance(kept, np.ndarray) and kept.dtype == bool and kept.all():
            return self
        return Column(self.rows[kept], self.cells[kept])

    def at(self, rows: Rows) -> tuple[Flags, Cells]:
        """Whether each row has a cell, and that cell, or else the one above it. The column is not empty."""
        if rows is self.rows or np.array_equal(rows, self.rows):
            return np.ones(len(rows), bool), self.cells
        above = np.maximum(np.searchsorted(self.rows, rows, side="right") - 1, 0)
        return self.rows.take(above) == rows, self.cells.take(above)

    def varies(self) -> bool:
        return bool((self.cells != self.cells[0]).any())

    def filled_at(self, rows: Rows) -> Flags:
        if np.array_equal(rows, self.rows):
            return np.ones(len(rows), bool)
        is_filled = np.zeros(max(rows.max(initial=0), self.rows.max(initial=0)) + 1, bool)
        is_filled[self.rows] = True
        return is_filled.take(rows)


@dataclass
class Table:
    paths: tuple[str, ...]
    kind: Kind
    columns: dict[str, Column]  # only those that may be needed
    names: list[str]  # all that the file has
    row_label: str = "line {}"
    restarts: list[int] = field(default_factory=list)  # rows at which the writer started again
    open_cells: list[tuple[int, str]] = field(default_factory=list)  # row and name: the file ends within it
    last_words: list[tuple[int, str]] = field(default_factory=list)  # row and text: the job gave up
    first_line: str = ""  # to describe a file that is not understood
    extent: str = ""  # how much of it was read, if it was given up
    has_dicts: bool = False  # its printed losses are in dicts
    origins: Rows | None = None  # of each row, once several files are merged; else a row is its line

    def holding(self, quantity: str) -> list[str]:
        return [name for name in self.columns if quantity_of(name) == quantity]

    def path_of(self, row: int) -> str:
        return self.paths[self._origin(row) >> LINE_BITS]

    def place_of(self, row: int) -> str:
        return self.row_label.format(self._origin(row) & ((1 << LINE_BITS) - 1))

    def error(self, cause: str) -> DumpError:
        return DumpError(self.paths[0], cause)

    def _origin(self, row: int) -> int:
        return int(row if self.origins is None else self.origins[row])


def joined(parts: list[Column]) -> Column:
    """Parts of one column, in any order."""
    if len(parts) == 1:
        return parts[0]
    cells = [part.cells for part in parts]
    if len({part.dtype.kind for part in cells}) > 1:
        cells = [part.astype(np.bytes_) for part in cells]
    column = Column(np.concatenate([part.rows for part in parts]), np.concatenate(cells))
    return (
        column
        if (column.rows[1:] >= column.rows[:-1]).all()
        else column.where(np.argsort(column.rows, kind="stable"))
    )


def rows_of_any(columns: Collection[Column]) -> Rows:
    is_filled = np.zeros(max(column.rows.max(initial=0) for column in columns) + 1, bool)
    for column in columns:
        is_filled[column.rows] = True
    return np.flatnonzero(is_filled)


def indices_by_value(cells: Cells) -> list[Rows]:
    """For each distinct value, where it is."""
    if (cells == cells[0]).all():
        return [np.arange(len(cells))]
    order = np.argsort(cells, kind="stable")
    return np.split(order, np.flatnonzero(cells[order[1:]] != cells[order[:-1]]) + 1)


class TableBuilder:
    """Collects a file's columns piece by piece."""

    def __init__(self, path: str) -> None:
        self.table = Table((path,), Kind.RECORDS, {}, [])
        self._parts: dict[str, list[Column]] = defaultdict(list)
        self._names: dict[str, None] = {}

    def add_name(self, name: str) -> None:
        self._names[name] = None

    def add(self, name: str, part: Column) -> None:
        self.add_name(name)
        if len(part):
            self._parts[name].append(part)

    def sizes(self) -> dict[str, int]:
        return {name: sum(map(len, parts)) for name, parts in self._parts.items()}

    def finished(self, kind: Kind) -> Table:
        self.table.kind = kind
        self.table.names = list(self._names)
        self.table.columns = {
            name: joined(self._parts.pop(name)) for name in self._names if name in self._parts
        }
        return self.table
