"""From a table of any format to a Log: its columns chosen, its steps found, its attempts told apart."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from gradtool.logs.choice import Choice, chosen_signals, names_in, option
from gradtool.logs.columns import (
    BAR,
    COUNTER,
    EPISODE,
    EPOCH,
    EVALUATION,
    GRAD_NORM,
    LEADING,
    LOSS,
    LR,
    RANK,
    REWARD,
    STEP,
    TOTAL,
    VALUE,
    WITNESSES,
    meaning_of,
    run_and_key,
)
from gradtool.logs.dialects import reading_of
from gradtool.logs.dialects.general import Reading
from gradtool.logs.endings import ending_after
from gradtool.logs.errors import NotALog
from gradtool.logs.log import Log
from gradtool.logs.missing import blank_rows, with_blanks_as_nan, with_warnings, without_fillers
from gradtool.logs.series import Series, by_attempt, one_value_a_step
from gradtool.logs.steps import LEAST_SHARE, ROW, Axis, axis_of, epochs_of, heads_rows, ranks_at
from gradtool.logs.table import Column, Format, Table, joined
from gradtool.names import counted, shortened
from gradtool.signals import Signal
from gradtool.storage.urls import hide_secrets


@np.errstate(all="ignore")
def log_of(table: Table, requested: Mapping[str, str]) -> Log:
    reading = reading_of(without_fillers(table))
    table = reading.table.with_columns({name: table.columns.get(name) for name in requested.values()})
    given = {quantity: name for quantity, name in reading.columns.items() if name in table.columns} | dict(
        requested
    )
    chosen = chosen_signals(table, given)
    names = tuple(hide_secrets(name) for name, count in table.names.items() if count and _is_named(name))
    if not chosen or _is_mere_mention(reading, chosen):
        return _without_signals(table, names)
    lead = next(iter(chosen.values()))
    columns = {quantity: choice.column for quantity, choice in chosen.items()}
    axis = axis_of(table, given.get(STEP), lead.column, run_and_key(lead.names[0])[0])
    _tell_faults(table, [name for choice in chosen.values() for name in choice.names] + [axis.name or ""])
    blank_from = _fill_blanks(table, axis, chosen, columns)
    series = _series_of(table, axis, columns)
    if not series:
        return _without_signals(table, names)
    first = next(iter(series.values()))
    attempts, loss_is_mean = _attempts(table, series, axis), _is_mean(reading, axis, first)

    def signal(quantity: str, part: Series) -> Signal:
        steps, values, mean = one_value_a_step(part.steps, part.values, len(np.unique(part.ranks)))
        choice = chosen.get(quantity, lead._replace(names=("",)))
        is_averaged = meaning_of(choice.names[0]).is_mean or (quantity == LOSS and loss_is_mean)
        derivation = ", as ".join(filter(None, [choice.derivation, mean])) or None
        return Signal(
            steps, values, table.path_of(abs(int(part.rows[-1]))), is_averaged, derivation=derivation
        )

    epochs = epochs_of(table, lead.column)
    return Log(
        tuple(dict.fromkeys(table.paths)),
        tuple(
            {quantity: signal(quantity, part) for quantity, part in attempt.items()} for attempt in attempts
        ),
        hides_nan_loss=reading.hides_nan_loss,
        unit=axis.unit,
        blank_from=blank_from,
        ending=ending_after(table, int(first.rows[np.isin(first.rows, lead.column.rows)].max(initial=0))),
        counts_batches=axis.name in (BAR, COUNTER) or axis.unit == EPISODE,
        has_rival_losses=lead.has_rivals,
        columns=names,
        resumed_at=_resumed_at(table, first, attempts),
        epochs=tuple(epochs.at(lead.column.rows[[0, -1]]).tolist()) if epochs else None,
        is_open_ended=table.is_open_ended,
        notices=_notices(table),
    )


def _notices(table: Table) -> tuple[str, ...]:
    return tuple(map(hide_secrets, dict.fromkeys(table.notices)))


def _is_named(name: str) -> bool:
    return name not in (BAR, COUNTER, TOTAL, LEADING, RANK, "wall_time")


def _is_mere_mention(reading: Reading, chosen: dict[str, Choice]) -> bool:
    """Settings and results name a rate or a loss too, but not at one step after another."""
    table = reading.table
    witnesses = [choice.column for quantity, choice in chosen.items() if quantity in WITNESSES]
    lead = (witnesses or [choice.column for choice in chosen.values()])[0]
    has_step = any(table.columns[name].has(lead.rows).any() for name in table.holding(STEP))
    if table.format is Format.TEXT:
        return not (has_step or reading.hides_nan_loss or max(map(len, witnesses), default=0) > 1)
    return not (witnesses or has_step) and len(lead) < 2


def _without_signals(table: Table, names: tuple[str, ...]) -> Log:
    """A log of other numbers, or else an error."""
    if table.format is Format.EXPORT and (values := table.holding(VALUE)):
        options = f"{option(LOSS, values[0])} or {option(GRAD_NORM, values[0])}"
        cause = f"neither its name nor its header says what {values[0]!r} is; say which with {options}"
        raise NotALog(table.paths[0], cause)
    repeated = tuple(name for name in names if table.names.get(name, 0) > 1)
    # A traceback has repeated names too, such as `line`.
    if repeated and (table.format is not Format.TEXT or table.holding(STEP, EPOCH, EPISODE, EVALUATION)):
        table.tell("found no training loss; if one of its columns is that, give --column loss=NAME")
        return Log(table.paths, (), columns=repeated, notices=_notices(table))
    first = table.examples[0][0] if table.examples else ""
    contents = f"it has {names_in(table)}" if table.names else f"it begins {first!r}"
    raise NotALog(
        table.paths[0],
        "found no training loss or gradient norm as a column, a JSON key, a TensorBoard tag or a printed "
        f"`loss: 2.5`; {shortened(hide_secrets(contents), 300)}",
    )


def _tell_faults(table: Table, names: list[str]) -> None:
    for name in names:
        if faults := table.faults.get(name):
            row, cell = faults[0]
            fault = (
                f"{table.place_of(row)}: {shortened(hide_secrets(cell), 60)!r} under {name!r} is not a number"
            )
            table.tell(f"left out {counted(len(faults), 'cell')}; {fault}", row)


def _fill_blanks(
    table: Table, axis: Axis, chosen: dict[str, Choice], columns: dict[str, Column]
) -> int | None:
    """Reads a loss that is empty to the end as NaN where the rows show that. Else gives its first empty step."""
    loss = columns.get(LOSS)
    if not loss or axis.is_reversed or not len(rows := blank_rows(table, axis.steps, loss)):
        return None
    row, name = int(rows[0]), chosen[LOSS].names[0]
    table.tell(
        f"{name!r} is empty from {table.place_of(row)} to the end; pandas and some JSON writers save NaN in that way",
        row,
    )
    for quantity in columns.keys() & {LOSS, GRAD_NORM} if LR in columns else ():
        columns[quantity] = with_blanks_as_nan(columns[quantity], columns[LR])
    before, last = axis.steps.at(loss.rows[-2:])
    return int(last + max(last - before, 1)) if columns[LOSS] is loss else None


def _series_of(table: Table, axis: Axis, columns: dict[str, Column]) -> dict[str, Series]:
    steps, series = axis.steps, {}
    columns = {quantity: _with_step(table, axis, quantity, column) for quantity, column in columns.items()}
    if not (lead := next(filter(None, columns.values()), None)):
        return {}
    for quantity in dict.fromkeys(warned for _, warned in table.nan_warnings):
        known = columns.get(quantity, lead.where(slice(0)))
        columns[quantity], added = with_warnings(
            table, quantity, known, Column(lead.rows, steps.at(lead.rows))
        )
        axis = axis._replace(steps=joined([axis.steps, added]))
    for quantity, column in columns.items():
        ranks = ranks_at(table, column.rows)
        one = Series(column.rows, axis.steps.at(column.rows).astype(np.int64), column.values, ranks)
        series[quantity] = (
            one._replace(rows=-one.rows).where(slice(None, None, -1)) if axis.is_reversed else one
        )
    return {quantity: one for quantity, one in series.items() if len(one.rows)}


def _with_step(table: Table, axis: Axis, quantity: str, column: Column) -> Column:
    """The rows that have a step beside them, or for printed output and rewards above them."""
    has_step, is_below = axis.steps.has(column.rows), column.rows > axis.steps.rows[0]
    if table.format is Format.TEXT:
        if has_step.mean() < LEAST_SHARE and heads_rows(axis.steps, column.rows[is_below]):
            has_step |= is_below
    elif (
        quantity == REWARD and has_step.mean() < LEAST_SHARE
    ):  # rollouts have rows and a counter of their own
        has_step |= is_below
    elif len(lost := column.rows[~has_step & is_below]) and axis.unit != ROW:
        first = table.place_of(row := int(lost[0]))
        table.tell(
            f"left out {counted(len(lost), 'value')} of the {quantity} with no step (the first on {first})",
            row,
        )
    return column.where(has_step)


def _attempts(table: Table, series: dict[str, Series], axis: Axis) -> list[dict[str, Series]]:
    attempts = list(by_attempt(series, table.restarts))
    last = [int(row) for part in attempts[-1].values() for row in part.rows[:2]]
    if table.format is Format.TEXT and len(attempts) > 1 and len(set(last)) == 1 and axis.unit != ROW:
        before = max(int(part.rows[-1]) for part in attempts[-2].values())
        if not any(row > before for row in table.restarts):
            table.tell(
                f"{table.place_of(last[0])} goes back to an earlier step, and is taken for a summary", last[0]
            )
            attempts.pop()
    lead = next(iter(series.values()))
    repeats = np.count_nonzero((np.diff(lead.steps) == 0) & (np.diff(lead.values.view(np.int64)) != 0))
    if repeats and axis.name != BAR and not lead.ranks.any():
        table.tell(
            f"steps repeat on {counted(int(repeats), 'row')}, as with ranks or micro-batches; "
            "each step's last value is used, or a nonfinite one"
        )
    return attempts


def _is_mean(reading: Reading, axis: Axis, loss: Series) -> bool:
    """A mean since the row before is one step's value if every step has a row."""
    if axis.unit == EPOCH or not reading.loss_is_mean:
        return axis.unit == EPOCH
    if axis.unit == ROW:
        return True
    changes = np.diff(loss.steps, prepend=0)
    return bool((changes > 1).sum() > (changes == 1).sum())


def _resumed_at(table: Table, lead: Series, attempts: list[dict[str, Series]]) -> tuple[int, ...]:
    """A start from the very beginning is no resume."""
    after = np.searchsorted(lead.rows, table.restarts)
    steps = set(lead.steps[after[after < len(lead.rows)]].tolist())
    steps |= {int(next(iter(attempt.values())).steps[0]) for attempt in attempts[1:]}
    beginning = int(lead.steps.min())
    begins_late = 0 in after and len(lead.steps) > 1 and beginning > lead.steps[1] - beginning
    return tuple(sorted(step for step in steps if step > beginning or begins_late))
