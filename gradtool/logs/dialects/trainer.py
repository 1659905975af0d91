"""The Hugging Face Trainer, and TRL's trainers on top of it: its state, its printed dicts, and its trackers' tags.

The loss is the mean since the last row, with each NaN replaced by that mean. The last row, with `train_runtime`,
has the whole run's mean as `train_loss`.
"""

from __future__ import annotations

import re
from dataclasses import replace

from gradtool.logs.columns import (
    BAR,
    COUNTER,
    EQUAL_REWARDS,
    LEADING,
    LOSS,
    LR,
    STEP,
    WEAK_COUNTER,
    meaning_of,
    normalized,
    run_and_key,
)
from gradtool.logs.dialects.hints import DialectHints
from gradtool.logs.table import Column, Format, Table

_TAGS = {"trainloss", "traingradnorm", "trainlearningrate", "trainglobalstep"}
_EXPORTED_RUN = re.compile(r"[A-Z][a-z]{2}[0-9]{2}_[0-9]{2}-[0-9]{2}-[0-9]{2}_.*train_(loss|grad_norm)")
_DICT = r"\{(?=.*'loss': )(?=.*'learning_rate': )(?=.*'epoch': )"


def read(table: Table) -> DialectHints | None:
    if not _is_trainers(table):
        return None
    closing = [name for name in table.names_of(LOSS) if _is_closing_mean(table, name)]
    changes: dict[str, Column | None] = dict.fromkeys(closing)
    columns = {}
    if table.format is Format.TEXT:
        # Its dicts have no step unless a library on top adds one, and the bars beside them lag.
        columns, rows = {LOSS: "loss"}, table.columns["loss"].rows
        is_dict = table.columns["learning_rate"].has(rows)
        changes["loss"] = table.columns["loss"].where(is_dict)
        for name in table.names_of(STEP):
            if name in (BAR, COUNTER, LEADING) or table.columns[name].has(rows[is_dict]).mean() < 0.5:
                changes[name] = None
        if (runtime := table.columns.get("train_runtime")) and runtime.rows[-1] > rows[-1]:
            table = replace(table, endings=[])  # it trained to the end
    spreads = [name for name in table.columns if normalized(name) in ("rewardstd", "trainrewardstd")]
    if spreads and not table.names_of(EQUAL_REWARDS):  # older TRL logs only the standard deviation
        spread = table.columns[spreads[0]]
        changes["frac_reward_zero_std"] = Column(spread.rows, (spread.values == 0).astype(float))
    return DialectHints(table.with_columns(changes), columns, loss_is_mean=True, hides_nan_loss=True)


def _is_trainers(table: Table) -> bool:
    """Whether the Trainer wrote the table, by its typical keys and its fractional epochs."""
    keys = {run_and_key(name)[1] for name in table.names}
    epochs = table.columns.get("epoch")
    has_fractions = epochs is not None and bool((epochs.values % 1 > 0).any())
    if table.format is Format.TEXT:
        if not (table.has_line(_DICT) and {"loss", "learning_rate"} <= table.columns.keys()):
            return False
        rows = table.columns["loss"].rows
        counters = [
            table.columns[name] for name in table.names_of(STEP) if meaning_of(name).preference < WEAK_COUNTER
        ]
        is_beside = table.columns["learning_rate"].has(rows).any()
        return bool(is_beside) and (has_fractions or not any(counter.has(rows).all() for counter in counters))
    if "log_history" in keys or ({"loss", "learning_rate", "epoch"} <= keys and has_fractions):
        return True
    if any(
        normalized(run_and_key(name)[1]) not in ("trainlearningrate", "learningrate")
        for name in table.names_of(LR)
    ):
        return False
    if table.format is Format.EVENTS:
        return {"train/loss", "train/learning_rate", "train/epoch"} <= keys or "train/total_flos" in keys
    is_export = table.format is Format.EXPORT
    tags = {normalized(key) for key in keys if is_export or key.startswith("train/")} & _TAGS
    return (
        len(tags) > 1 or "train_runtime" in keys or (is_export and bool(_EXPORTED_RUN.search(table.paths[0])))
    )


def _is_closing_mean(table: Table, name: str) -> bool:
    """Whether the column is the final `train_loss`, which is the mean over the whole run."""
    key = run_and_key(name)[1]
    has_others = len(table.names_of(LOSS)) > 1 or len(table.columns[name]) == 1
    return normalized(key) == "traintrainloss" or (key == "train_loss" and has_others)
