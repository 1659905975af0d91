"""Recognising the Hugging Face Trainer's logs, whose figures mean something of their own."""

from __future__ import annotations

import re

import numpy as np

from gradtool.logs.columns import BAR, EPOCH, LEADING, LR, STEP, SUMMARY, bare, run_and_key
from gradtool.logs.numbers import numbers_in
from gradtool.logs.table import Kind, Table

_TRAINER_RUN = re.compile(r"[A-Z][a-z]{2}[0-9]{2}_[0-9]{2}-[0-9]{2}-[0-9]{2}_.*train_(loss|grad_norm)")
_TRAINER_TAGS = {"trainloss", "traingradnorm", "trainlearningrate", "trainglobalstep"}


def is_trainers(table: Table) -> bool:
    keys = {run_and_key(name)[1] for name in table.names}
    if table.kind is Kind.TRAINER_STATE:
        return True
    if {"loss", "learning_rate", EPOCH} <= keys and EPOCH in table.columns:
        epochs = numbers_in(table.columns[EPOCH].where(slice(1000))).column.cells
        has_fractions = bool((epochs[np.isfinite(epochs)] % 1).any())
        if table.kind is Kind.PRINTED:
            return _has_trainers_dicts(table, has_fractions=has_fractions)
        return has_fractions or bool(table.holding(SUMMARY))
    if any(
        bare(run_and_key(name)[1]) not in ("trainlearningrate", "learningrate") for name in table.holding(LR)
    ):
        return False
    if table.kind is Kind.EVENTS:
        return {"train/loss", "train/learning_rate", "train/epoch"} <= keys
    is_export = table.kind is Kind.EXPORT
    tags = {bare(key) for key in keys if is_export or key.startswith("train/")} & _TRAINER_TAGS
    return len(tags) > 1 or (is_export and bool(_TRAINER_RUN.search(table.paths[0])))


def _has_trainers_dicts(table: Table, *, has_fractions: bool) -> bool:
    """They have these three keys on one line, and no step unless a library on top adds it."""
    if not {"loss", "learning_rate"} <= table.columns.keys():
        return False
    rows = table.columns["loss"].rows
    is_dict = table.columns["learning_rate"].filled_at(rows) & table.columns[EPOCH].filled_at(rows)
    is_dict &= table.has_dicts
    if any(
        name not in (BAR, LEADING) and table.columns[name].filled_at(rows).all()
        for name in table.holding(STEP)
    ):
        return bool(is_dict.mean() > 0.5) and has_fractions
    return bool(is_dict.mean() > 0.5)
