"""Several files of one run as one table, with their rows in the order in which they were written."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gradtool.logs.columns import CLOCK, RANK, SIGNALS, STEP, VALUE
from gradtool.logs.numbers import numbers_in
from gradtool.logs.table import LINE_BITS, Column, Kind, Rows, Table, joined, rows_of_any
from gradtool.names import natural_key

_RANK_IN_NAME = re.compile(r"rank[-_.]?([0-9]+)", re.IGNORECASE)


def merged(tables: list[Table], notify: Callable[[str], None]) -> Table:
    if len(tables) > 1:
        tables = _in_order(_usable_together(tables, notify))
    if len(tables) == 1:
        return tables[0]
    lines = [rows_of_any(table.columns.values()) for table in tables]
    ranks = _ranks(tables)
    names = [name for table in tables for name in _signals(table)]
    # Of files that were written side by side, what each has before its steps go back is the first attempt.
    is_side_by_side = len(names) == len(set(names)) or len(set(ranks)) == len(tables)
    laps = [_laps(table, rows) * is_side_by_side for table, rows in zip(tables, lines, strict=True)]
    order = np.argsort(np.concatenate(laps), kind="stable")
    origins = np.concatenate([rows + (index << LINE_BITS) for index, rows in enumerate(lines)])[order]
    new_rows = np.split(np.argsort(order, kind="stable"), np.cumsum([len(rows) for rows in lines[:-1]]))

    whole = replace(tables[0], paths=(), names=[], restarts=[], open_cells=[], last_words=[], origins=origins)
    parts: dict[str, list[Column]] = defaultdict(list)
    met: set[str] = set()
    for table, old, new, rank in zip(tables, lines, new_rows, ranks, strict=True):
        if rank == ranks[0] and not _signals(table).isdisjoint(met):
            whole.restarts.append(int(new[0]))
        met |= _signals(table)
        whole.restarts += new[
            np.searchsorted(old, [row for row in table.restarts if row <= old[-1]])
        ].tolist()
        whole.open_cells += [(int(new[old == row][0]), name) for row, name in table.open_cells if row in old]
        # Only what follows a file's last row is its ending, and it belongs to that row.
        last = max(int(table.columns[name].rows[-1]) for name in _signal_names(table) or table.columns)
        whole.last_words += [(int(new[-1]), text) for row, text in table.last_words if row >= last]
        whole.paths += table.paths
        whole.names = list(dict.fromkeys(whole.names + table.names))
        whole.has_dicts |= table.has_dicts
        for name, column in table.columns.items():
            parts[name].append(Column(new[np.searchsorted(old, column.rows)], column.cells))
        if len(set(ranks)) > 1 and not table.holding(RANK):
            parts[RANK].append(Column(new, np.full(len(new), float(rank))))
    whole.columns = {name: joined(columns) for name, columns in parts.items()}
    return whole


def _usable_together(tables: list[Table], notify: Callable[[str], None]) -> list[Table]:
    """A job that died before its first step leaves a file with nothing to merge."""
    usable = [table for table in tables if table.columns]
    if any(map(_signal_names, usable)):
        for table in filter(_is_unnamed, usable):
            notify(f"{table.paths[0]}: passed over, since its name does not say what its values are")
        usable = [table for table in usable if not _is_unnamed(table)]
    data = [table for table in usable if table.kind is not Kind.PRINTED]
    if not any(table.holding(STEP) and _signal_names(table) for table in data):
        return usable or tables[:1]
    for table in usable:
        if table.kind is Kind.PRINTED:
            notify(f"{table.paths[0]}: passed over, since {data[0].paths[0]} has the run as data")
    return data


def _is_unnamed(table: Table) -> bool:
    return table.kind is Kind.EXPORT and bool(table.holding(VALUE))


def _signals(table: Table) -> set[str]:
    """What a later file has too, if it takes over from this one. Each export is one of many."""
    return _signal_names(table) if table.kind is Kind.EXPORT else set(filter(table.holding, SIGNALS))


def _signal_names(table: Table) -> set[str]:
    return {name for quantity in SIGNALS for name in table.holding(quantity)}


def _in_order(tables: list[Table]) -> list[Table]:
    if all(map(_time_span, tables)):
        return sorted(tables, key=lambda table: _time_span(table)[0])
    # A shell puts slurm-10.out before slurm-9.out.
    if len({re.sub(r"[0-9]+", "", table.paths[0]) for table in tables}) == 1:
        return sorted(tables, key=lambda table: natural_key(table.paths[0]))
    return tables


def _time_span(table: Table) -> list[float]:
    """When its first and last rows were written, if it says."""
    for name in table.holding(CLOCK):
        times = numbers_in(table.columns[name].where(np.array([0, -1]))).column.cells
        if len(times) == 2:
            return sorted(times.tolist())
    return []


def _ranks(tables: list[Table]) -> list[int]:
    """From the files' names, or else from event files that were written to at the same time."""
    named = [_RANK_IN_NAME.findall(table.paths[0]) for table in tables]
    if all(named):
        return [int(numbers[-1]) for numbers in named]
    ranks = [0]
    for earlier, later in itertools.pairwise(tables):
        are_alike = later.kind is earlier.kind is Kind.EVENTS and _signal_names(later) & _signal_names(
            earlier
        )
        ranks.append(ranks[-1] + 1 if are_alike and _time_span(later)[0] < _time_span(earlier)[1] else 0)
    return ranks


def _laps(table: Table, rows: Rows) -> Rows:
    """How often the steps have gone back, at each row."""
    for name in table.holding(STEP):
        if len(steps := numbers_in(table.columns[name]).column):
            of_rows = steps.at(rows)[1]
            laps: Rows = np.cumsum(np.append(False, of_rows[1:] < of_rows[:-1]))
            return laps if 2 * laps[-1] < len(rows) else np.zeros_like(rows)
    return np.zeros_like(rows)
