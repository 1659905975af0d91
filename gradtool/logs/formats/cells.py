"""Collects the cells of a log's rows, and converts them into columns of numbers."""

from __future__ import annotations

import contextlib
import itertools
import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from gradtool.logs.columns import LABELS, LR, SIGNALS, VALUE, quantity_of
from gradtool.logs.table import Column, Table, join_columns

_ABSENT = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "#n/a", "<na>", "none", "null", "no log"}
# `tensor(2.5, device='cuda:0')`, the first of `[0.1, 0.2]`, and a spreadsheet's `="2.5"` and `'-2.5`.
_WRAPPED = re.compile(r"(?:(?:tensor|array|np\.float\d+)\(\[?|\[ *|=\"+|')([^,\])\"]+).*")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,\s'\u2019]\d{3})+(\.\d*)?")
_ROUNDED_TO_0 = re.compile(r" *0[.,]00+ *")
_MOST_NAMES, _DEEPEST_KEY = 2000, 5


def number_in(cell: Any) -> float | None:
    """Parses a cell. Returns None for a missing value, and raises ValueError for other text."""
    text = unicodedata.normalize("NFKC", str(cell)).strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in _ABSENT:
        return None
    text = wrapped[1] if (wrapped := _WRAPPED.fullmatch(text)) else text
    if _THOUSANDS.fullmatch(text):
        text = re.sub(r"[^-\d.]", "", text)
    # NaN and Inf as YAML and Windows' C library spell them.
    text = re.sub(
        r"^(-?)(?:1\.#q?|\.)?(nan|inf)(?:\(\w*\)|0*)$", r"\1\2", text.replace("\N{INFINITY}", "inf")
    )
    return float(text)


def is_number(cell: Any) -> bool:
    try:
        return number_in(cell) is not None
    except ValueError:
        return False


class TableBuilder:
    """Builds a Table row by row. For speed, rows with the same names are converted together, a column at a time."""

    def __init__(self, table: Table, requested: Collection[str]) -> None:
        self.table, self.requested = table, requested
        self._waiting: dict[tuple[str, ...], tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
        self._parts: dict[str, list[Column]] = defaultdict(list)

    def add(self, row: int, names: tuple[str, ...], cells: Collection[Any]) -> None:
        """Queues a row. A cell whose name is empty is ignored."""
        rows, waiting = self._waiting[names]
        rows.append(row)
        waiting.extend(cells)  # one flat list is cheap for the garbage collector

    def flush(self) -> None:
        """Converts the queued rows."""
        for names, (rows, cells) in self._waiting.items():
            packed = array("q", rows)
            for at, name in enumerate(names):
                self.add_column(name, packed, cells[at :: len(names)])
        self._waiting.clear()

    def add_column(self, name: str, rows: Sequence[int], cells: Sequence[Any]) -> None:
        """Keeps the values of a recognised or requested column. Of any other, it only counts the numbers."""
        names = self.table.names
        if not name or (name not in names and len(names) > _MOST_NAMES and not quantity_of(name)):
            return
        if not all(cells):
            is_filled = [cell != "" and cell is not None for cell in cells]
            rows = list(itertools.compress(rows, is_filled))
            cells = list(itertools.compress(cells, is_filled))
        if cells and isinstance(cells[0], dict):
            self._add_nested(name, rows, cells)
            return
        names.setdefault(name, 0)
        if name not in self.requested and quantity_of(name) in LABELS:
            for row, cell in zip(rows, cells, strict=True):
                self.table.labels.setdefault((name, str(cell).strip()), []).append(row)
        elif name in self.requested or quantity_of(name):
            self._parts[name].append(column := self._numbers(name, rows, cells))
            names[name] += len(column)
        elif cells and is_number(cells[-1]):
            names[name] += len(cells)

    def _add_nested(self, name: str, rows: Sequence[int], cells: Sequence[Any]) -> None:
        inner: dict[str, list[tuple[int, Any]]] = defaultdict(list)
        for row, cell in zip(rows, cells, strict=True):
            for key, value in cell.items() if isinstance(cell, dict) else ():
                inner[key].append((row, value))
        for key, pairs in inner.items() if name.count("/") < _DEEPEST_KEY else ():
            self.add_column(f"{name}/{key}", *zip(*pairs, strict=True))

    def _numbers(self, name: str, rows: Sequence[int], cells: Sequence[Any]) -> Column:
        """Converts a column at once if `float` can, else cell by cell. A learning rate of `0.000` is missing."""
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            values = np.fromiter(map(float, cells), float, len(cells))
            are_booleans = bool(cells) and isinstance(cells[0], bool)
            if not are_booleans and (quantity_of(name) != LR or values.all()):
                return Column(np.array(rows, np.int64), values)
        found = {}
        for row, cell in zip(rows, cells, strict=True):
            try:
                is_rounded = quantity_of(name) == LR and _ROUNDED_TO_0.fullmatch(str(cell))
                if not is_rounded and (value := number_in(cell)) is not None:
                    found[row] = value
            except ValueError:
                self.table.bad_cells.setdefault(name, []).append((row, str(cell)[:200]))
        return Column(np.array(list(found), np.int64), np.array(list(found.values()), float))

    def has_metrics(self) -> bool:
        """Whether any training metric has been seen more than once."""
        names = (name for name, count in self.table.names.items() if count > 1)
        return any(name in self.requested or quantity_of(name) in (*SIGNALS, VALUE) for name in names)

    def finished(self) -> Table:
        self.flush()
        return self.table.with_columns({name: join_columns(parts) for name, parts in self._parts.items()})
