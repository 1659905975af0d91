"""Turns a Table into a Log: chooses its columns, finds each row's step, and splits the attempts."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from gradtool.logs.column_choice import Choice, chosen_signals, column_option, names_in
from gradtool.logs.columns import (
    BAR,
    CORE_SIGNALS,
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
    meaning_of,
    run_and_key,
)
from gradtool.logs.dialects import apply_dialect
from gradtool.logs.dialects.hints import DialectHints
from gradtool.logs.endings import ending_after
from gradtool.logs.errors import NotALog, UnparsedLog
from gradtool.logs.log import Log
from gradtool.logs.missing import blank_rows, with_blanks_as_nan, with_warnings, without_placeholders
from gradtool.logs.splitting import Series, by_attempt, one_value_a_step
from gradtool.logs.steps import LEAST_SHARE, ROW, Axis, axis_of, epochs_of, is_heading_of, ranks_at
from gradtool.logs.table import Column, Format, Table, join_columns
from gradtool.names import counted, shortened
from gradtool.signals import Signal
from gradtool.storage.urls import hide_secrets


@np.errstate(all="ignore")
def log_of(table: Table, requested: Mapping[str, str]) -> Log:
    """Builds a Log from a parsed table. `requested` holds the user's --column choices, such as `{"loss": "mse"}`."""
    hints = apply_dialect(without_placeholders(table))
    table = hints.table.with_columns({name: table.columns.get(name) for name in requested.values()})
    given = {quantity: name for quantity, name in hints.columns.items() if name in table.columns}
    given.update(requested)
    chosen = chosen_signals(table, given)
    names = tuple(hide_secrets(name) for name, count in table.names.items() if count and _is_named(name))
    if not chosen or _is_settings_or_results(hints, chosen):
        return _without_signals(table, names)
    lead = next(iter(chosen.values()))
    columns = {quantity: choice.column for quantity, choice in chosen.items()}
    axis = axis_of(table, given.get(STEP), lead.column, run_and_key(lead.names[0])[0])
    _report_bad_cells(
        table, [name for choice in chosen.values() for name in choice.names] + [axis.name or ""]
    )
    blank_from = _fill_blanks(table, axis, chosen, columns)
    series = _series_of(table, axis, columns)
    if not series:
        return _without_signals(table, names)
    first = next(iter(series.values()))
    attempts, loss_is_mean = _attempts(table, series, axis), _is_mean(hints, axis, first)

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
        hides_nan_loss=hints.hides_nan_loss,
        unit=axis.unit,
        blank_from=blank_from,
        ending=ending_after(table, int(first.rows[np.isin(first.rows, lead.column.rows)].max(initial=0))),
        counts_batches=axis.name in (BAR, COUNTER) or axis.unit == EPISODE,
        has_rival_losses=lead.has_rivals,
        columns=names,
        resumed_at=_resumed_at(table, first, attempts),
        epochs=tuple(epochs.at(lead.column.rows[[0, -1]]).tolist()) if epochs else None,
        has_unfinished_line=table.has_unfinished_line,
        notices=_notices(table),
    )


def _notices(table: Table) -> tuple[str, ...]:
    return tuple(map(hide_secrets, dict.fromkeys(table.notices)))


def _is_named(name: str) -> bool:
    """Whether the column's name is in the file, and was not made up by a parser."""
    return name not in (BAR, COUNTER, TOTAL, LEADING, RANK, "wall_time")


def _is_settings_or_results(hints: DialectHints, chosen: dict[str, Choice]) -> bool:
    """Whether a loss or a learning rate is only mentioned, and not logged step after step."""
    table = hints.table
    core = [choice.column for quantity, choice in chosen.items() if quantity in CORE_SIGNALS]
    lead = (core or [choice.column for choice in chosen.values()])[0]
    has_step = any(table.columns[name].has(lead.rows).any() for name in table.names_of(STEP))
    if table.format is Format.TEXT:
        return not (has_step or hints.hides_nan_loss or max(map(len, core), default=0) > 1)
    return not (core or has_step) and len(lead) < 2


def _without_signals(table: Table, names: tuple[str, ...]) -> Log:
    """Returns a Log that only lists its columns. Raises NotALog if the table does not look like a log at all."""
    if table.format is Format.EXPORT and (values := table.names_of(VALUE)):
        options = f"{column_option(LOSS, values[0])} or {column_option(GRAD_NORM, values[0])}"
        cause = f"cannot tell which metric the column {values[0]!r} holds; name it with {options}"
        raise NotALog(table.paths[0], cause)
    repeated = tuple(name for name in names if table.names.get(name, 0) > 1)
    # A traceback has repeated names too, such as `line`.
    if repeated and (table.format is not Format.TEXT or table.names_of(STEP, EPOCH, EPISODE, EVALUATION)):
        table.add_notice("found no training loss; if a column holds it, name that with --column loss=NAME")
        return Log(table.paths, (), columns=repeated, notices=_notices(table))
    first = table.sample_lines[0][0] if table.sample_lines else ""
    contents = f"the file has {names_in(table)}" if table.names else f"the file begins with {first!r}"
    raise (UnparsedLog if table.notices else NotALog)(
        table.paths[0],
        "found no training loss or gradient norm as a column, a JSON key, a TensorBoard tag or a printed "
        f"`loss: 2.5`; {shortened(hide_secrets(contents), 300)}",
    )


