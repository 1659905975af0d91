"""Ultralytics' and YOLOv5's results.csv, and the table that they print. The loss is in parts, with no total."""

from __future__ import annotations

import numpy as np

from gradtool.logs.columns import LOSS, LR, STEP
from gradtool.logs.dialects.hints import DialectHints
from gradtool.logs.table import Table


def read(table: Table) -> DialectHints | None:
    if table.has_line(r"^Epoch +GPU_mem ") and "Epoch" in table.columns:
        # The row is drawn again at each batch, with the epoch's mean so far, so only the last one counts.
        epochs = table.columns["Epoch"]
        redrawn = epochs.rows[:-1][np.diff(epochs.values) == 0]
        others = dict.fromkeys(table.names_of(STEP))  # the bars of a validation
        return DialectHints(table.with_columns(others).without_rows(redrawn, table.names_of(LOSS)))
    rates = [name for name in ("lr/pg0", "x/lr0") if name in table.columns]
    return DialectHints(table, {LR: rates[0]}) if rates else None
