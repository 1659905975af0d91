"""The fallback dialect, for a log of no known writer: the column names alone decide."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from gradtool.logs.table import Table


@dataclass(frozen=True)
class DialectHints:
    """What a dialect knows about its writer's table. Anything that it leaves open is chosen by the column names."""

    table: Table  # without the rows and columns that would mislead
    columns: Mapping[str, str] = field(default_factory=dict)  # a quantity's column, if the table has it
    loss_is_mean: bool = False  # the loss is the mean over the steps since the previous row
    hides_nan_loss: bool = False  # the writer logs a finite value in place of a NaN loss


def read(table: Table) -> DialectHints:
    # Many scripts end as the Trainer does, with one `train_loss` that is the mean over the whole run.
    closing, losses = table.columns.get("train_loss"), table.columns.get("loss")
    if closing and losses and len(closing) == 1 and closing.rows[0] > losses.rows[-1]:
        table = table.with_columns({"train_loss": None})
    return DialectHints(table)
