"""Finds the step of each row: as logged, added up over epochs, or else the row's number."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gradtool.attempts import attempt_starts
from gradtool.errors import DumpError
from gradtool.logs.columns import (
    BAR,
    COUNTER,
    EPISODE,
    EPOCH,
    LEADING,
    RANK,
    STEP,
    TOTAL,
    WEAK,
    meaning_of,
    run_and_key,
)
from gradtool.logs.table import Column, Format, Rows, Table
from gradtool.signals import Floats

ROW = "row"
NUMBERED = "it has no steps, so its rows are numbered from 1"
LEAST_SHARE = 0.25  # of a figure's rows that must have a counter, for it to be theirs
_LARGEST_STEP = 2.0**53


class Axis(NamedTuple):
    steps: Column
    unit: str = STEP
    name: str | None = None  # of the column that the steps come from
    is_reversed: bool = False  # the newest row comes first


def axis_of(table: Table, given: str | None, lead: Column, run: str) -> Axis:
    """`lead` is the best signal, and `run` is its run in an export of several."""
    epochs = epochs_of(table, lead)
    name = given or _counter_name(table, lead, epochs, run)
    if name and (steps := _whole_numbers(table, name, lead)):
        is_reversed = _is_newest_first(table, steps)
        return Axis(
            steps if is_reversed else _added_up(table, name, steps, lead, epochs), STEP, name, is_reversed
        )
    for unit in (EPISODE, EPOCH):
        counts = epochs_of(table, lead, unit)
        if counts and _has_one_row_each(table, counts, lead):
            table.tell(f"it counts only {unit}s, so each step here is an {unit}")
            return Axis(counts, unit, table.holding(unit)[0], _is_newest_first(table, counts))
    table.tell(NUMBERED)
    return Axis(_row_numbers(table, lead.rows, epochs), ROW)


def epochs_of(table: Table, lead: Column, unit: str = EPOCH) -> Column | None:
    columns = [table.columns[name] for name in table.holding(unit)]
    best = max(columns, key=lambda column: (column.has(lead.rows).sum(), len(column)), default=None)
    return (best.where(np.abs(best.values) < _LARGEST_STEP) or None) if best else None


def heads_rows(counter: Column, rows: Rows) -> bool:
    """Whether a counter is on a line of its own, above most of these rows."""
    headed = np.count_nonzero(np.diff(np.searchsorted(counter.rows, rows, side="right"), prepend=0))
    return bool(headed >= 2 and 2 * headed > len(rows))


def _counter_name(table: Table, lead: Column, epochs: Column | None, run: str) -> str | None:
    names = [name for name in table.holding(STEP) if run_and_key(name)[0] in ("", run)]
    beside = [name for name in names if table.columns[name].has(lead.rows).mean() >= LEAST_SHARE]
    usable = [name for name in beside if _counts_steps(table, name, lead, epochs)]
    if not usable and table.format is Format.TEXT and not (epochs and epochs.has(lead.rows).mean() > 0.5):
        above = [name for name in names if name != LEADING and heads_rows(table.columns[name], lead.rows)]
        usable = [name for name in above if _counts_steps(table, name, lead, epochs)]
    best = min(usable, key=meaning_of, default=None)
    others = [repr(name) for name in usable if name != best and meaning_of(name).preference < WEAK]
    if others and table.format is not Format.TEXT:
        table.tell(f"the step is read from {best!r}, not {', '.join(others)}")
    if best == "_step" or (best == "Step" and any(name.endswith("__MIN") for name in table.names)):
        table.tell(f"{best!r} is W&B's count of calls to `log`, which need not be the optimizer's steps")
    return best


def _counts_steps(table: Table, name: str, lead: Column, epochs: Column | None) -> bool:
    column = table.columns[name]
    is_beside = column.has(lead.rows)
    rows = lead.rows[is_beside] if is_beside.mean() >= LEAST_SHARE else lead.rows
    values = column.at(rows)
    is_weak = meaning_of(name).preference >= WEAK
    if len(rows) <= (1 if is_weak else 2):
        return name != LEADING
    rises, falls = np.count_nonzero(values[1:] > values[:-1]), np.count_nonzero(values[1:] < values[:-1])
    if (
        not is_weak and table.format is not Format.TEXT
    ):  # a tracker that is given no step stores 0 in every row
        return bool(rises + falls or table.holding(RANK))
    is_epoch = is_weak and epochs is not None and np.ptp(epochs.at(rows) - values) == 0
    is_whole = (values == np.floor(values)).mean() > 0.9
    least = len(rows) / 2 if name == LEADING else len(rows) / 1000  # a first number may be a rank
    return bool(is_whole and not is_epoch and rises > least and rises >= falls * (1.5 if is_weak else 1))


def _whole_numbers(table: Table, name: str, lead: Column) -> Column:
    column = table.columns[name]
    is_whole = (column.values == np.floor(column.values)) & (np.abs(column.values) < _LARGEST_STEP)
    odd = column.where(~is_whole & ~np.isnan(column.values) & lead.has(column.rows))
    if odd and table.format is not Format.TEXT:
        row = int(odd.rows[0])
        cause = f"{odd.values[0]:g} under {name!r} is not a whole number; --column step=NAME names another"
        raise DumpError(table.path_of(row), f"{table.place_of(row)}: {cause}")
    column = column.where(is_whole)
    if name == BAR:  # a bar that is reset still shows the last epoch's loss
        column = column.where((column.values > 0) | (np.maximum.accumulate(column.values) == 0))
    if name in (BAR, COUNTER) and TOTAL in table.columns and column:
        # An evaluation has a shorter bar of its own.
        totals = table.columns[TOTAL].at(column.rows)
        seen, counts = np.unique(totals[lead.has(column.rows)], return_counts=True)
        if len(seen):
            column = column.where(totals >= 0.9 * seen[5 * counts >= counts.max()].max())
    return column


def _is_newest_first(table: Table, counts: Column) -> bool:
    changes = np.diff(counts.values)
    return table.format is not Format.TEXT and bool((changes < 0).sum() > 2 * (changes > 0).sum())


def _has_one_row_each(table: Table, epochs: Column, lead: Column) -> bool:
    rows = lead.rows[_rows_of_each_rank(table, lead.rows)[0]]
    if (is_beside := epochs.has(rows)).mean() >= 0.5:
        rows = rows[is_beside]
    elif not (table.format is Format.TEXT and heads_rows(epochs, rows)):
        return False
    changes = np.diff(epochs.at(rows))
    # A bar that is drawn again, and each process's copy, repeat the loss too.
    repeats = np.count_nonzero((changes == 0) & (np.abs(np.diff(lead.at(rows))) > 0))
    is_counted = changes.any() or len(rows) == 1
    return bool(
        (epochs.values == np.floor(epochs.values)).all() and is_counted and repeats <= len(rows) // 10
    )


def _added_up(table: Table, name: str, steps: Column, lead: Column, epochs: Column | None) -> Column:
    """Puts steps on one axis, if the counter starts again with each epoch."""
    has_step = steps.has(lead.rows)
    rows = lead.rows[has_step if has_step.mean() >= LEAST_SHARE else lead.rows >= steps.rows[0]]
    counts = steps.at(rows)
    changes = np.diff(counts)
    if (changes >= 0).all():
        return steps
    stride = float(np.median(changes[changes > 0])) if (changes > 0).any() else 1.0
    totals = table.columns.get(TOTAL)
    total = float(np.median(totals.at(rows))) if totals and totals.has(rows).mean() > 0.5 else 0.0
    length = total if total >= counts.max() else round(counts.max() - counts.min() + stride)
    epoch = _epoch_at(epochs, rows) if epochs else np.zeros(len(rows))
    at_new_epoch = changes[np.diff(epoch) > 0]
    if 2 * np.count_nonzero(at_new_epoch < 0) <= len(at_new_epoch):
        # No epoch shows why it goes back. A resume goes back less far than a count of batches does.
        wraps = (changes < 0) & (counts[:-1] + 2 * stride >= length) & (counts[1:] <= counts.min() + stride)
        counts_batches = meaning_of(name).preference >= WEAK
        if len(at_new_epoch) or not wraps.any() or not counts_batches:
            return steps
        epoch = np.append(0.0, np.cumsum(wraps))
    table.tell(f"{name!r} starts again each epoch, so steps are added up, at {length:,.0f} an epoch")
    added = (epoch - min(epoch.min(), 1)) * length + counts
    return Column(rows, np.clip(added, -_LARGEST_STEP, _LARGEST_STEP))


def _epoch_at(epochs: Column, rows: Rows) -> Floats:
    """An epoch that is printed when it ends has rows before it."""
    return np.asarray(np.floor(epochs.at(rows)) - (rows < epochs.rows[0]))


def _row_numbers(table: Table, rows: Rows, epochs: Column | None) -> Column:
    """From 1. Where the epoch goes back, so do the numbers."""
    numbers = np.zeros(len(rows))
    for of_rank in _rows_of_each_rank(table, rows):
        numbers[of_rank] = _counted(epochs.at(rows[of_rank]) if epochs else np.zeros(len(of_rank)))
    return Column(rows, numbers)


def _rows_of_each_rank(table: Table, rows: Rows) -> list[Rows]:
    """As positions."""
    ranks = ranks_at(table, rows)
    return [np.flatnonzero(ranks == rank) for rank in np.unique(ranks)]


def ranks_at(table: Table, rows: Rows) -> Floats:
    """All 0 unless every row is labelled."""
    for name in table.holding(RANK):
        if table.columns[name].has(rows).all():
            return np.nan_to_num(table.columns[name].at(rows))
    return np.zeros(len(rows))


def _counted(epochs: Floats) -> Floats:
    numbers: list[Floats] = []
    history = epochs[:0]
    for attempt in np.split(epochs, attempt_starts(np.unique(epochs, return_inverse=True)[1])):
        kept = int(np.searchsorted(history, attempt[0]))
        numbers.append(np.arange(len(attempt), dtype=np.float64) + kept + 1)
        history = np.append(history[:kept], attempt)
    return np.concatenate(numbers)
