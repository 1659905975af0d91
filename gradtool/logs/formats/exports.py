"""Applies a table's text columns: drops evaluation rows, and pivots a long-format export into named columns."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from gradtool.logs.columns import (
    EPOCH,
    EVALUATION,
    KEY,
    LR,
    PHASE,
    RUN,
    SIGNALS,
    STEP,
    VALUE,
    meaning_of,
    names_evaluation,
    quantity_of,
)
from gradtool.logs.table import Column, Format, Table
from gradtool.names import some_of


def with_labels_applied(table: Table, requested: Collection[str]) -> Table:
    phases = _labelled(table, PHASE)
    evaluating = [row for phase, rows in phases.items() if names_evaluation(phase) for row in rows]
    if evaluating and len(phases) + any(quantity_of(name) == PHASE for name, _ in table.labels) > 1:
        metrics = [name for name in table.columns if name not in table.names_of(STEP, EPOCH)]
        table = table.without_rows(np.array(evaluating), metrics)
        table.columns[EVALUATION] = Column(np.sort(evaluating), np.zeros(len(evaluating)))
    runs = _labelled(table, RUN)
    if table.names_of(VALUE) and not table.names_of(*SIGNALS):
        return _with_named_values(table, runs, requested)
    if len(runs) > 1:
        table.add_notice(
            f"the file holds several runs ({some_of(list(runs))}), which are read as attempts of one run"
        )
    return table


def _labelled(table: Table, quantity: str) -> dict[str, list[int]]:
    """The rows of each distinct text in the first column that holds this quantity."""
    first = next((name for name, _ in table.labels if quantity_of(name) == quantity), None)
    return {word: rows for (name, word), rows in table.labels.items() if name == first}


def _with_named_values(table: Table, runs: dict[str, list[int]], requested: Collection[str]) -> Table:
    """Splits a `value` column into one column for each metric and run."""
    name = table.names_of(VALUE)[0]
    values, named = table.columns[name], {}
    if name in requested:
        return replace(table, format=Format.EXPORT)
    prefixes = (
        {f"{run} - ": rows for run, rows in runs.items()} if len(runs) > 1 else {"": values.rows.tolist()}
    )
    keys = _labelled(table, KEY) or {_tag_in(table.paths[0], requested) or name: values.rows.tolist()}
    for key, rows in keys.items():
        for prefix, of_run in prefixes.items() if quantity_of(key) or requested else ():
            named[prefix + key] = values.where(np.isin(values.rows, np.intersect1d(rows, of_run)))
    names = {key: count for key, count in table.names.items() if key != name}
    names |= {key: len(rows) for key, rows in keys.items()}
    return replace(table.with_columns({name: None, **named}), format=Format.EXPORT, names=names)


def _tag_in(path: str, requested: Collection[str]) -> str | None:
    """The metric that a path names: MLflow's `metrics/train/loss`, TensorBoard's `run-RUN-tag-train_loss.csv`."""
    parts = PurePath(os.path.abspath(path)).parts
    if "metrics" in parts[-5:-1] and not path.endswith((".csv", ".json")):
        return "/".join(parts[len(parts) - parts[::-1].index("metrics", 1) :])
    stem = re.sub(r"( ?\([0-9]+\))?(\.(csv|tsv|json|txt|log))?(\.gz)?$", "", parts[-1])
    if "-tag-" in stem:
        return stem.rpartition("-tag-")[2]
    meaning = meaning_of(stem)
    is_run = meaning.quantity == LR and meaning.is_part  # `lr_0.01.csv` says nothing of what was plotted
    return stem if stem in requested or (meaning.quantity in (*SIGNALS, EVALUATION) and not is_run) else None
