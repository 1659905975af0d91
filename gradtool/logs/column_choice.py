"""Chooses the column for each signal, and sums a loss that is logged in parts."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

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
from gradtool.logs.errors import AmbiguousColumn, MissingColumn
from gradtool.logs.table import Column, Format, Table
from gradtool.names import some_of

# DPO and reward models log rewards too, but learn from fixed pairs, so their loss does show progress.
_PREFERENCE_WORDS = {"chosen", "rejected", "margin", "margins"}
# Words that name the two losses of adversarial training: a GAN's, or an actor's and a critic's.
_ADVERSARIES = (
    (r"d|dis|disc|discr|discriminator|critic|dloss|lossd", r"g|gen|generator|gloss|lossg"),
    (r"critic|value|vf|qf", r"actor|policy|pg"),
)
_SAMPLED_ROWS = 20
_MOST_NAMES = 12


class Choice(NamedTuple):
    """The column or columns that one signal is read from."""

    names: tuple[str, ...]  # several names are summed
    column: Column
    has_rivals: bool = False

    @property
    def derivation(self) -> str | None:
        return f"the sum of {_listed(self.names)}" if len(self.names) > 1 else None


def chosen_signals(table: Table, given: Mapping[str, str]) -> dict[str, Choice]:
    """Chooses the column for each signal that the table has. `given`, such as `{"loss": "mse"}`, overrides that."""
    for quantity, name in given.items():
        if name not in table.columns:
            state = "is empty" if name in table.names else "does not exist"
            cause = f"the {quantity} column {name!r} {state}; the log has {names_in(table)}"
            raise MissingColumn(table.paths[0], cause)
    runs = {run_and_key(name)[0] for name in given.values()} - {""}
    is_preferences = any(
        count and _PREFERENCE_WORDS & set(words_of(name)) for name, count in table.names.items()
    )
    # The metrics of reinforcement learning are read only beside a training reward.
    needs_reward = {KL, ENTROPY, EQUAL_REWARDS} | ({REWARD} if is_preferences else set())
    chosen: dict[str, Choice] = {}
    for quantity in SIGNALS:
        names = [name for name in table.names_of(quantity) if name not in given.values()]
        names = [name for name in names if not runs or run_and_key(name)[0] in {"", *runs}]
        if quantity in given:
            chosen[quantity] = Choice((given[quantity],), table.columns[given[quantity]])
        elif quantity in needs_reward and REWARD not in chosen:
            continue
        elif names := _logged_each_step(
            table, names, max((len(choice.column) for choice in chosen.values()), default=0)
        ):
            _refuse_several_runs(table, quantity, names)
            if choice := (
                _total_loss(table, names) if quantity == LOSS else _best_column(table, quantity, names)
            ):
                chosen[quantity] = choice
    return chosen


def names_in(table: Table) -> str:
    """The table's column names for a message. If there are many, the recognised ones come first."""
    names = sorted(
        table.names, key=lambda name: len(table.names) > _MOST_NAMES and not meaning_of(name).quantity
    )
    return some_of([repr(name) + " (empty)" * (not table.names[name]) for name in names], _MOST_NAMES)


def column_option(quantity: str, name: str) -> str:
    return f"--column {shlex.quote(f'{quantity}={name}')}"


def _listed(names: tuple[str, ...]) -> str:
    return f"{some_of(names[:-1], _MOST_NAMES)} and {names[-1]}"


