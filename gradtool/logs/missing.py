"""Tells NaN from a missing value: pandas writes either for the other, and some scripts only print a warning."""

from __future__ import annotations

import numpy as np

from gradtool.logs.columns import (
    EVALUATION,
    EXTRA,
    GRAD_NORM,
    LOSS,
    LOSS_SCALE,
    LR,
    REWARD,
    SIGNALS,
    quantity_of,
)
from gradtool.logs.table import Column, Format, Rows, Table, join_columns
from gradtool.signals import Flags

_FEWEST_BLANK_ROWS = 3


def without_placeholders(table: Table) -> Table:
    """Drops each NaN that stands for an empty cell, and impossible values such as a negative norm."""
    kept = {}
    for name in table.names_of(*SIGNALS):
        column, quantity = table.columns[name], quantity_of(name)
        is_placeholder = np.isnan(column.values)
        if quantity not in (LOSS, GRAD_NORM, REWARD):
            is_placeholder |= (column.values < 0) & (quantity in (LR, LOSS_SCALE))
        elif is_placeholder.any():
            is_placeholder &= _on_other_rows(table, column) | _between_regular_rows(column)
        if quantity == GRAD_NORM:
            is_placeholder |= column.values < 0
        if quantity == REWARD and np.isnan(column.values).all():
            is_placeholder[:] = True
        kept[name] = column.where(~is_placeholder) if is_placeholder.any() else column
    return table.with_columns(kept)


def _on_other_rows(table: Table, column: Column) -> Flags:
    """Flags the rows that belong to other metrics, such as an evaluation's rows."""
    has_value = ~np.isnan(column.values)
    is_other = np.zeros(len(column), bool)
    for name in table.names_of(*SIGNALS, EVALUATION, EXTRA):
        other = table.columns[name]
        filled, is_nan = other.has(column.rows), np.isnan(other.at(column.rows))
        is_number = filled & ~is_nan
        if has_value.any() and (filled & is_nan)[has_value].all():  # the two are never logged together
            is_other |= is_number
        # They are always logged together.
        elif quantity_of(name) == LR and is_number.any() and is_number[has_value].all():
            is_other |= filled & is_nan
    return is_other


def _between_regular_rows(column: Column) -> Flags:
    """Flags the rows between the values of a metric that is logged at a fixed interval."""
    valued = np.flatnonzero(~np.isnan(column.values))
    gaps = np.diff(valued)
    if len(gaps) < 3 or gaps[0] == 1 or (gaps != gaps[0]).any():
        return np.zeros(len(column), bool)
    is_between: Flags = (np.arange(len(column)) - valued[0]) % gaps[0] != 0
    return is_between


def blank_rows(table: Table, counter: Column, loss: Column) -> Rows:
    """The training rows after the last logged loss, if they are at least twice the longest gap between losses."""
    rows: Rows = counter.rows[counter.rows > loss.rows[-1]]
    for name in table.names_of(EVALUATION):
        rows = rows[~table.columns[name].has(rows)]
    if table.format is not Format.RECORDS or len(loss) < 2:
        return rows[:0]
    return rows if len(rows) >= max(_FEWEST_BLANK_ROWS, 2 * np.diff(loss.rows).max()) else rows[:0]


def with_blanks_as_nan(column: Column, rates: Column) -> Column:
    """Extends a column with NaN over the later rows that have a learning rate, since those steps were trained."""
    rates = rates.where(rates.rows >= column.rows[0])
    if len(rates) <= len(column) or not np.array_equal(rates.rows[: len(column)], column.rows):
        return column
    return Column(rates.rows, np.append(column.values, np.full(len(rates) - len(column), np.nan)))


def with_warnings(table: Table, quantity: str, column: Column, steps: Column) -> tuple[Column, Column]:
    """Adds a NaN for each warning, at the unlogged steps that follow the row above the warning.

    `steps` are those of the leading signal. Returns the new column, and the step of each added row.
    """
    rows = np.array([row for row, warned in table.nan_warnings if warned == quantity], np.int64)
    above = np.searchsorted(steps.rows, rows)
    nth = np.arange(len(rows)) - np.searchsorted(above, above) + 1
    before = np.append(max(steps.values[0] - np.count_nonzero(above == 0) - 1, -1), steps.values)[above]
    after = np.append(steps.values, np.inf)[above]
    # If no step is free, only a norm's warning can go on the next row's step: that row already has a loss.
    fits = (before + nth < after) | ((quantity == GRAD_NORM) & (before + nth == after))
    added = Column(rows[fits], np.full(fits.sum(), np.nan))
    return join_columns([column, added]), Column(added.rows, (before + nth)[fits])
