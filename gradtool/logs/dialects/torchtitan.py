"""torchtitan's `step: 10  loss: 8.1  grad_norm: 1.5  memory: ...  tps: ...` lines, and its TensorBoard tags."""

from __future__ import annotations

from gradtool.logs.columns import LOSS
from gradtool.logs.dialects.hints import DialectHints
from gradtool.logs.table import Table

_TAG = "loss_metrics/global_avg_loss"


def read(table: Table) -> DialectHints | None:
    name = _TAG if _TAG in table.columns else "loss"
    if name not in table.columns or not (name == _TAG or table.has_line(r"step: +\d+ +loss: +-?[\dni]")):
        return None
    # Only a pipeline's last stage has the loss. The others log -1, times the micro-batches that they add up.
    loss = table.columns[name]
    return DialectHints(
        table.with_columns({name: loss.where((loss.values >= 0) | (loss.values % 1 != 0))}), {LOSS: name}
    )