def _logged_each_step(table: Table, names: list[str], lead_rows: int) -> list[str]:
    """Drops the columns that are settings or final summaries, though named like a per-step metric."""
    if len({run_and_key(name)[0] for name in names}) > 1:
        return names  # in an export of several runs, a short column is a short run
    most = max([lead_rows * (table.format is Format.TEXT), *(len(table.columns[name]) for name in names)])
    names = [name for name in names if len(table.columns[name]) > min(2, most // 3)]
    names = [
        name for name in names if "clip" not in name.lower() or table.columns[name].varies() or most == 1
    ]
    # A restarted run may log under another name, and the last attempt is the one that is diagnosed.
    last_start = max(
        (table.columns[name].rows[0] for name in names if not meaning_of(name).is_mean), default=0
    )
    restart = max((row for row in table.restarts if row <= last_start), default=0)
    return [name for name in names if table.columns[name].rows[-1] >= restart]


def _refuse_several_runs(table: Table, quantity: str, names: list[str]) -> None:
    """Raises if the table has the same metric for several runs, with different values."""
    keys = [run_and_key(name)[1].removesuffix(" (2)") for name in names]
    repeated = [name for name, key in zip(names, keys, strict=True) if keys.count(key) > 1]
    if any(_differ(table.columns[name], table.columns[repeated[0]]) for name in repeated):
        listed = _listed(tuple(map(repr, repeated)))
        cause = f"{listed} could each be the {quantity}; choose one, as with {column_option(quantity, repeated[0])}"
        raise AmbiguousColumn(table.paths[0], cause)


def _differ(first: Column, second: Column) -> bool:
    return not np.array_equal(first.values, second.values, equal_nan=True)


def _best_column(table: Table, quantity: str, names: list[str]) -> Choice | None:
    """The best of several columns for a quantity, with a notice if the choice is not obvious."""
    sizes = {name: len(table.columns[name]) for name in names}
    most = max(sizes.values())
    # A column with a better name but far fewer rows loses.
    dense = [name for name in names if sizes[name] * (2 if sizes[name] < _SAMPLED_ROWS else 10) >= most]
    evaluations = [table.columns[name] for name in table.names_of(EVALUATION)]

    def rank(name: str) -> tuple[object, ...]:
        meaning, column = meaning_of(name), table.columns[name]
        is_at_evaluations = any(evaluation.has(column.rows).all() for evaluation in evaluations)
        return meaning.is_part, meaning.is_mean, meaning, is_at_evaluations

    best = min(dense, key=rank)
    meaning = meaning_of(best)
    others = [name for name in names if _differ(table.columns[name], table.columns[best])]
    if quantity == GRAD_NORM and meaning.is_part and len(others) > 1:
        table.add_notice(
            f"the gradient norm is not read, as several columns fit; try {column_option(quantity, best)}"
        )
        return None
    others = [
        repr(name) for name in others if meaning_of(name).preference < GUESS or meaning.preference >= GUESS
    ]
    instead = f", not {some_of(others)}" if others else ""
    if meaning.is_mean:
        table.add_notice(f"the {quantity} is read from {best!r}, which is a mean over several steps{instead}")
    elif meaning.preference >= GUESS and (quantity != LR or others):
        table.add_notice(
            f"{best!r} is used as the {quantity}{instead}; --column {quantity}=NAME overrides this"
        )
    elif others:
        table.add_notice(f"the {quantity} is read from {best!r}{instead}")
    return Choice((best,), table.columns[best])


def _total_loss(table: Table, names: list[str]) -> Choice | None:
    """The column that is the total loss, or else the sum of its parts."""
    totals = [name for name in names if not meaning_of(name).is_part]
    sides = _adversarial_losses(names)
    if sides and not any(meaning_of(name).preference < GUESS for name in totals):
        parts = [name for side in sides for name in _total_or_all(table, side)]
    elif totals:
        return _best_column(table, LOSS, totals)
    else:
        # `mse` and `nll` are seldom terms of one sum, and an epoch's mean repeats its steps.
        terms = [name for name in names if meaning_of(name).preference <= GUESS] or names[:1]
        parts = _total_or_all(table, [name for name in terms if not meaning_of(name).is_mean] or terms)
    if len(parts) == 1:
        return _best_column(table, LOSS, parts)
    columns = [table.columns[name] for name in parts]
    # Parts may be on lines of their own, so each step's sum is taken at the last of them.
    anchor = max(columns, key=lambda column: (len(column), column.rows[0]))
    with np.errstate(all="ignore"):
        total = np.sum([column.at(anchor.rows) for column in columns], axis=0)
    choice = Choice(tuple(parts), Column(anchor.rows, total), bool(sides))
    table.add_notice(f"the loss is {choice.derivation}; to use a single column, give --column loss=NAME")
    return choice


def _adversarial_losses(names: list[str]) -> list[list[str]]:
    """The loss columns of each of two adversaries, or nothing if the log has no such pair."""
    for patterns in _ADVERSARIES:
        sides = [
            [n for n in names if any(re.fullmatch(side, word) for word in words_of(n))] for side in patterns
        ]
        if all(sides) and set(sides[0]).isdisjoint(sides[1]):
            return sides
    return []


def _total_or_all(table: Table, names: list[str]) -> list[str]:
    """The column that is the sum or mean of the others, whatever its name, or else all the columns."""
    rows = table.columns[names[0]].rows[:_SAMPLED_ROWS]
    values = np.array([table.columns[name].at(rows) for name in names])
    values = values[:, np.isfinite(values).all(axis=0)]
    for at, name in enumerate(names if len(names) > 2 and values.size else ()):
        rest = np.delete(values, at, axis=0)
        if any(np.allclose(whole, values[at], 2e-3, 0) for whole in (rest.sum(0), rest.mean(0))):
            return [name]
    return names
