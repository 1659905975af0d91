"""fairseq's `train_inner` lines, plain or as JSON, whose values are means since the line before.

The `train` line at the end of an epoch repeats the epoch as one mean, under the same names.
"""

from __future__ import annotations

from gradtool.logs.columns import LOSS, SIGNALS, STEP
from gradtool.logs.dialects.hints import DialectHints
from gradtool.logs.table import Table


def read(table: Table) -> DialectHints | None:
    if not ({"num_updates", "loss"} <= table.columns.keys() and "wps" in table.names):
        return None
    summaries = table.rows_matching(r"\| (train \| )?epoch \d+ \| loss|\[train\]\[INFO\]")
    if len(summaries) < len(table.columns["loss"]):
        table = table.without_rows(summaries, table.names_of(*SIGNALS))
    return DialectHints(table, {STEP: "num_updates", LOSS: "loss"}, loss_is_mean=True)
