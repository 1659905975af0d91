"""Numbers for rows that have no step, and the steps that a progress bar showed beside them."""

from __future__ import annotations

import numpy as np

from gradtool.logs.columns import BAR, COUNTER_TOTAL, GRAD_NORM, LOSS, RANK
from gradtool.logs.numbers import numbers_in
from gradtool.logs.table import Column, Kind, Rows, Table, indices_by_value, rows_of_any
from gradtool.signals import Flags, Floats, Signal

_LINES_TO_BAR = 2  # the line end and the carriage return that begins the bar make an empty line
_FIRST_ROWS = 5


def row_numbers(
    table: Table, signals: dict[str, Column], epochs: Column | None, *, is_reversed: bool
) -> Column:
    """From 1. Where the epoch goes back, so do the numbers."""
    rows = next(iter(signals.values())).rows
    is_printed = table.kind is Kind.PRINTED
    if not is_printed:
        witnesses = [signals[quantity] for quantity in (LOSS, GRAD_NORM) if quantity in signals]
        rows = rows_of_any(witnesses or signals.values())
    elif epochs and (has_epoch := epochs.filled_at(rows)).mean() > 0.5:
        rows = rows[has_epoch]
    numbers = np.zeros(len(rows))
    for of_rank in _rows_of_each_rank(table, rows):
        printed = of_rank[::-1] if is_reversed else of_rank
        is_new = ~_echoes(rows[printed], signals) if is_printed else np.ones(len(printed), bool)
        distinct = rows[printed[is_new]]
        of_rows = epochs.at(distinct)[1] if epochs else np.zeros(len(distinct))
        counted = _counted(of_rows, np.searchsorted(distinct, table.restarts))
        numbers[printed] = counted[np.cumsum(is_new) - 1]
    return Column(rows, numbers)


def _rows_of_each_rank(table: Table, rows: Rows) -> list[Rows]:
    """As indices."""
    names = table.holding(RANK)
    if not names or not table.columns[names[0]].filled_at(rows).all():
        return [np.arange(len(rows))]
    return indices_by_value(table.columns[names[0]].at(rows)[1])


def _echoes(rows: Rows, signals: dict[str, Column]) -> Flags:
    """Rows that only repeat the one before, where every row comes several times: each node prints its copy."""
    is_same = np.ones(len(rows) - 1, bool)
    for column in signals.values():
        bits = column.at(rows)[1].view(np.int64)
        is_same &= bits[1:] == bits[:-1]
    starts = np.flatnonzero(np.append(True, ~is_same))
    lengths = np.diff(starts, append=len(rows))
    copies = int(lengths[:_FIRST_ROWS].min()) if len(starts) > 2 else 1
    is_echo: Flags = (np.arange(len(rows)) - np.repeat(starts, lengths)) % copies > 0
    return is_echo


def _counted(epochs: Floats, restarts: Rows) -> Floats:
    changes = np.diff(epochs)
    goes_back = changes < 0
    # Where each row has an epoch of its own, one that comes again after a restart is the same step.
    if np.isin(np.flatnonzero(changes == 0) + 1, restarts).all() and changes.any():
        goes_back |= changes == 0
    numbers: list[Floats] = []
    history = epochs[:0]
    for attempt in np.split(epochs, np.flatnonzero(goes_back) + 1):
        kept = int(np.searchsorted(history, attempt[0]))
        numbers.append(np.arange(len(attempt), dtype=np.float64) + kept + 1)
        history = np.append(history[:kept], attempt)
    return np.concatenate(numbers)


def bar_steps(table: Table, numbers: Column) -> Signal | None:
    """tqdm draws its bar again just after a line is written through it, and then shows that line's step."""
    if BAR not in table.columns or COUNTER_TOTAL not in table.columns:
        return None
    bars = numbers_in(table.columns[BAR], counts=True).column
    if not len(bars):
        return None
    following = np.minimum(np.searchsorted(bars.rows, numbers.rows, side="right"), len(bars) - 1)
    distance = bars.rows[following] - numbers.rows
    # Rows that waited in a buffer arrive in a lump, long after their bars.
    is_alone = np.diff(following, prepend=-1).astype(bool) & np.diff(following, append=-1).astype(bool)
    has_bar = (distance > 0) & (distance <= _LINES_TO_BAR) & is_alone
    # Later attempts replace earlier ones.
    has_bar &= numbers.cells < np.append(np.minimum.accumulate(numbers.cells[::-1])[::-1][1:], np.inf)
    if not has_bar.any():
        return None
    totals = table.columns[COUNTER_TOTAL].at(bars.rows[following])[1]
    seen, counts = np.unique(totals[has_bar], return_counts=True)
    has_bar &= totals == seen[counts.argmax()]  # an evaluation has a bar of its own
    source = table.path_of(int(numbers.rows[has_bar][-1]))
    return Signal(numbers.cells[has_bar].astype(np.int64), bars.cells[following][has_bar], source)
