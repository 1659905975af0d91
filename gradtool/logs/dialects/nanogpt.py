"""nanoGPT and what grew from it: build-nanogpt, llm.c, modded-nanogpt and nanochat."""

from __future__ import annotations

from gradtool.logs.columns import GRAD_NORM, LEADING, LOSS, STEP
from gradtool.logs.dialects.general import Reading
from gradtool.logs.table import Table


def read(table: Table) -> Reading | None:
    if table.shows(r"^iter \d+: loss \S+ time"):
        # Its `step 250: train loss ...` lines are estimates in eval mode.
        return Reading(table, {STEP: "iter", LOSS: "loss"})
    if table.shows(r"^step +\d+(/\d+)? \| (train )?loss.*\| +norm"):
        return Reading(table, {STEP: "step", GRAD_NORM: "norm"})
    if table.shows(r"^step \d+(/\d+)? \([\d.]+%\) \| loss: "):  # nanochat prints a moving average
        return Reading(table, {STEP: "step", LOSS: "loss"}, loss_is_mean=True)
    if {LEADING, "train"} <= table.columns.keys() and "val" in table.names and not table.holding(LOSS):
        # build-nanogpt's log.txt: `250 train 6.1`
        return Reading(table, {STEP: LEADING, LOSS: "train"})
    if "step_avg" in table.names and len(rows := table.rows_showing(r"^step:\d+/\d+ ")):
        # modded-nanogpt's log begins with its source code, in which names have numbers too.
        columns = {name: column.where(column.rows >= rows[0]) for name, column in table.columns.items()}
        return Reading(table.with_columns(columns), {STEP: "step", LOSS: "train_loss"})
    return None
