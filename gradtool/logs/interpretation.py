"""From a table of any format to a Log: its columns chosen, its numbers read, its attempts told apart."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from gradtool.logs.attempts import Series, split_attempts
from gradtool.logs.choice import chosen_signals, not_understood
from gradtool.logs.columns import (
    BAR,
    COUNTER,
    EPOCH,
    GRAD_NORM,
    LEADING,
    LOSS,
    LR,
    RANK,
    SIGNALS,
    STEP,
    SUMMARY,
    is_reinforcement_learning,
)
from gradtool.logs.endings import Ending, ending_among
from gradtool.logs.log import Log
from gradtool.logs.means import is_averaged
from gradtool.logs.megatron import is_megatrons, with_unprinted_losses
from gradtool.logs.numbering import bar_steps
from gradtool.logs.numbers import numbers_in
from gradtool.logs.remarks import first_blank_row, remarks
from gradtool.logs.steps import Axis, axis_of, step_name, with_steps
from gradtool.logs.table import Column, Kind, Table
from gradtool.logs.trainer import is_trainers
from gradtool.logs.training_rows import with_training_rows, without_fillers
from gradtool.logs.values import values_of
from gradtool.signals import Signal


def log_of(table: Table, requested: Mapping[str, str], notify: Callable[[str], None]) -> Log:
    is_trainer = is_trainers(table)
    table = with_training_rows(table, frozenset(requested.values()), is_trainer=is_trainer)
    names = chosen_signals(table, requested, notify)
    signals = _numbers(table, names, notify)
    if is_megatrons(table):
        signals, names = with_unprinted_losses(table, signals), {LOSS: "lm loss"} | names
    if not signals:
        raise not_understood(table)
    lead = next(iter(signals.values()))
    counter = requested.get(STEP) or step_name(table, names, lead, notify, is_trainer=is_trainer)
    if counter is None and _is_mere_mention(table, signals, is_trainer=is_trainer):
        raise not_understood(table)
    axis = axis_of(table, counter, signals, notify)
    series = {q: _series(table, axis, names[q], column, notify) for q, column in signals.items()}
    series = {quantity: of_quantity for quantity, of_quantity in series.items() if len(of_quantity.rows)}
    if not series:
        raise not_understood(table)
    blank_from = _blank_from(table, counter, names[LOSS], series[LOSS], notify) if LOSS in series else None
    if blank_from is not None and LR in series:
        series, blank_from = _with_blanks_as_nan(series, blank_from)
    attempts = list(split_attempts(series, table.restarts))
    if table.kind is Kind.PRINTED and not is_trainer and _ends_in_summary(table, attempts):
        place = table.place_of(int(next(iter(attempts.pop().values())).rows[0]))
        notify(f"{table.paths[0]}: {place} goes back to an earlier step, and is taken for a summary")
    for remark in remarks(table, series, attempts, counter=axis.name):
        notify(f"{table.paths[0]}: {remark}")
    averaged = {
        q: is_averaged(table, axis, q, names[q], series[q], notify, is_trainer=is_trainer) for q in series
    }
    return Log(
        paths=table.paths,
        attempts=tuple(
            {
                quantity: Signal(
                    part.steps, part.values, table.path_of(abs(int(part.rows[-1]))), averaged[quantity]
                )
                for quantity, part in attempt.items()
            }
            for attempt in attempts
        ),
        is_trainer=is_trainer,
        numbered=axis.numbered,
        bar_steps=bar_steps(table, axis.steps) if axis.numbered else None,
        step_unit=axis.unit,
        epochs=_first_and_last_epoch(table, axis) if axis.numbered or is_trainer else None,
        counts_batches=counter in (BAR, COUNTER),
        ending=_ending(table, next(iter(series.values())), is_trainer=is_trainer),
        is_open_ended=bool(table.open_cells),
        has_rewards=is_reinforcement_learning(table.names),
        blank_from=blank_from,
        resumed_at=_resumed_at(table, next(iter(series.values())), attempts),
    )


def _numbers(table: Table, names: dict[str, str], notify: Callable[[str], None]) -> dict[str, Column]:
    """With the best witness first."""
    signals = {}
    for quantity in SIGNALS:
        if name := names.get(quantity):
            signals[quantity] = values_of(table, quantity, name, table.columns[name], notify)
    return {quantity: column for quantity, column in without_fillers(table, signals).items() if len(column)}


def _is_mere_mention(table: Table, signals: dict[str, Column], *, is_trainer: bool) -> bool:
    """Settings and results name a rate or a loss too, but not at one step after another."""
    witnesses = [len(signals[quantity]) for quantity in (LOSS, GRAD_NORM) if quantity in signals]
    if table.kind is Kind.PRINTED:
        return max(witnesses, default=0) < (1 if is_trainer else 2)
    return not witnesses and max(map(len, signals.values())) < 2


def _series(table: Table, axis: Axis, name: str, column: Column, notify: Callable[[str], None]) -> Series:
    column, steps = with_steps(table, axis, name, column, notify)
    ranks = None
    if (names := table.holding(RANK)) and axis.name != LEADING:
        has_rank, ranks = table.columns[names[0]].at(column.rows)
        ranks = ranks if has_rank.all() else None
    series = Series(column.rows, steps.astype(np.int64), column.cells, ranks)
    return series._replace(rows=-series.rows).where(slice(None, None, -1)) if axis.is_reversed else series


def _blank_from(
    table: Table, counter: str | None, name: str, loss: Series, notify: Callable[[str], None]
) -> int | None:
    if (row := first_blank_row(table, counter, loss)) is None:
        return None
    notify(
        f"{table.path_of(row)}: {name!r} is empty from {table.place_of(row)} to the end; "
        "pandas and some JSON writers save NaN in that way"
    )
    return int(loss.steps[-1] + max(loss.steps[-1] - loss.steps[-2], 1))


def _with_blanks_as_nan(series: dict[str, Series], blank_from: int) -> tuple[dict[str, Series], int | None]:
    """Rows that still have their rate are steps that were trained, so what they leave empty was NaN."""
    rates, filled = series[LR], dict(series)
    for quantity in series.keys() & {LOSS, GRAD_NORM}:
        known = series[quantity]
        if len(rates.rows) > len(known.rows) and np.array_equal(rates.rows[: len(known.rows)], known.rows):
            values = np.append(known.values, np.full(len(rates.rows) - len(known.rows), np.nan))
            filled[quantity] = rates._replace(values=values)
    return filled, blank_from if filled[LOSS] is series[LOSS] else None


def _ends_in_summary(table: Table, attempts: list[dict[str, Series]]) -> bool:
    """Such as `Best model: step 45, loss 0.51`, which is no new attempt."""
    if len(attempts) < 2 or any(len(series.rows) > 1 for series in attempts[-1].values()):
        return False
    before = max(int(series.rows.max()) for series in attempts[-2].values())
    return not any(row > before for row in table.restarts)


def _ending(table: Table, lead: Series, *, is_trainer: bool) -> Ending | None:
    last = int(lead.rows[-1])
    if is_trainer and any(table.columns[name].rows[-1] > last for name in table.holding(SUMMARY)):
        return None  # it trained to the end
    in_one_file = len(table.paths) == 1
    return ending_among(
        [
            (text, table.path_of(row) + f", {table.place_of(row)}" * in_one_file)
            for row, text in table.last_words
            if row >= last
        ]
    )


def _first_and_last_epoch(table: Table, axis: Axis) -> tuple[float, float] | None:
    if not table.holding(EPOCH):
        return None
    ends = axis.steps.rows[[0, -1]]
    epochs = numbers_in(Column(ends, table.columns[table.holding(EPOCH)[0]].at(ends)[1])).column.cells
    return (float(epochs[0]), float(epochs[1])) if len(epochs) == 2 else None


def _resumed_at(table: Table, lead: Series, attempts: list[dict[str, Series]]) -> tuple[int, ...]:
    """A start from the very beginning is no resume."""
    after = np.searchsorted(lead.rows, table.restarts)
    steps = set(lead.steps[after[after < len(lead.rows)]].tolist())
    steps |= {int(next(iter(attempt.values())).steps[0]) for attempt in attempts[1:]}
    beginning = int(lead.steps.min())
    is_continuation = (
        bool((after == 0).any()) and len(lead.steps) > 1 and beginning > lead.steps[1] - beginning
    )
    return tuple(sorted(step for step in steps if step > beginning or is_continuation))
