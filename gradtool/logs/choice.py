"""Which column each signal is read from."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping

import numpy as np

from gradtool.errors import DumpError
from gradtool.logs.columns import (
    EVALUATION,
    GRAD_NORM,
    GUESS,
    LOSS,
    MEAN,
    SIGNALS,
    VALUE,
    Meaning,
    meaning_of,
    preference_of,
    quantity_of,
    run_and_key,
)
from gradtool.logs.errors import MissingColumn, NotALog
from gradtool.logs.numbers import numbers_in
from gradtool.logs.table import Column, Kind, Table
from gradtool.names import shortened, some_of

_MOST_NAMES_SHOWN = 12
_SAMPLED_ROWS = 20


def chosen_signals(
    table: Table, requested: Mapping[str, str], notify: Callable[[str], None]
) -> dict[str, str]:
    """The name that each signal is read from."""
    for quantity, name in requested.items():
        if name not in table.columns:
            state = "is empty" if name in table.names else "is not there"
            raise MissingColumn(
                table.paths[0], f"{name!r}, given for the {quantity}, {state}; {_contents(table)}"
            )
    chosen = {quantity: requested[quantity] for quantity in SIGNALS if quantity in requested}
    for quantity in SIGNALS:
        names = [name for name in table.holding(quantity) if name not in requested.values()]
        names = of_same_run(names, list(chosen.values()))
        if quantity not in chosen and (best := _best(table, quantity, names, bool(chosen), notify)):
            chosen[quantity] = best
    if not chosen and (values := table.holding(VALUE)) and table.kind is Kind.EXPORT:
        raise NotALog(
            table.paths[0],
            f"neither its name nor its header says what {values[0]!r} is; "
            f"say which with {option(LOSS, values[0])} or {option(GRAD_NORM, values[0])}",
        )
    if not chosen:
        raise not_understood(table)
    return chosen


def of_same_run(names: list[str], chosen: list[str]) -> list[str]:
    """An export may hold several runs. Once one is chosen, the others' columns are no rivals."""
    runs = {run_and_key(name)[0] for name in chosen} - {""}
    return [name for name in names if not runs or run_and_key(name)[0] in {"", *runs}]


def _best(
    table: Table, quantity: str, names: list[str], has_other: bool, notify: Callable[[str], None]
) -> str | None:
    names = [name for name in names if preference_of(name) < GUESS or _is_measured(name, table.columns[name])]
    names = _without_renamed(table, _without_strays(table, names))
    if not names:
        return None
    meanings = {name: meaning_of(name) or Meaning(quantity) for name in names}
    closest = min(meaning.preference for meaning in meanings.values())
    best, *peers = _of_each_step(table, [name for name in names if meanings[name].preference == closest])
    meaning, path = meanings[best], table.paths[0]
    differing = [name for name in names if differs(table.columns[name], table.columns[best])]
    rivals = [name for name in peers if name in differing and not meaning.one_of_several]
    if rivals and quantity != LOSS and has_other:
        notify(f"{path}: no {quantity} was read, since {choices(quantity, [best, *rivals])}")
        return None
    if rivals and quantity == LOSS and (total := _total_among(table, names)):
        notify(f"{path}: the loss is read from {total!r}, of which the other losses are parts")
        return total
    if rivals:
        raise table.error(choices(quantity, list(dict.fromkeys([best, *rivals, *differing]))))
    is_guess = meaning.preference >= GUESS
    others = [repr(name) for name in differing if is_guess or meanings[name].preference < GUESS]
    instead = f", not {some_of(others)}" if others else ""
    if meaning.preference >= MEAN:
        notify(
            f"{path}: the {quantity} is read from {best!r}{instead}: a mean, as no single step's is logged"
        )
    elif is_guess:
        notify(
            f"{path}: {best!r} is taken for the {quantity}{instead}; --column {quantity}=NAME names another"
        )
    elif others:
        notify(f"{path}: the {quantity} is read from {best!r}{instead}")
    return best


def _total_among(table: Table, names: list[str]) -> str | None:
    """The column that is the sum or the mean of the others, whatever it is called."""
    samples = [numbers_in(table.columns[name].where(slice(_SAMPLED_ROWS))).column for name in names]
    if len(names) < 3 or not all(np.array_equal(sample.rows, samples[0].rows) for sample in samples):
        return None
    values = np.array([sample.cells for sample in samples])
    values = values[:, np.isfinite(values).all(axis=0)]
    for at, name in enumerate(names):
        rest = np.delete(values, at, axis=0)
        if values.size and any(
            np.allclose(whole, values[at], 2e-3, 0) for whole in (rest.sum(0), rest.mean(0))
        ):
            return name
    return None


