"""The step of each row: as logged, added up over epochs, or else the row's number."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gradtool.logs.choice import choices, differs, of_same_run
from gradtool.logs.columns import BAR, COUNTER, EPOCH, LEADING, RANK, STEP, TOTAL, preference_of
from gradtool.logs.numbering import row_numbers
from gradtool.logs.numbers import numbers_in
from gradtool.logs.table import Column, Kind, Rows, Table
from gradtool.logs.values import values_of
from gradtool.names import counted
from gradtool.signals import Floats

NUMBERED = "it has no steps, so its rows are numbered from 1"
_LEAST_SHARE = 0.25
_SAMPLED_ROWS = 1000
_FIRST_WEAK_PREFERENCE = 4  # `batch` may as well be a size


@dataclass(frozen=True)
class Axis:
    steps: Column
    unit: str = STEP
    numbered: bool = False
    name: str | None = None  # of the column that the steps come from
    is_reversed: bool = False  # the newest row comes first


def axis_of(
    table: Table, name: str | None, signals: dict[str, Column], notify: Callable[[str], None]
) -> Axis:
    """`name` is the step's column, if there is one."""
    path, lead = table.paths[0], next(iter(signals.values()))
    epochs = first_numbers(table, EPOCH, lead.rows)
    if name:
        column = table.columns[name]
        if table.kind is not Kind.PRINTED:
            column = column.where(np.logical_or.reduce([s.filled_at(column.rows) for s in signals.values()]))
        steps = values_of(table, STEP, name, column, notify)
        if name == BAR:  # a bar that is reset still shows the last epoch's loss
            steps = steps.where((steps.cells > 0) | (np.maximum.accumulate(steps.cells) == 0))
        if len(steps):
            is_reversed = _is_newest_first(table, steps)
            steps = _added_up(table, name, steps, lead, epochs, -1 if is_reversed else 1, notify)
            return Axis(steps, name=name, is_reversed=is_reversed)
    if epochs and _is_one_row_an_epoch(table, epochs, lead):
        notify(f"{path}: it counts only epochs, so each step here is an epoch")
        return Axis(epochs, unit=EPOCH, is_reversed=_is_newest_first(table, epochs))
    is_reversed = bool(epochs and _is_newest_first(table, epochs))
    notify(f"{path}: {NUMBERED}")
    return Axis(
        row_numbers(table, signals, epochs, is_reversed=is_reversed), numbered=True, is_reversed=is_reversed
    )


def step_name(
    table: Table, chosen: dict[str, str], lead: Column, notify: Callable[[str], None], *, is_trainer: bool
) -> str | None:
    """The column that counts the steps of the leading signal's rows."""
    unusable = [*chosen.values(), *((BAR, COUNTER, LEADING) if is_trainer else ())]
    names = [name for name in of_same_run(table.holding(STEP), list(chosen.values())) if name not in unusable]
    names = [name for name in names if _counts(table, name, lead)]
    shares = {name: float(table.columns[name].filled_at(lead.rows).mean()) for name in names}
    if table.kind is Kind.PRINTED:
        # Where two kinds of line have the loss, the one with the step may be the rarer.
        beside = [name for name in names if shares[name] >= 0.5]
        if not beside and not is_trainer:
            above = [name for name in names if name != LEADING and heads_rows(table.columns[name], lead.rows)]
            beside = [name for name in names if shares[name] >= _LEAST_SHARE] or above
        return min(
            [name for name in beside if table.columns[name].varies()] or beside,
            key=preference_of,
            default=None,
        )
    beside = [name for name in names if shares[name] > 0 and shares[name] >= max(shares.values()) / 2]
    if not beside:
        return None
    best = min(beside, key=preference_of)
    differing = [name for name in beside if differs(table.columns[name], table.columns[best])]
    if rivals := [
        name for name in differing if preference_of(name) == preference_of(best) < _FIRST_WEAK_PREFERENCE
    ]:
        raise table.error(choices(STEP, [best, *rivals]))
    if others := [repr(name) for name in differing if preference_of(name) < _FIRST_WEAK_PREFERENCE]:
        notify(f"{table.paths[0]}: the step is read from {best!r}, not {', '.join(others)}")
    return best


def heads_rows(steps: Column, rows: Rows) -> bool:
    """Whether a step is printed on a line of its own, above most of these rows."""
    above = np.searchsorted(steps.rows, rows, side="right")
    headed = int(np.count_nonzero(np.diff(above, prepend=0)))
    return headed >= 2 and 2 * headed > len(rows)


