"""Chooses the column that each signal is read from, and adds up a loss that comes in parts."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gradtool.errors import DumpError
from gradtool.logs.columns import (
    ENTROPY,
    EQUAL_REWARDS,
    EVALUATION,
    GRAD_NORM,
    GUESS,
    KL,
    LOSS,
    LR,
    REWARD,
    SIGNALS,
    meaning_of,
    run_and_key,
    words_of,
)
from gradtool.logs.errors import MissingColumn
from gradtool.logs.table import Column, Format, Table
from gradtool.names import some_of

# DPO and reward models log rewards too, but learn from fixed pairs, so their loss does show progress.
_PREFERENCES = {"chosen", "rejected", "margin", "margins"}
# The losses of two optimizers that work against each other.
_RIVALS = (
    (r"d|dis|disc|discr|discriminator|critic|dloss|lossd", r"g|gen|generator|gloss|lossg"),
    (r"critic|value|vf|qf", r"actor|policy|pg"),
)
_SAMPLED_ROWS = 20
_MOST_NAMES = 12


class Choice(NamedTuple):
    names: tuple[str, ...]  # several are added up
    column: Column
    has_rivals: bool = False

    @property
    def derivation(self) -> str | None:
        return f"the sum of {_listed(self.names)}" if len(self.names) > 1 else None


def chosen_signals(table: Table, given: Mapping[str, str]) -> dict[str, Choice]:
    """`given` names the columns of some quantities."""
    for quantity, name in given.items():
        if name not in table.columns:
            state = "is empty" if name in table.names else "is not there"
            cause = f"{name!r}, given for the {quantity}, {state}; it has {names_in(table)}"
            raise MissingColumn(table.paths[0], cause)
    runs = {run_and_key(name)[0] for name in given.values()} - {""}
    is_preferences = any(count and _PREFERENCES & set(words_of(name)) for name, count in table.names.items())
    chosen: dict[str, Choice] = {}
    for quantity in SIGNALS:
        names = [name for name in table.holding(quantity) if name not in given.values()]
        names = [name for name in names if not runs or run_and_key(name)[0] in {"", *runs}]
        if quantity in given:
            chosen[quantity] = Choice((given[quantity],), table.columns[given[quantity]])
        elif (quantity in (KL, ENTROPY, EQUAL_REWARDS) and REWARD not in chosen) or (
            quantity == REWARD and is_preferences
        ):
            continue
        elif names := _measured(table, names, max((len(one.column) for one in chosen.values()), default=0)):
            _refuse_several_runs(table, quantity, names)
            if choice := (_loss(table, names) if quantity == LOSS else _best(table, quantity, names)):
                chosen[quantity] = choice
    return chosen


def names_in(table: Table) -> str:
    names = sorted(
        table.names, key=lambda name: len(table.names) > _MOST_NAMES and not meaning_of(name).quantity
    )
    return some_of([repr(name) + " (empty)" * (not table.names[name]) for name in names], _MOST_NAMES)


def option(quantity: str, name: str) -> str:
    return f"--column {shlex.quote(f'{quantity}={name}')}"


def _listed(names: tuple[str, ...]) -> str:
    return f"{some_of(names[:-1], _MOST_NAMES)} and {names[-1]}"


def _measured(table: Table, names: list[str], lead_rows: int) -> list[str]:
    """Leaves out settings and closing summaries that are named like a figure of each step."""
    if len({run_and_key(name)[0] for name in names}) > 1:
        return names  # a short run of an export is a run too
    most = max([lead_rows * (table.format is Format.TEXT), *(len(table.columns[name]) for name in names)])
    names = [name for name in names if len(table.columns[name]) > min(2, most // 3)]
    names = [
        name for name in names if "clip" not in name.lower() or table.columns[name].varies() or most == 1
    ]
    # A run that starts again may log under another name, and it is the last attempt that is judged.
    last_start = max(
        (table.columns[name].rows[0] for name in names if not meaning_of(name).is_mean), default=0
    )
    restart = max((row for row in table.restarts if row <= last_start), default=0)
    return [name for name in names if table.columns[name].rows[-1] >= restart]


def _refuse_several_runs(table: Table, quantity: str, names: list[str]) -> None:
    keys = [run_and_key(name)[1].removesuffix(" (2)") for name in names]
    repeated = [name for name, key in zip(names, keys, strict=True) if keys.count(key) > 1]
    if any(_differ(table.columns[name], table.columns[repeated[0]]) for name in repeated):
        listed = _listed(tuple(map(repr, repeated)))
        cause = f"{listed} could each be the {quantity}; choose one, as with {option(quantity, repeated[0])}"
        raise DumpError(table.paths[0], cause)


def _differ(one: Column, other: Column) -> bool:
    return not np.array_equal(one.values, other.values, equal_nan=True)


def _best(table: Table, quantity: str, names: list[str]) -> Choice | None:
    sizes = {name: len(table.columns[name]) for name in names}
    most = max(sizes.values())
    # A few rows of the best name show less than many of the next.
    dense = [name for name in names if sizes[name] * (2 if sizes[name] < _SAMPLED_ROWS else 10) >= most]
    evaluations = [table.columns[name] for name in table.holding(EVALUATION)]

    def rank(name: str) -> tuple[object, ...]:
        meaning, column = meaning_of(name), table.columns[name]
        is_at_evaluations = any(one.has(column.rows).all() for one in evaluations)
        return meaning.is_part, meaning.is_mean, meaning, is_at_evaluations

    best = min(dense, key=rank)
    meaning = meaning_of(best)
    others = [name for name in names if _differ(table.columns[name], table.columns[best])]
    if quantity == GRAD_NORM and meaning.is_part and len(others) > 1:
        table.tell(
            f"no grad_norm was read, as several could be it; choose one, as with {option(quantity, best)}"
        )
        return None
    others = [
        repr(name) for name in others if meaning_of(name).preference < GUESS or meaning.preference >= GUESS
    ]
    instead = f", not {some_of(others)}" if others else ""
    if meaning.is_mean:
        table.tell(f"the {quantity} is read from {best!r}, which is a mean{instead}")
    elif meaning.preference >= GUESS and (quantity != LR or others):
        table.tell(f"{best!r} is taken for the {quantity}{instead}; --column {quantity}=NAME names another")
    elif others:
        table.tell(f"the {quantity} is read from {best!r}{instead}")
    return Choice((best,), table.columns[best])


def _loss(table: Table, names: list[str]) -> Choice | None:
    wholes = [name for name in names if not meaning_of(name).is_part]
    sides = _rival_sides(names)
    if sides and not any(meaning_of(name).preference < GUESS for name in wholes):
        parts = [name for side in sides for name in _total_or_all(table, side)]
    elif wholes:
        return _best(table, LOSS, wholes)
    else:
        # `mse` and `nll` are seldom terms of one sum, and an epoch's mean repeats its steps.
        terms = [name for name in names if meaning_of(name).preference <= GUESS] or names[:1]
        parts = _total_or_all(table, [name for name in terms if not meaning_of(name).is_mean] or terms)
    if len(parts) == 1:
        return _best(table, LOSS, parts)
    columns = [table.columns[name] for name in parts]
    # Parts may be on lines of their own, so each step's sum is taken at the last of them.
    anchor = max(columns, key=lambda column: (len(column), column.rows[0]))
    with np.errstate(all="ignore"):
        total = np.sum([column.at(anchor.rows) for column in columns], axis=0)
    choice = Choice(tuple(parts), Column(anchor.rows, total), bool(sides))
    table.tell(f"the loss is {choice.derivation}; --column loss=NAME names one alone")
    return choice


def _rival_sides(names: list[str]) -> list[list[str]]:
    for patterns in _RIVALS:
        sides = [
            [n for n in names if any(re.fullmatch(side, word) for word in words_of(n))] for side in patterns
        ]
        if all(sides) and set(sides[0]).isdisjoint(sides[1]):
            return sides
    return []


def _total_or_all(table: Table, names: list[str]) -> list[str]:
    """The one that is the sum or the mean of the others, whatever it is called, or else all of them."""
    rows = table.columns[names[0]].rows[:_SAMPLED_ROWS]
    values = np.array([table.columns[name].at(rows) for name in names])
    values = values[:, np.isfinite(values).all(axis=0)]
    for at, name in enumerate(names if len(names) > 2 and values.size else ()):
        rest = np.delete(values, at, axis=0)
        if any(np.allclose(whole, values[at], 2e-3, 0) for whole in (rest.sum(0), rest.mean(0))):
            return [name]
    return names
