"""Any other `name: value` lines or table: the names alone say what the columns are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from gradtool.logs.table import Table


@dataclass(frozen=True)
class Reading:
    """What a dialect knows of its writer. Whatever it leaves open is chosen by the columns' names."""

    table: Table  # without the rows and columns that would mislead
    columns: Mapping[str, str] = field(default_factory=dict)  # a quantity's name, used if the table has it
    loss_is_mean: bool = False  # over the steps since the row before
    hides_nan_loss: bool = False


def read(table: Table) -> Reading:
    # Many scripts end as the Trainer does, with one `train_loss` that is the mean over the whole run.
    closing, losses = table.columns.get("train_loss"), table.columns.get("loss")
    if closing and losses and len(closing) == 1 and closing.rows[0] > losses.rows[-1]:
        table = table.with_columns({"train_loss": None})
    return Reading(table)
