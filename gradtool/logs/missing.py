"""Tells NaN from a missing value: pandas writes either for the other, and some scripts only warn of a NaN."""

from __future__ import annotations

import numpy as np

from gradtool.logs.columns import EVALUATION, EXTRA, GRAD_NORM, LOSS, LR, REWARD, SIGNALS, quantity_of
from gradtool.logs.table import Column, Format, Rows, Table, joined
from gradtool.signals import Flags

_FEWEST_BLANK_ROWS = 3


def without_fillers(table: Table) -> Table:
    """Leaves out each NaN that stands for an empty cell, and values that their quantity cannot have."""
    kept = {}
    for name in table.holding(*SIGNALS):
        column, quantity = table.columns[name], quantity_of(name)
        is_filler = np.isnan(column.values)
        if quantity not in (LOSS, GRAD_NORM, REWARD):
            is_filler |= (column.values < 0) & (quantity in SIGNALS[3:5])  # the rate and the loss scale
        elif is_filler.any():
            is_filler &= _on_other_rows(table, column) | _between_regular_rows(column)
        if quantity == GRAD_NORM:
            is_filler |= column.values < 0
        if quantity == REWARD and np.isnan(column.values).all():
            is_filler[:] = True
        kept[name] = column.where(~is_filler) if is_filler.any() else column
    return table.with_columns(kept)


def _on_other_rows(table: Table, column: Column) -> Flags:
    has_value = ~np.isnan(column.values)
    is_other = np.zeros(len(column), bool)
    for name in table.holding(*SIGNALS, EVALUATION, EXTRA):
        other = table.columns[name]
        filled, is_nan = other.has(column.rows), np.isnan(other.at(column.rows))
        is_number = filled & ~is_nan
        if has_value.any() and (filled & is_nan)[has_value].all():  # the two are never logged together
            is_other |= is_number
        elif quantity_of(name) == LR and is_number.any() and is_number[has_value].all():  # or always
            is_other |= filled & is_nan
    return is_other


def _between_regular_rows(column: Column) -> Flags:
    """A figure that is logged on every tenth row, say."""
    valued = np.flatnonzero(~np.isnan(column.values))
    gaps = np.diff(valued)
    if len(gaps) < 3 or gaps[0] == 1 or (gaps != gaps[0]).any():
        return np.zeros(len(column), bool)
    is_between: Flags = (np.arange(len(column)) - valued[0]) % gaps[0] != 0
    return is_between


def blank_rows(table: Table, counter: Column, loss: Column) -> Rows:
    """The training rows after the last loss, if they are far more than ever lay between two."""
    rows: Rows = counter.rows[counter.rows > loss.rows[-1]]
    for name in table.holding(EVALUATION):
        rows = rows[~table.columns[name].has(rows)]
    if table.format is not Format.RECORDS or len(loss) < 2:
        return rows[:0]
    return rows if len(rows) >= max(_FEWEST_BLANK_ROWS, 2 * np.diff(loss.rows).max()) else rows[:0]


def with_blanks_as_nan(column: Column, rates: Column) -> Column:
    """Rows that still have their rate are steps that were trained, so what they leave empty was NaN."""
    rates = rates.where(rates.rows >= column.rows[0])
    if len(rates) <= len(column) or not np.array_equal(rates.rows[: len(column)], column.rows):
        return column
    return Column(rates.rows, np.append(column.values, np.full(len(rates) - len(column), np.nan)))


def with_warnings(table: Table, quantity: str, column: Column, steps: Column) -> tuple[Column, Column]:
    """Adds a NaN for each warning, on the steps that follow the row above it, as far as those are free.

    `steps` are those of the leading signal. The result is the column, and a step for each new row.
    """
    rows = np.array([row for row, warned in table.nan_warnings if warned == quantity], np.int64)
    above = np.searchsorted(steps.rows, rows)
    nth = np.arange(len(rows)) - np.searchsorted(above, above) + 1
    before = np.append(max(steps.values[0] - np.count_nonzero(above == 0) - 1, -1), steps.values)[above]
    after = np.append(steps.values, np.inf)[above]
    # With no step between two rows, only a norm's warning can go on the next: that row has the loss's value.
    fits = (before + nth < after) | ((quantity == GRAD_NORM) & (before + nth == after))
    added = Column(rows[fits], np.full(fits.sum(), np.nan))
    return joined([column, added]), Column(added.rows, (before + nth)[fits])
