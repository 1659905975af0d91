"""mmcv 1.x (`Epoch [1][50/290]`, `.log.json`) and mmengine (`Epoch(train) [1][50/290]`, `scalars.json`).

`loss` is the total, as a mean over the last iterations.
"""

from __future__ import annotations

import numpy as np

from gradtool.logs.columns import EVALUATION, LOSS, LR, STEP, TOTAL
from gradtool.logs.dialects.hints import DialectHints
from gradtool.logs.table import Column, Format, Table


def read(table: Table) -> DialectHints | None:
    loss, counter = table.columns.get("loss"), table.columns.get("iter")
    if loss and table.has_line(r"(Epoch|Iter)(\(train\))? +\[ *\d+[\]/].*lr: .*eta: .*loss"):
        return DialectHints(table, {LOSS: "loss", LR: "lr"}, loss_is_mean=True)
    is_json_log = table.format is Format.RECORDS and {"mode", "data_time"} & table.names.keys()
    if not (loss and counter and is_json_log):
        return None
    # mmcv rounds the learning rate to 5 decimals, so 0 means unknown.
    rates = table.columns.get("lr")
    changes = {"lr": rates.where(rates.values > 0) if rates and "mode" in table.names else rates}
    if evaluations := table.columns.get(EVALUATION):
        # mmcv's validation row has the iteration at which the epoch ended, unless it counts its own batches.
        trained, ended = np.unique(counter.at(loss.rows)), counter.at(evaluations.rows)[0]
        if trained[-1] <= ended < trained[-1] + trained[0]:
            changes[TOTAL] = Column(loss.rows, np.full(len(loss), ended))
    return DialectHints(
        table.with_columns(changes), {LOSS: "loss", LR: "lr", STEP: "iter"}, loss_is_mean=True
    )
