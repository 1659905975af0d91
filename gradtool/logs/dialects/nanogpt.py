"""nanoGPT and its descendants: build-nanogpt, llm.c, modded-nanogpt and nanochat."""

from __future__ import annotations

from gradtool.logs.columns import GRAD_NORM, LEADING, LOSS, STEP
from gradtool.logs.dialects.hints import DialectHints
from gradtool.logs.table import Table


def read(table: Table) -> DialectHints | None:
    if table.has_line(r"^iter \d+: loss \S+ time"):
        # Its `step 250: train loss ...` lines are estimates in eval mode.
        return DialectHints(table, {STEP: "iter", LOSS: "loss"})
    if table.has_line(r"^step +\d+(/\d+)? \| (train )?loss.*\| +norm"):
        return DialectHints(table, {STEP: "step", GRAD_NORM: "norm"})
    if table.has_line(r"^step \d+(/\d+)? \([\d.]+%\) \| loss: "):  # nanochat prints a moving average
        return DialectHints(table, {STEP: "step", LOSS: "loss"}, loss_is_mean=True)
    if {LEADING, "train"} <= table.columns.keys() and "val" in table.names and not table.names_of(LOSS):
        # build-nanogpt's log.txt: `250 train 6.1`
        return DialectHints(table, {STEP: LEADING, LOSS: "train"})
    if "step_avg" in table.names and len(rows := table.rows_matching(r"^step:\d+/\d+ ")):
        # modded-nanogpt's log begins with its source code, in which names have numbers too.
        columns = {name: column.where(column.rows >= rows[0]) for name, column in table.columns.items()}
        return DialectHints(table.with_columns(columns), {STEP: "step", LOSS: "train_loss"})
    return None
