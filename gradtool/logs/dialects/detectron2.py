"""Detectron2's `iter: 19  total_loss: 2.1  loss_cls: ...` lines and its metrics.json.

Each loss is a median over the last 20 iterations, so `total_loss` is not the sum of the parts beside it.
"""

from __future__ import annotations

from gradtool.logs.columns import LOSS, STEP
from gradtool.logs.dialects.hints import DialectHints
from gradtool.logs.table import Table


def read(table: Table) -> DialectHints | None:
    if "total_loss" not in table.columns or not (
        "eta_seconds" in table.names or table.has_line(r"eta: .* iter: ")
    ):
        return None
    counter = "iteration" if "eta_seconds" in table.names else "iter"
    return DialectHints(table, {LOSS: "total_loss", STEP: counter}, loss_is_mean=True)
