"""The Table: a log's named columns of numbers, which every format is parsed into."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from gradtool.logs.columns import quantity_of
from gradtool.signals import Flags, Floats, Steps

Rows = Steps
_LINE_BITS = 40  # a row number holds the line in its low bits, and the file's index above them


@dataclass(frozen=True)
class Column:
    """One metric's values, and the rows that they are on."""

    rows: Rows  # ascending
    values: Floats

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, kept: Flags | Rows | slice) -> Column:
        return Column(self.rows[kept], self.values[kept])

    def has(self, rows: Rows) -> Flags:
        """Flags which of the given rows have a value."""
        return np.ones(len(rows), bool) if np.array_equal(rows, self.rows) else np.isin(rows, self.rows)

    def at(self, rows: Rows) -> Floats:
        """The value on each given row. A row without one gets the last value above it, or else the column's first."""
        if np.array_equal(rows, self.rows):
            return self.values
        return self.values[np.maximum(np.searchsorted(self.rows, rows, side="right") - 1, 0)]

    def varies(self) -> bool:
        return bool((self.values != self.values[0]).any())


def join_columns(columns: Sequence[Column]) -> Column:
    rows = np.concatenate([column.rows for column in columns])
    values = np.concatenate([column.values for column in columns])
    return Column(rows, values).where(np.argsort(rows, kind="stable"))


class Format(Enum):
    TEXT = auto()
    RECORDS = auto()  # CSV or JSON
    EVENTS = auto()
    EXPORT = auto()  # a tracker's export in long format, with one value in each row


@dataclass
class Table:
    """The parsed contents of one or more log files."""

    paths: tuple[str, ...]
    format: Format
    columns: dict[str, Column] = field(default_factory=dict)  # only recognised or requested names
    names: dict[str, int] = field(default_factory=dict)  # every name, with a count of its numbers
    labels: dict[tuple[str, str], list[int]] = field(default_factory=dict)  # rows by (column, text)
    bad_cells: dict[str, list[tuple[int, str]]] = field(default_factory=dict)  # (row, text) by column
    sample_lines: list[tuple[str, list[int]]] = field(default_factory=list)  # one line per template
    restarts: list[int] = field(default_factory=list)  # rows at which the job started again
    nan_warnings: list[tuple[int, str]] = field(default_factory=list)  # (row, quantity)
    endings: list[tuple[int, str, str]] = field(default_factory=list)  # (row, kind, text)
    last_routine_row: int = 0  # the last line of ordinary output after an ending
    notices: list[str] = field(default_factory=list)
    row_label: str = "line {}"
    has_unfinished_line: bool = False  # the last line has no newline

    def names_of(self, *quantities: str) -> list[str]:
        """The names of the columns that hold any of these quantities."""
        return [name for name in self.columns if quantity_of(name) in quantities]

    def has_line(self, pattern: str) -> bool:
        """Whether a printed line with a metric, or the file's first line, matches the pattern."""
        return any(re.search(pattern, line) for line, _ in self.sample_lines)

    def rows_matching(self, pattern: str) -> Rows:
        """The rows of the printed lines whose template matches the pattern."""
        found = [row for line, rows in self.sample_lines if re.search(pattern, line) for row in rows]
        return np.sort(np.array(found, np.int64))

    def with_columns(self, changes: Mapping[str, Column | None]) -> Table:
        """A copy with these columns replaced. A column that is None or empty is removed."""
        columns = {**self.columns, **changes}
        return replace(self, columns={name: column for name, column in columns.items() if column})

    def without_rows(self, rows: Rows, names: Iterable[str]) -> Table:
        """A copy in which the named columns lack these rows."""
        columns = {name: self.columns[name] for name in names}
        return self.with_columns({name: old.where(~np.isin(old.rows, rows)) for name, old in columns.items()})

    def between(self, first: float, end: float) -> Table:
        """A copy with only the rows from `first` up to `end`."""
        columns = {
            name: old.where((first <= old.rows) & (old.rows < end)) for name, old in self.columns.items()
        }
        return replace(
            self.with_columns(columns),
            restarts=[row for row in self.restarts if first <= row < end],
            nan_warnings=[warning for warning in self.nan_warnings if first <= warning[0] < end],
            endings=[ending for ending in self.endings if first <= ending[0] < end],
        )

    def path_of(self, row: int) -> str:
        return self.paths[row >> _LINE_BITS]

    def place_of(self, row: int) -> str:
        return self.row_label.format(row % (1 << _LINE_BITS))

    def add_notice(self, text: str, row: int = 0) -> None:
        self.notices.append(f"{self.path_of(row)}: {text}")


def concatenated(tables: Sequence[Table], *, restarts: bool = True) -> Table:
    """Concatenates tables. With `restarts`, each table counts as a new start of the job."""
    if len(tables) == 1:
        return tables[0]
    lead = max(tables, key=lambda table: len(table.columns))
    merged = Table(
        (), lead.format, row_label=lead.row_label, has_unfinished_line=tables[-1].has_unfinished_line
    )
    parts: dict[str, list[Column]] = {}
    for table in tables:
        first = len(merged.paths) << _LINE_BITS
        merged.paths += table.paths
        merged.sample_lines += [(line, [first + row for row in rows]) for line, rows in table.sample_lines]
        merged.notices += table.notices
        if restarts and parts and table.columns:
            merged.restarts.append(first)
        merged.restarts += [first + row for row in table.restarts]
        merged.nan_warnings += [(first + row, quantity) for row, quantity in table.nan_warnings]
        merged.endings += [(first + row, kind, text) for row, kind, text in table.endings]
        for name, count in table.names.items():
            merged.names[name] = merged.names.get(name, 0) + count
        for name, cells in table.bad_cells.items():
            merged.bad_cells.setdefault(name, []).extend((first + row, cell) for row, cell in cells)
        for name, column in table.columns.items():
            parts.setdefault(name, []).append(Column(first + column.rows, column.values))
    merged.columns = {name: join_columns(columns) for name, columns in parts.items()}
    return merged