def _is_measured(name: str, column: Column) -> bool:
    """A name like `loss_mode` or `grad_clip_norm` is a setting's, which shows in its cells."""
    numbers, faults, _ = numbers_in(column.where(slice(_SAMPLED_ROWS)), groups=True)
    return len(numbers) > len(faults) and ("clip" not in name.lower() or column.varies() or len(column) == 1)


def _without_strays(table: Table, names: list[str]) -> list[str]:
    """Leaves out settings and summaries that are named like a figure of each step."""
    compared = [*names, *table.holding(LOSS)] if table.kind is Kind.PRINTED else names
    if len({run_and_key(name)[0] for name in compared}) > 1:
        return names
    most = max((len(table.columns[name]) for name in compared), default=0)
    return [name for name in names if len(table.columns[name]) > min(2, most // 3)]


def _without_renamed(table: Table, names: list[str]) -> list[str]:
    """A run that starts again may log under another name, and it is the last attempt that is judged."""
    if table.kind is Kind.EXPORT:
        return names
    firsts = [table.columns[name].rows[0] for name in names if preference_of(name) < MEAN]
    restarts = [row for row in table.restarts if row <= max(firsts, default=-1)]
    return [name for name in names if table.columns[name].rows[-1] >= max(restarts, default=0)]


def _of_each_step(table: Table, names: list[str]) -> list[str]:
    """Of equally good names, those that are logged as the training goes, and not only at evaluations."""
    if len(names) < 2 or len({run_and_key(name)[0] for name in names}) > 1:
        return names
    evaluations = [table.columns[name] for name in table.holding(EVALUATION)]
    names = [n for n in names if not any(_coincide(table, table.columns[n], e) for e in evaluations)] or names
    is_guess = preference_of(names[0]) >= GUESS
    most = max(len(table.columns[name]) for name in names)
    # A GAN's generator may train at every fifth step, and is no lesser for that.
    names = [name for name in names if len(table.columns[name]) * (10 if is_guess else 2) > most]
    if table.kind is Kind.PRINTED:  # there, a plain `loss` may be any loss
        return [name for name in names if "train" in name.lower()] or names
    return names


def _coincide(table: Table, column: Column, evaluation: Column) -> bool:
    if table.kind in (Kind.EVENTS, Kind.EXPORT):  # a row holds only one of the two
        return len(column) == len(evaluation)
    return bool(evaluation.filled_at(column.rows).all())


def differs(other: Column, chosen: Column) -> bool:
    """Whether it says anything that the chosen column does not."""
    if other is chosen or other.cells.tobytes() == chosen.cells.tobytes():
        return False
    filled, cells = chosen.at(other.rows)
    return not (
        filled.all() and cells.dtype.kind == other.cells.dtype.kind and np.array_equal(cells, other.cells)
    )


def choices(quantity: str, names: list[str]) -> str:
    shown = [repr(name) for name in names]
    listed = " and ".join(shown) if len(names) == 2 else some_of(shown, _MOST_NAMES_SHOWN)
    return f"{listed} could each be the {quantity}; choose one, as with {option(quantity, names[0])}"


def option(quantity: str, name: str) -> str:
    return f"--column {shlex.quote(f'{quantity}={name}')}"


def not_understood(table: Table) -> DumpError:
    is_unknown = any(quantity_of(name) in (None, EVALUATION) for name in table.names)
    advice = "; if one of them is the loss, give --column loss=NAME" if is_unknown else ""
    return NotALog(
        table.paths[0],
        f"found no training loss or gradient norm {table.extent}as a column, a JSON key, a TensorBoard tag "
        f"or a printed `loss: 2.5`; {_contents(table)}{advice}",
    )


def _contents(table: Table) -> str:
    if not table.names and table.first_line:
        return f"it begins {shortened(table.first_line, 60)!r}"
    if not table.names:
        return "it has no named numbers"
    empty = (
        set()
        if table.extent
        else {n for n in table.names if quantity_of(n) in SIGNALS} - table.columns.keys()
    )
    if empty and not table.columns:
        return "it has a header, but no rows"
    names = table.names
    if len(names) > _MOST_NAMES_SHOWN:
        names = sorted(names, key=lambda name: meaning_of(name) is None)
    shown = [f"{name!r} (empty)" if name in empty else repr(name) for name in names]
    return f"it has {some_of(shown, _MOST_NAMES_SHOWN)}"
