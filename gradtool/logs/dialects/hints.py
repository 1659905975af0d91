from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from gradtool.logs.table import Table


@dataclass(frozen=True)
class DialectHints:
    """What is known about one program's log. Anything that it leaves open is chosen by the column names."""

    table: Table  # without the rows and columns that would mislead
    columns: Mapping[str, str] = field(default_factory=dict)  # a quantity's column, if the table has it
    loss_is_mean: bool = False  # the loss is the mean over the steps since the previous row
    hides_nan_loss: bool = False  # the writer logs a finite value in place of a NaN loss
