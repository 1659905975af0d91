"""What a reader should know about a log that was read without fault."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradtool.logs.attempts import Series
from gradtool.logs.columns import BAR, EVALUATION, RUN
from gradtool.logs.formats.source import decoded
from gradtool.logs.table import Kind, Table
from gradtool.names import counted, some_of

_FEWEST_EMPTY_ROWS = 3


def remarks(
    table: Table,
    signals: dict[str, Series],
    attempts: list[dict[str, Series]],
    *,
    counter: str | None,
) -> Iterator[str]:
    quantity, lead = next(iter(signals.items()))
    repeats = len(lead.rows) - sum(len(attempt[quantity].rows) for attempt in attempts if quantity in attempt)
    if repeats and counter != BAR and lead.ranks is None and _repeats_differ(lead):
        yield (
            f"steps repeat on {counted(repeats, 'row')}, as with ranks or micro-batches; "
            "each step's last value is used, or a nonfinite one"
        )
    if counter == "_step" or (counter == "Step" and any(name.endswith("__MIN") for name in table.names)):
        yield f"{counter!r} is W&B's count of calls to `log`, which need not be the optimizer's steps"
    for name in table.holding(RUN):
        if table.kind is Kind.RECORDS and len(attempts) > 1 and table.columns[name].varies():
            runs = [repr(decoded(run)) for run in dict.fromkeys(table.columns[name].cells.tolist())]
            yield f"it holds several values of {name!r} ({some_of(runs)}), which are read as attempts of one run"


def _repeats_differ(series: Series) -> bool:
    bits = series.values.view(np.int64)
    return bool(((series.steps[1:] == series.steps[:-1]) & (bits[1:] != bits[:-1])).any())


def first_blank_row(table: Table, counter: str | None, series: Series) -> int | None:
    """If far more training rows follow its last value than ever lay between two, the first of them."""
    if counter is None or table.kind is not Kind.RECORDS or len(series.rows) < 2 or series.rows[0] < 0:
        return None
    rows = table.columns[counter].rows
    rows = rows[np.searchsorted(rows, series.rows[-1], side="right") :]
    for name in table.holding(EVALUATION):
        rows = rows[~table.columns[name].filled_at(rows)]
    return int(rows[0]) if len(rows) >= max(_FEWEST_EMPTY_ROWS, 2 * np.diff(series.rows).max()) else None
