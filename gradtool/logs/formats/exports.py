"""Tables with one value in each row, named by another column or by the file: what trackers export."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from gradtool.logs.columns import CLOCK, KEY, RUN, SIGNALS, STEP, VALUE, is_needed, meaning_of
from gradtool.logs.formats.header import SPACES, Header
from gradtool.logs.formats.source import Request, decoded
from gradtool.logs.table import Kind, Table, indices_by_value

# A line of MLflow's file store: milliseconds, the value, the step, and maybe a data set's name and digest.
MLFLOW_LINE = re.compile(rb"[0-9]{12,14} \S+ -?[0-9]+( \S+ \S+)?\n")
MLFLOW_HEADER = Header(("timestamp", VALUE, STEP), SPACES, (True, True, False), has_optional_cells=True)


def with_named_values(request: Request, table: Table) -> Table:
    """Gives each quantity in a `value` column a column of its own. Any other table is left as it is."""
    if not table.holding(VALUE) or any(table.holding(quantity) for quantity in SIGNALS):
        return table
    value_name = table.holding(VALUE)[0]
    values = table.columns[value_name]
    if keys := table.holding(KEY):
        labels = table.columns[keys[0]].at(values.rows)[1]
        if runs := [
            table.columns[name].at(values.rows)[1]
            for name in table.holding(RUN)
            if table.columns[name].varies()
        ]:
            labels = np.char.add(np.char.add(runs[0], b" - "), labels)
        by_label = {decoded(labels[at[0]]): at for at in indices_by_value(labels)}
        names = list(by_label)
        named = {name: values.where(at) for name, at in by_label.items() if is_needed(name, request.names)}
    elif value_name in request.names:
        return replace(table, kind=Kind.EXPORT)
    else:
        names = [_tag_in(request.path, request.names) or value_name]
        named = {names[0]: values}
    axes = {name: table.columns[name] for name in table.columns if name in request.names}
    axes |= {name: table.columns[name] for name in table.holding(STEP) + table.holding(CLOCK)}
    return replace(table, kind=Kind.EXPORT, columns=named | axes, names=[*axes, *names])


def _tag_in(path: str, requested: frozenset[str]) -> str | None:
    """MLflow's file is `metrics/train/loss`; TensorBoard's is `run-RUN-tag-train_loss.csv`."""
    parts = PurePath(os.path.abspath(path)).parts
    if "metrics" in parts[-4:-1] and not path.endswith((".csv", ".json")):
        return "/".join(parts[len(parts) - parts[::-1].index("metrics", 1) :])
    stem = re.sub(r"( ?\([0-9]+\))?(\.(csv|tsv|json|txt))?(\.gz)?$", "", parts[-1])
    if "-tag-" in stem:
        return stem.rpartition("-tag-")[2]
    # A name like `lr_0.01.csv` is a run's, and says nothing of what was plotted.
    meaning = meaning_of(stem)
    is_telling = meaning and not (meaning.quantity == "lr" and meaning.one_of_several)
    return stem if stem in requested or (is_telling and meaning and meaning.quantity != STEP) else None
