"""Megatron-LM's `iteration 20/1000 | ... | lm loss: ... | number of skipped iterations: 0 |` lines.

It prints the mean loss since the last line only if `mean > 0`, so a NaN shows as a line with no
loss. A skipped iteration adds nothing to the mean, which is then 0 or left out too.
"""

from __future__ import annotations

import numpy as np

from gradtool.logs.columns import GRAD_NORM, LOSS, normalized
from gradtool.logs.dialects.hints import DialectHints
from gradtool.logs.table import Column, Format, Table, join_columns


def read(table: Table) -> DialectHints | None:
    names = [name for name in table.columns if normalized(name).endswith("skippediterations")]
    if table.format is not Format.TEXT or not names:
        return None
    skipped = table.columns[names[0]]
    losses = [name for name in table.names_of(LOSS) if skipped.has(table.columns[name].rows).any()]
    name = "lm loss" if "lm loss" in losses or not losses else losses[0]
    loss = table.columns.get(name, skipped.where(slice(0)))
    is_unprinted = ~loss.has(skipped.rows) & (skipped.values == 0)
    for norms in map(table.columns.__getitem__, table.names_of(GRAD_NORM)):
        # A negative loss is left out too, but has a finite norm.
        is_unprinted &= ~norms.where(np.isfinite(norms.values)).has(skipped.rows)
    rows = skipped.rows[is_unprinted & bool(losses or table.names_of(GRAD_NORM))]
    loss = loss.where((loss.values != 0) | (skipped.at(loss.rows) == 0))
    loss = join_columns([loss, Column(rows, np.full(len(rows), np.nan))])
    return DialectHints(table.with_columns({name: loss}), {LOSS: name}, loss_is_mean=True)
