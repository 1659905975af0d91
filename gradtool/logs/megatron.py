"""What Megatron's printed lines say by leaving the loss out."""

from __future__ import annotations

import numpy as np

from gradtool.logs.columns import GRAD_NORM, LOSS, SKIPPED
from gradtool.logs.numbers import numbers_in
from gradtool.logs.table import Column, Kind, Table, joined


def is_megatrons(table: Table) -> bool:
    return table.kind is Kind.PRINTED and bool(table.holding(SKIPPED))


def with_unprinted_losses(table: Table, signals: dict[str, Column]) -> dict[str, Column]:
    """It prints a mean loss only if that compares as 0 or more, so a NaN shows as a line without one.

    A skipped iteration adds nothing to the mean, which is then 0 or, in older versions, left out too.
    """
    skipped = numbers_in(table.columns[table.holding(SKIPPED)[0]]).column
    loss = signals.get(LOSS, skipped.where(slice(0)))
    was_skipped = skipped.where(skipped.cells > 0).filled_at(loss.rows)
    is_unprinted = ~loss.filled_at(skipped.rows) & (skipped.cells == 0)
    if norms := signals.get(GRAD_NORM):  # a negative loss is left out too, but has a finite norm
        is_unprinted &= ~norms.where(np.isfinite(norms.cells)).filled_at(skipped.rows)
    elif LOSS not in signals:
        return signals
    rows = skipped.rows[is_unprinted]
    loss = joined([loss.where(~(was_skipped & (loss.cells == 0))), Column(rows, np.full(len(rows), np.nan))])
    others = {quantity: column for quantity, column in signals.items() if quantity != LOSS}
    return {LOSS: loss} | others if len(loss) else others
