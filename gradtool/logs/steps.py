"""Finds the step of each row: as logged, added up over epochs, or else the row's number."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gradtool.attempts import attempt_starts
from gradtool.logs.columns import (
    BAR,
    COUNTER,
    EPISODE,
    EPOCH,
    LEADING,
    RANK,
    STEP,
    TOTAL,
    WEAK_COUNTER,
    meaning_of,
    run_and_key,
)
from gradtool.logs.errors import AmbiguousColumn
from gradtool.logs.table import Column, Format, Rows, Table
from gradtool.series import noise
from gradtool.signals import Flags, Floats

ROW = "row"
NUMBERED = "the log has no step column, so its rows are numbered from 1"
LEAST_SHARE = 0.25  # of a metric's rows that must have a counter, for the counter to apply to it
_LARGEST_STEP = 2.0**53
_LEVEL_ROWS = 3  # whose median is the loss's level at the start or end of an epoch
_PROGRESS_SIGMAS = 5  # by which the loss must have moved, for a restart to be visible


class Axis(NamedTuple):
    """The step of each row, and what the steps count."""

    steps: Column
    unit: str = STEP
    name: str | None = None  # of the column that the steps come from
    is_reversed: bool = False  # the newest row comes first


def axis_of(table: Table, given: str | None, lead: Column, run: str) -> Axis:
    """Finds the steps in a step counter, else in an epoch or episode counter, else by numbering the rows.

    `given` is a column that must be used, `lead` is the main signal, and `run` is its run in an export of several.
    """
    epochs = epochs_of(table, lead)
    name = given or _counter_name(table, lead, epochs, run)
    if name and (steps := _whole_numbers(table, name, lead)):
        is_reversed = _is_newest_first(table, steps)
        return Axis(
            steps if is_reversed else _cumulative_steps(table, name, steps, lead, epochs),
            STEP,
            name,
            is_reversed,
        )
    for unit in (EPISODE, EPOCH):
        counts = epochs_of(table, lead, unit)
        if counts and _has_one_row_each(table, counts, lead):
            table.add_notice(f"the log counts only {unit}s, so each step in this report is an {unit}")
            return Axis(counts, unit, table.names_of(unit)[0], _is_newest_first(table, counts))
    table.add_notice(NUMBERED)
    return Axis(_row_numbers(table, lead.rows, epochs), ROW)


def epochs_of(table: Table, lead: Column, unit: str = EPOCH) -> Column | None:
    """The epoch or episode column that shares the most rows with the main signal."""
    columns = [table.columns[name] for name in table.names_of(unit)]
    best = max(columns, key=lambda column: (column.has(lead.rows).sum(), len(column)), default=None)
    return (best.where(np.abs(best.values) < _LARGEST_STEP) or None) if best else None


def is_heading_of(counter: Column, rows: Rows) -> bool:
    """Whether a counter is on a line of its own, above most of these rows."""
    headed = np.count_nonzero(np.diff(np.searchsorted(counter.rows, rows, side="right"), prepend=0))
    return bool(headed >= 2 and 2 * headed > len(rows))


def _counter_name(table: Table, lead: Column, epochs: Column | None, run: str) -> str | None:
    """The best column that counts the main signal's steps."""
    names = [name for name in table.names_of(STEP) if run_and_key(name)[0] in ("", run)]
    beside = [name for name in names if table.columns[name].has(lead.rows).mean() >= LEAST_SHARE]
    usable = [name for name in beside if _counts_steps(table, name, lead, epochs)]
    if not usable and table.format is Format.TEXT and not (epochs and epochs.has(lead.rows).mean() > 0.5):
        above = [name for name in names if name != LEADING and is_heading_of(table.columns[name], lead.rows)]
        usable = [name for name in above if _counts_steps(table, name, lead, epochs)]
    best = min(usable, key=meaning_of, default=None)
    others = [repr(name) for name in usable if name != best and meaning_of(name).preference < WEAK_COUNTER]
    if others and table.format is not Format.TEXT:
        table.add_notice(f"the step is read from {best!r}, not {', '.join(others)}")
    if best == "_step" or (best == "Step" and any(name.endswith("__MIN") for name in table.names)):
        table.add_notice(
            f"{best!r} is W&B's count of calls to `log`, which need not be the optimizer's steps"
        )
    return best


def _counts_steps(table: Table, name: str, lead: Column, epochs: Column | None) -> bool:
    """Whether a column's values behave like a step counter. A vaguely named column needs more evidence."""
    column = table.columns[name]
    is_beside = column.has(lead.rows)
    rows = lead.rows[is_beside] if is_beside.mean() >= LEAST_SHARE else lead.rows
    values = column.at(rows)
    is_weak = meaning_of(name).preference >= WEAK_COUNTER
    if len(rows) <= (1 if is_weak else 2):
        return name != LEADING
    rises, falls = np.count_nonzero(values[1:] > values[:-1]), np.count_nonzero(values[1:] < values[:-1])
    if not is_weak and table.format is not Format.TEXT:
        # A tracker that is given no step stores 0 in every row.
        return bool(rises + falls or table.names_of(RANK))
    is_epoch = is_weak and epochs is not None and np.ptp(epochs.at(rows) - values) == 0
    is_whole = (values == np.floor(values)).mean() > 0.9
    least = len(rows) / 2 if name == LEADING else len(rows) / 1000  # a first number may be a rank
    return bool(is_whole and not is_epoch and rises > least and rises >= falls * (1.5 if is_weak else 1))


