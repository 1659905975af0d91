"""Lightning's metrics.csv and event files.

A metric that is logged both ways gets `_step` and `_epoch`. One that is only an epoch's mean has no suffix.
"""

from __future__ import annotations

import numpy as np

from gradtool.logs.columns import LOSS, meaning_of
from gradtool.logs.dialects.hints import DialectHints
from gradtool.logs.table import Format, Table

_DEFAULT_INTERVAL = 50  # Lightning's `log_every_n_steps`, which may equal an epoch by chance


def read(table: Table) -> DialectHints | None:
    if table.format is Format.TEXT or not {"step", "epoch"} <= table.columns.keys():
        return None
    name = min(table.names_of(LOSS), key=meaning_of, default="")
    rows = table.columns[name].rows if name and not name.endswith("_step") else np.zeros(0, np.int64)
    epochs, steps = (np.diff(table.columns[counter].at(rows)) for counter in ("epoch", "step"))
    is_mean = bool(len(epochs) and epochs.all() and np.median(epochs) == 1)
    is_mean = is_mean and np.median(steps) not in (1, _DEFAULT_INTERVAL)
    if is_mean and not meaning_of(name).is_mean:
        table.add_notice(f"{name!r} is logged once an epoch, so it is treated as the epoch's mean")
    return DialectHints(table, loss_is_mean=is_mean)
