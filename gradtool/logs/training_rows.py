"""Leaving out what is logged beside the training steps: evaluations, summaries, and fillers for empty cells."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gradtool.logs.columns import (
    EVALUATION,
    LOSS,
    LR,
    PHASE,
    SIGNALS,
    SUMMARY,
    bare,
    names_evaluation,
    quantity_of,
    run_and_key,
)
from gradtool.logs.formats.source import decoded
from gradtool.logs.numbers import numbers_in, without_absent
from gradtool.logs.table import Column, Table
from gradtool.signals import Flags


def with_training_rows(table: Table, requested: frozenset[str], *, is_trainer: bool) -> Table:
    columns = {name: without_absent(column) for name, column in table.columns.items()}
    evaluations = [_evaluation_rows(columns[name]) for name in table.holding(PHASE)]
    summaries = [columns[name] for name in table.holding(SUMMARY)]
    for name, column in columns.items():
        if quantity_of(name) in SIGNALS or name in requested:
            is_closing_mean = name not in requested and _is_closing_mean(table, name, is_trainer=is_trainer)
            is_train_loss = name.lower().endswith("train_loss") and name not in requested
            for unwanted in evaluations + (summaries if is_train_loss else []):
                column = column.where(~unwanted.filled_at(column.rows))
            columns[name] = column.where(slice(0)) if is_closing_mean else column
    return replace(table, columns={name: column for name, column in columns.items() if len(column)})


def _evaluation_rows(phases: Column) -> Column:
    if phases.cells.dtype.kind != "S":
        return phases.where(slice(0))
    evaluating = [cell for cell in set(phases.cells.tolist()) if names_evaluation(decoded(cell))]
    return phases.where(np.isin(phases.cells, np.array(evaluating, np.bytes_)))


def _is_closing_mean(table: Table, name: str, *, is_trainer: bool) -> bool:
    """The Trainer ends a log with a `train_loss`, which is the mean over the whole run."""
    key = run_and_key(name)[1]
    if bare(key) == "traintrainloss":
        return True
    if key != "train_loss":
        return False
    others = [
        table.columns[other] for other in table.holding(LOSS) if bare(other) == LOSS or other == "train/loss"
    ]
    column = table.columns[name]
    if is_trainer:
        return bool(others) or len(column) == 1
    return any(column.rows[0] > other.rows[-1] for other in others) and len(column) == 1


def without_fillers(table: Table, signals: dict[str, Column]) -> dict[str, Column]:
    """pandas and numpy write NaN for an empty cell. Such a NaN is told from a real one by the rest of its row."""
    if not any(np.isnan(column.cells).any() for column in signals.values()):
        return signals
    asides = [
        numbers_in(table.columns[name]).column for name in table.holding(EVALUATION) + table.holding(SUMMARY)
    ]
    kept = {}
    for quantity, column in signals.items():
        is_filler = is_nan = np.isnan(column.cells)
        if quantity in SIGNALS[:2] and is_nan.any():  # a rate or a scale is never really NaN
            others = [*asides, *(other for other in signals.values() if other is not column)]
            is_filler = is_nan & (
                _on_other_rows(column, others, signals.get(LR)) | _between_regular_rows(column)
            )
        kept[quantity] = column.where(~is_filler)
    return kept


def _on_other_rows(column: Column, others: list[Column], rates: Column | None) -> Flags:
    has_value = ~np.isnan(column.cells)
    is_other = np.zeros(len(column), bool)
    for other in filter(len, others):
        filled, cells = other.at(column.rows)
        is_nan, is_number = filled & np.isnan(cells), filled & ~np.isnan(cells)
        if has_value.any() and is_nan[has_value].all():  # the two are never logged together
            is_other |= is_number
        elif other is rates and is_number.any() and is_number[has_value].all():  # or always
            is_other |= is_nan
    return is_other


def _between_regular_rows(column: Column) -> Flags:
    """A figure that is logged on every tenth row, say."""
    valued = np.flatnonzero(~np.isnan(column.cells))
    gaps = np.diff(valued)
    if len(gaps) < 3 or gaps[0] == 1 or (gaps != gaps[0]).any():
        return np.zeros(len(column), bool)
    is_between: Flags = (np.arange(len(column)) - valued[0]) % gaps[0] != 0
    return is_between