def _whole_numbers(table: Table, name: str, lead: Column) -> Column:
    """A step column's integer values. A fractional step is an error, except in printed output."""
    column = table.columns[name]
    is_whole = (column.values == np.floor(column.values)) & (np.abs(column.values) < _LARGEST_STEP)
    odd = column.where(~is_whole & ~np.isnan(column.values) & lead.has(column.rows))
    if odd and table.format is not Format.TEXT:
        row = int(odd.rows[0])
        cause = (
            f"{odd.values[0]:g} under {name!r} is not a whole number; name the step with --column step=NAME"
        )
        raise AmbiguousColumn(table.path_of(row), f"{table.place_of(row)}: {cause}")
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
    """Whether the main signal has about one value for each epoch."""
    rows = lead.rows[_rows_of_each_rank(table, lead.rows)[0]]
    if (is_beside := epochs.has(rows)).mean() >= 0.5:
        rows = rows[is_beside]
    elif not (table.format is Format.TEXT and is_heading_of(epochs, rows)):
        return False
    changes = np.diff(epochs.at(rows))
    # A bar that is drawn again, and each process's copy, repeat the loss too.
    repeats = np.count_nonzero((changes == 0) & (np.abs(np.diff(lead.at(rows))) > 0))
    is_counted = changes.any() or len(rows) == 1
    return bool(
        (epochs.values == np.floor(epochs.values)).all() and is_counted and repeats <= len(rows) // 10
    )


def _cumulative_steps(table: Table, name: str, steps: Column, lead: Column, epochs: Column | None) -> Column:
    """Makes the steps cumulative, if the counter starts again with each epoch."""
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
        # No epoch explains why the counter goes back. It wraps if it goes from its end to its start.
        wraps = (changes < 0) & (counts[:-1] + 2 * stride >= length) & (counts[1:] <= counts.min() + stride)
        counts_batches = meaning_of(name).preference >= WEAK_COUNTER
        if len(at_new_epoch) or not wraps.any():
            return steps
        if not (counts_batches or _trains_on(table, lead.where(np.isin(lead.rows, rows)), wraps)):
            return steps
        epoch = np.append(0.0, np.cumsum(wraps))
    table.add_notice(
        f"{name!r} starts again each epoch, so steps are counted across epochs, {length:,.0f} in each"
    )
    added = (epoch - min(epoch.min(), 1)) * length + counts
    return Column(rows, np.clip(added, -_LARGEST_STEP, _LARGEST_STEP))


def _trains_on(table: Table, lead: Column, wraps: Flags) -> bool:
    """Whether the main signal shows that each wrap of the counter begins an epoch, and not a new attempt.

    A restart takes the loss back to its first values. After an epoch it stays nearer to where it was.
    """
    if any(lead.rows[0] < row <= lead.rows[-1] for row in table.restarts):
        return False
    start = np.median(lead.values[:_LEVEL_ROWS])
    for at in np.flatnonzero(wraps) + 1:
        earlier = lead.values[:at]
        before, after = np.median(earlier[-_LEVEL_ROWS:]), np.median(lead.values[at : at + _LEVEL_ROWS])
        progress = abs(before - start)
        if not (progress > _PROGRESS_SIGMAS * noise(earlier) and abs(after - before) < progress / 2):
            return False
    return True


def _epoch_at(epochs: Column, rows: Rows) -> Floats:
    """Each row's epoch. Rows above the first printed epoch belong to the epoch before it."""
    return np.asarray(np.floor(epochs.at(rows)) - (rows < epochs.rows[0]))


def _row_numbers(table: Table, rows: Rows, epochs: Column | None) -> Column:
    """Numbers each rank's rows from 1."""
    numbers = np.zeros(len(rows))
    for of_rank in _rows_of_each_rank(table, rows):
        numbers[of_rank] = _numbered(epochs.at(rows[of_rank]) if epochs else np.zeros(len(of_rank)))
    return Column(rows, numbers)


def _rows_of_each_rank(table: Table, rows: Rows) -> list[Rows]:
    """For each rank, the positions of its rows within `rows`."""
    ranks = ranks_at(table, rows)
    return [np.flatnonzero(ranks == rank) for rank in np.unique(ranks)]


def ranks_at(table: Table, rows: Rows) -> Floats:
    """Each row's rank, or all 0 unless every row has a rank label."""
    for name in table.names_of(RANK):
        if table.columns[name].has(rows).all():
            return np.nan_to_num(table.columns[name].at(rows))
    return np.zeros(len(rows))


def _numbered(epochs: Floats) -> Floats:
    """Numbers rows from 1. Where the epoch goes back, as after a resume, so do the numbers."""
    numbers: list[Floats] = []
    history = epochs[:0]
    for attempt in np.split(epochs, attempt_starts(np.unique(epochs, return_inverse=True)[1])):
        kept = int(np.searchsorted(history, attempt[0]))
        numbers.append(np.arange(len(attempt), dtype=np.float64) + kept + 1)
        history = np.append(history[:kept], attempt)
    return np.concatenate(numbers)