def _report_bad_cells(table: Table, names: list[str]) -> None:
    for name in names:
        if cells := table.bad_cells.get(name):
            row, cell = cells[0]
            example = f"{table.place_of(row)}: {shortened(hide_secrets(cell), 60)!r} under {name!r}"
            table.add_notice(f"skipped {counted(len(cells), 'cell')}; {example} is not a number", row)


def _fill_blanks(
    table: Table, axis: Axis, chosen: dict[str, Choice], columns: dict[str, Column]
) -> int | None:
    """Handles a loss column that is empty from some row to the end.

    If those rows still have a learning rate, their loss and norm in `columns` become NaN. Otherwise the first empty
    step is returned.
    """
    loss = columns.get(LOSS)
    if not loss or axis.is_reversed or not len(rows := blank_rows(table, axis.steps, loss)):
        return None
    row, name = int(rows[0]), chosen[LOSS].names[0]
    table.add_notice(
        f"{name!r} is empty from {table.place_of(row)} to the end; pandas and some JSON writers save NaN as empty",
        row,
    )
    for quantity in columns.keys() & {LOSS, GRAD_NORM} if LR in columns else ():
        columns[quantity] = with_blanks_as_nan(columns[quantity], columns[LR])
    before, last = axis.steps.at(loss.rows[-2:])
    return int(last + max(last - before, 1)) if columns[LOSS] is loss else None


def _series_of(table: Table, axis: Axis, columns: dict[str, Column]) -> dict[str, Series]:
    """Each signal's values with their steps and ranks, and with a NaN for each printed NaN warning."""
    steps, series = axis.steps, {}
    columns = {quantity: _with_step(table, axis, quantity, column) for quantity, column in columns.items()}
    if not (lead := next(filter(None, columns.values()), None)):
        return {}
    for quantity in dict.fromkeys(warned for _, warned in table.nan_warnings):
        known = columns.get(quantity, lead.where(slice(0)))
        columns[quantity], added = with_warnings(
            table, quantity, known, Column(lead.rows, steps.at(lead.rows))
        )
        axis = axis._replace(steps=join_columns([axis.steps, added]))
    for quantity, column in columns.items():
        ranks = ranks_at(table, column.rows)
        values = Series(column.rows, axis.steps.at(column.rows).astype(np.int64), column.values, ranks)
        series[quantity] = (
            values._replace(rows=-values.rows).where(slice(None, None, -1)) if axis.is_reversed else values
        )
    return {quantity: values for quantity, values in series.items() if len(values.rows)}


def _with_step(table: Table, axis: Axis, quantity: str, column: Column) -> Column:
    """The values that have a step: in the same row, or above it for printed output and rewards."""
    has_step, is_below = axis.steps.has(column.rows), column.rows > axis.steps.rows[0]
    if table.format is Format.TEXT:
        if has_step.mean() < LEAST_SHARE and is_heading_of(axis.steps, column.rows[is_below]):
            has_step |= is_below
    elif quantity == REWARD and has_step.mean() < LEAST_SHARE:
        has_step |= is_below  # rollouts have their own rows and counter
    elif len(lost := column.rows[~has_step & is_below]) and axis.unit != ROW:
        first = table.place_of(row := int(lost[0]))
        table.add_notice(
            f"skipped {counted(len(lost), 'value')} of the {quantity} with no step (the first on {first})",
            row,
        )
    return column.where(has_step)


def _attempts(table: Table, series: dict[str, Series], axis: Axis) -> list[dict[str, Series]]:
    """Splits the signals into attempts. One last printed row that goes back is a summary, and is dropped."""
    attempts = list(by_attempt(series, table.restarts))
    last = [int(row) for part in attempts[-1].values() for row in part.rows[:2]]
    if table.format is Format.TEXT and len(attempts) > 1 and len(set(last)) == 1 and axis.unit != ROW:
        before = max(int(part.rows[-1]) for part in attempts[-2].values())
        if not any(row > before for row in table.restarts):
            table.add_notice(
                f"{table.place_of(last[0])} repeats an earlier step, so it is skipped as a final summary",
                last[0],
            )
            attempts.pop()
    lead = next(iter(series.values()))
    repeats = np.count_nonzero((np.diff(lead.steps) == 0) & (np.diff(lead.values.view(np.int64)) != 0))
    if repeats and axis.name != BAR and not lead.ranks.any():
        table.add_notice(
            f"steps repeat on {counted(int(repeats), 'row')}, as with ranks or micro-batches; "
            "each step's last value is used, unless another is NaN or Inf"
        )
    return attempts


def _is_mean(hints: DialectHints, axis: Axis, loss: Series) -> bool:
    """Whether each loss is a mean over several steps. A mean since the last row is not, if every step has a row."""
    if axis.unit == EPOCH or not hints.loss_is_mean:
        return axis.unit == EPOCH
    if axis.unit == ROW:
        return True
    changes = np.diff(loss.steps, prepend=0)
    return bool((changes > 1).sum() > (changes == 1).sum())


def _resumed_at(table: Table, lead: Series, attempts: list[dict[str, Series]]) -> tuple[int, ...]:
    """The first step after each restart, except for restarts from the very beginning."""
    after = np.searchsorted(lead.rows, table.restarts)
    steps = set(lead.steps[after[after < len(lead.rows)]].tolist())
    steps |= {int(next(iter(attempt.values())).steps[0]) for attempt in attempts[1:]}
    beginning = int(lead.steps.min())
    begins_late = 0 in after and len(lead.steps) > 1 and beginning > lead.steps[1] - beginning
    return tuple(sorted(step for step in steps if step > beginning or begins_late))