def with_steps(
    table: Table, axis: Axis, name: str, column: Column, notify: Callable[[str], None]
) -> tuple[Column, Floats]:
    """Those of a signal's rows that have a step, and their steps."""
    has_step, steps = axis.steps.at(column.rows)
    if has_step.all():
        return column, steps
    is_below = column.rows > axis.steps.rows[0]  # settings come before the first step
    if table.kind is Kind.PRINTED:
        if has_step.mean() < _LEAST_SHARE and heads_rows(axis.steps, column.rows[is_below]):
            has_step |= is_below
    elif len(lost := column.rows[~has_step & is_below]) and not axis.numbered:
        row = int(lost[0])
        notify(
            f"{table.path_of(row)}: left out {counted(len(lost), 'value')} of {name!r} with no step "
            f"(the first on {table.place_of(row)})"
        )
    return column.where(has_step), steps[has_step]


def first_numbers(table: Table, quantity: str, rows: Rows) -> Column | None:
    """The finite numbers of the column of that kind that most of these rows have."""
    names = sorted(table.holding(quantity), key=lambda name: -table.columns[name].filled_at(rows).sum())
    for name in names:
        column = numbers_in(table.columns[name]).column
        if (is_finite := np.isfinite(column.cells)).any():
            return column if is_finite.all() else column.where(is_finite)
    return None


def _counts(table: Table, name: str, lead: Column) -> bool:
    """Whether it can be a count of steps."""
    column = table.columns[name]
    if preference_of(name) < _FIRST_WEAK_PREFERENCE:  # a tracker that is given no step stores 0 in every row
        return column.varies() or len(lead) <= 2 or bool(table.holding(RANK))
    sample = numbers_in(column.where(slice(_SAMPLED_ROWS))).column
    if name == LEADING:  # it may as well be a rank
        sample = sample.where(lead.filled_at(sample.rows))
        return 2 * len(set(sample.cells.tolist())) > len(sample) > 1
    earlier, later = sample.cells[:-1], sample.cells[1:]
    rises = np.count_nonzero(later > earlier) >= 1.5 * np.count_nonzero(later < earlier)
    is_whole = len(sample) > 0 and (sample.cells == np.floor(sample.cells)).all()
    return column.varies() and bool(is_whole and (rises or name in (BAR, COUNTER)))


def _is_newest_first(table: Table, counts: Column) -> bool:
    earlier, later = counts.cells[:-1], counts.cells[1:]
    mostly_falls = np.count_nonzero(later < earlier) > 2 * np.count_nonzero(later > earlier)
    return bool(mostly_falls) and table.kind is not Kind.PRINTED


def _is_one_row_an_epoch(table: Table, epochs: Column, lead: Column) -> bool:
    has_epoch, of_rows = epochs.at(lead.rows)
    if has_epoch.mean() < 0.5 and not (table.kind is Kind.PRINTED and heads_rows(epochs, lead.rows)):
        return False
    is_whole = (epochs.cells == np.floor(epochs.cells)).all() and np.abs(epochs.cells).max() < 2**53
    return bool(is_whole and np.count_nonzero(np.diff(of_rows) == 0) <= len(lead) // 10)


def _added_up(
    table: Table,
    name: str,
    steps: Column,
    lead: Column,
    epochs: Column | None,
    direction: int,
    notify: Callable[[str], None],
) -> Column:
    """Steps on one axis, if the counter starts again with each epoch."""
    has_step = steps.filled_at(lead.rows)
    rows = lead.rows[has_step if has_step.mean() >= _LEAST_SHARE else lead.rows >= steps.rows[0]][::direction]
    counts = steps.at(rows)[1]
    changes = np.diff(counts)
    if (changes >= 0).all():
        return steps
    stride = float(np.median(changes[changes > 0])) if (changes > 0).any() else 1.0
    totals = first_numbers(table, TOTAL, rows)
    total = float(np.median(totals.at(rows)[1])) if totals and totals.filled_at(rows).mean() > 0.5 else 0.0
    if epochs is None and total and name in (BAR, COUNTER):  # a bar that filled up and began again
        has_ended = (changes < 0) & (counts[:-1] + stride >= total)
        epochs = Column(rows, np.append(0.0, np.cumsum(has_ended)))
    if epochs is None:
        return steps
    epochs = Column(epochs.rows, np.floor(epochs.cells))
    at_new_epoch = changes[np.diff(epochs.at(rows)[1]) > 0]
    if 2 * np.count_nonzero(at_new_epoch < 0) <= len(at_new_epoch):
        return steps
    length = total if total >= counts.max() else round(counts.max() - counts.min() + stride)
    notify(
        f"{table.paths[0]}: {name!r} starts again each epoch, so steps are added up, at {length:,.0f} an epoch"
    )
    epochs_before = epochs.at(steps.rows)[1] - min(epochs.cells.min(), 1)
    return Column(steps.rows, np.clip(epochs_before * length + steps.cells, -(2**53), 2**53))
