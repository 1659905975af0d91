"""The named numbers of a log, in the one form that every format is read into."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from gradtool.logs.columns import quantity_of
from gradtool.signals import Flags, Floats, Steps

Rows = Steps
_LINE_BITS = 40  # a row is a line's number, above which is its file's position


@dataclass(frozen=True)
class Column:
    rows: Rows  # rising
    values: Floats

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, kept: Flags | Rows | slice) -> Column:
        return Column(self.rows[kept], self.values[kept])

    def has(self, rows: Rows) -> Flags:
        return np.ones(len(rows), bool) if np.array_equal(rows, self.rows) else np.isin(rows, self.rows)

    def at(self, rows: Rows) -> Floats:
        """The value on each row, or else the last one above it, or else the first."""
        if np.array_equal(rows, self.rows):
            return self.values
        return self.values[np.maximum(np.searchsorted(self.rows, rows, side="right") - 1, 0)]

    def varies(self) -> bool:
        return bool((self.values != self.values[0]).any())


def joined(columns: Sequence[Column]) -> Column:
    rows = np.concatenate([column.rows for column in columns])
    values = np.concatenate([column.values for column in columns])
    return Column(rows, values).where(np.argsort(rows, kind="stable"))


class Format(Enum):
    TEXT = auto()
    RECORDS = auto()  # CSV or JSON
    EVENTS = auto()
    EXPORT = auto()  # a tracker's, with one value in each row


@dataclass
class Table:
    paths: tuple[str, ...]
    format: Format
    columns: dict[str, Column] = field(default_factory=dict)  # those that have a meaning, or were asked for
    names: dict[str, int] = field(default_factory=dict)  # every name, with a count of its numbers
    labels: dict[tuple[str, str], list[int]] = field(default_factory=dict)  # rows, by a name and its word
    faults: dict[str, list[tuple[int, str]]] = field(default_factory=dict)  # cells that are no numbers
    examples: list[tuple[str, list[int]]] = field(default_factory=list)  # a line of each kind, and their rows
    restarts: list[int] = field(default_factory=list)  # rows at which the job started again
    nan_warnings: list[tuple[int, str]] = field(default_factory=list)  # each with its quantity
    endings: list[tuple[int, str, str]] = field(default_factory=list)  # a line's row, kind and text
    last_routine_row: int = 0  # of ordinary output that follows one of those
    notices: list[str] = field(default_factory=list)
    row_label: str = "line {}"
    is_open_ended: bool = False

    def holding(self, *quantities: str) -> list[str]:
        return [name for name in self.columns if quantity_of(name) in quantities]

    def shows(self, pattern: str) -> bool:
        return any(re.search(pattern, line) for line, _ in self.examples)

    def rows_showing(self, pattern: str) -> Rows:
        """Of the lines with a figure that are of a kind that matches."""
        found = [row for line, rows in self.examples if re.search(pattern, line) for row in rows]
        return np.sort(np.array(found, np.int64))

    def with_columns(self, changes: Mapping[str, Column | None]) -> Table:
        """A column that is None or empty is removed."""
        columns = {**self.columns, **changes}
        return replace(self, columns={name: column for name, column in columns.items() if column})

    def without_rows(self, rows: Rows, names: Iterable[str]) -> Table:
        columns = {name: self.columns[name] for name in names}
        return self.with_columns({name: one.where(~np.isin(one.rows, rows)) for name, one in columns.items()})

    def between(self, first: float, end: float) -> Table:
        columns = {
            name: one.where((first <= one.rows) & (one.rows < end)) for name, one in self.columns.items()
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

    def tell(self, text: str, row: int = 0) -> None:
        self.notices.append(f"{self.path_of(row)}: {text}")


def in_sequence(tables: Sequence[Table], *, restarts: bool = True) -> Table:
    """One table with the rows of each in turn. `restarts` says that each was written by a new start of the job."""
    if len(tables) == 1:
        return tables[0]
    lead = max(tables, key=lambda table: len(table.columns))
    whole = Table((), lead.format, row_label=lead.row_label, is_open_ended=tables[-1].is_open_ended)
    parts: dict[str, list[Column]] = {}
    for table in tables:
        first = len(whole.paths) << _LINE_BITS
        whole.paths += table.paths
        whole.examples += [(line, [first + row for row in rows]) for line, rows in table.examples]
        whole.notices += table.notices
        whole.restarts += [first] * bool(restarts and parts and table.columns) + [
            first + row for row in table.restarts
        ]
        whole.nan_warnings += [(first + row, quantity) for row, quantity in table.nan_warnings]
        whole.endings += [(first + row, kind, text) for row, kind, text in table.endings]
        for name, count in table.names.items():
            whole.names[name] = whole.names.get(name, 0) + count
        for name, faults in table.faults.items():
            whole.faults.setdefault(name, []).extend((first + row, cell) for row, cell in faults)
        for name, column in table.columns.items():
            parts.setdefault(name, []).append(Column(first + column.rows, column.values))
    whole.columns = {name: joined(columns) for name, columns in parts.items()}
    return whole
