"""What Keras's `fit` prints: `Epoch 3/12`, then a bar with the epoch's mean so far.

`evaluate` draws the same bar under the same names, so an epoch ends at the last bar of its own length.
"""

from __future__ import annotations

import numpy as np

from gradtool.logs.columns import LOSS, SIGNALS, STEP, TOTAL
from gradtool.logs.dialects.hints import DialectHints
from gradtool.logs.table import Column, Table

_FEWEST_EPOCHS = 3  # with fewer epochs, the batches are used as the steps


def read(table: Table) -> DialectHints | None:
    epochs, loss = table.columns.get("Epoch"), table.columns.get("loss")
    if not (epochs and loss):
        return None
    bars = table.rows_matching(r"(ETA: [\d:]+s?|\d+s|s/step|s/sample)( - .*)? - loss: ")
    loss = loss.where(np.isin(loss.rows, bars) & (loss.rows > epochs.rows[0]))
    if not loss:
        return None
    epoch = np.searchsorted(epochs.rows, loss.rows)
    totals = table.columns.get(TOTAL, Column(loss.rows, np.zeros(len(loss)))).at(loss.rows)
    is_kept = totals == totals[np.searchsorted(epoch, epoch)]
    rows, epoch = loss.rows[is_kept], epoch[is_kept]
    if epoch[-1] - epoch[0] + 1 >= _FEWEST_EPOCHS or not table.names_of(STEP):
        rows = rows[np.diff(epoch, append=-1) != 0]
        table = table.with_columns(dict.fromkeys(table.names_of(STEP)))
        table = table.with_columns({"Epoch": Column(rows, epochs.at(rows))})
    columns = {name: table.columns[name] for name in table.names_of(*SIGNALS)}
    kept = {name: column.where(np.isin(column.rows, rows)) for name, column in columns.items()}
    return DialectHints(table.with_columns(kept), {LOSS: "loss"})
