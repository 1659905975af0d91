"""Whether a logged figure is one step's, or a mean over the steps since the row before."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradtool.logs.attempts import Series
from gradtool.logs.columns import (
    EPOCH,
    LOSS,
    MEAN,
    bare,
    meaning_of,
    run_and_key,
)
from gradtool.logs.megatron import is_megatrons
from gradtool.logs.numbering import bar_steps
from gradtool.logs.steps import Axis, first_numbers
from gradtool.logs.table import Kind, Table

_LIGHTNING_INTERVAL = 50  # its default, which may happen to be about an epoch


def is_averaged(
    table: Table,
    axis: Axis,
    quantity: str,
    name: str,
    series: Series,
    notify: Callable[[str], None],
    *,
    is_trainer: bool,
) -> bool:
    meaning = meaning_of(name)
    if meaning and meaning.preference >= MEAN:
        return True
    if quantity != LOSS:
        return False
    changes = np.diff(series.steps, prepend=0)
    is_spaced = bool(np.median(changes[changes > 0]) > 1) if (changes > 0).any() else False
    if is_megatrons(table) or (is_trainer and bare(run_and_key(name)[1]) in ("loss", "trainloss")):
        if axis.numbered:  # only a bar can show that every step was logged
            bars = bar_steps(table, axis.steps)
            return bars is None or bars.values[-1] > bars.steps[-1]
        return is_spaced
    if axis.unit == EPOCH:
        return True
    if is_spaced and not (meaning and meaning.preference == 0) and _is_once_an_epoch(table, series):
        notify(f"{table.paths[0]}: {name!r} is logged once an epoch, so it is taken for the epoch's mean")
        return True
    return False


def _is_once_an_epoch(table: Table, series: Series) -> bool:
    """Lightning gives an epoch's mean no suffix, unless each step's loss is logged too."""
    if not table.holding(EPOCH) or len(series.rows) < 2:
        return False
    if np.median(np.diff(series.steps)) == _LIGHTNING_INTERVAL:
        return False
    rows = np.sort(np.abs(series.rows))[:1000]
    epochs = first_numbers(table, EPOCH, rows)
    if epochs is None:
        return False
    of_rows = epochs.cells[np.minimum(np.searchsorted(epochs.rows, rows), len(epochs) - 1)]
    if table.kind is Kind.PRINTED:
        of_rows = epochs.at(rows)[1]
    changes = np.diff(of_rows)
    return bool((changes != 0).all() and np.median(np.abs(changes)) == 1)
