"""Compares two logs, to tell whether they are one run seen by two loggers, or one continues the other."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from gradtool.attempts import end_to_end
from gradtool.logs.columns import LOSS, STEP
from gradtool.logs.log import Log
from gradtool.logs.steps import NUMBERED, ROW
from gradtool.signals import Floats, Signal

_RELATIVE, _ABSOLUTE = 5e-3, 1e-4  # tolerances: a printed value may have only three digits, or four decimals
SAME_TIME = 2.0  # seconds: mtimes this close may come from a copy or a checkout
_AGREEING_SHARE = 0.9
_MATCHED_ROWS = 3
_MOST_STRIDES_BETWEEN = 3


def continues(later: Log, earlier: Log) -> bool:
    """Whether the later log begins partway through the earlier one, or just after its end."""
    step = min(later.stride, earlier.stride)
    if later.unit == ROW or later.unit != earlier.unit:
        return False
    return earlier.first_step + step < later.first_step <= earlier.last_step + _MOST_STRIDES_BETWEEN * step


def shift_between(first: Log, second: Log) -> int | None:
    """The offset of -1, 0 or 1 step at which two logs have the same losses, or None if they differ."""
    ours, theirs = (
        [attempt[LOSS] for attempt in log.attempts[-5:] if LOSS in attempt] for log in (first, second)
    )
    for shift, a, b in itertools.product((0, -1, 1), ours, theirs):
        at = np.minimum(np.searchsorted(b.steps, a.steps + shift), len(b) - 1)
        is_shared = b.steps[at] == a.steps + shift
        is_enough = is_shared.sum() >= min(2, len(a), len(b))
        if is_enough and _share_close(a.values[is_shared], b.values[at[is_shared]]) >= _AGREEING_SHARE:
            return shift
    return None


def _share_close(first: Floats, second: Floats) -> float:
    return float(np.isclose(first, second, _RELATIVE, _ABSOLUTE, equal_nan=True).mean())


def _with_history(log: Log, quantity: str) -> Signal | None:
    """A quantity's last attempt, with the steps that it resumed from."""
    signals = [attempt[quantity] for attempt in log.attempts if quantity in attempt]
    return end_to_end(signals) if signals else None


def with_steps_from_state(printed: Log, state: Log) -> Log | None:
    """Gives the Trainer's printed rows the steps of its trainer_state.json, and prepends the earlier history."""
    saved = _with_history(state, LOSS)
    if saved is None or LOSS not in printed.attempts[0]:
        return None
    if (skipped := _rows_before(printed, state, saved)) is None:
        return None
    step = state.stride
    # `logging_first_step` adds a row off the regular grid, so round down to the grid.
    beyond = saved.steps[-1] // step * step + step * np.arange(1, printed.last_step + 1)
    steps = np.append(saved.steps, beyond)[skipped:]
    attempts = [
        {
            quantity: replace(signal, steps=steps[signal.steps - 1], averaged=quantity == LOSS and step > 1)
            for quantity, signal in attempt.items()
        }
        for attempt in printed.attempts
    ]
    for quantity, signal in attempts[0].items():
        attempts[0][quantity] = end_to_end([_with_history(state, quantity) or signal, signal])
    first_rows = (1, *printed.resumed_at) if skipped else printed.resumed_at
    return replace(
        printed,
        paths=state.paths + printed.paths if skipped else printed.paths,
        attempts=tuple(attempts),
        unit=STEP,
        resumed_at=tuple(int(steps[row - 1]) for row in first_rows),
        notices=tuple(notice for notice in printed.notices if NUMBERED not in notice),
    )


def _rows_before(printed: Log, state: Log, saved: Signal) -> int | None:
    """How many saved rows come before the first printed one. None if the output does not fit the history."""
    start = printed.attempts[0][LOSS].values[:_MATCHED_ROWS]
    for at in np.flatnonzero(np.isclose(saved.values, start[0], _RELATIVE, _ABSOLUTE)).tolist():
        overlap = saved.values[at : at + len(start)]
        if (at == 0 or len(overlap) > 1) and _share_close(overlap, start[: len(overlap)]) == 1:
            return int(at)
    if not (printed.epochs and state.epochs and state.epochs[1] > 0):
        return None
    # A job that resumed from the last checkpoint shares no row with it, so it is placed by its epoch.
    before = round(printed.epochs[0] / state.epochs[1] * len(saved)) - 1
    return len(saved) if abs(before - len(saved)) <= 1 else None


def with_missing_signals(log: Log, other: Log) -> Log:
    """Adds the quantities that only another log of the same run has."""
    if log.unit != other.unit or log.unit == ROW or len(log.attempts) != len(other.attempts):
        return log
    ours, theirs = log.attempts[0].keys(), other.attempts[0].keys()
    if theirs <= ours or not (ours.isdisjoint(theirs) or shift_between(log, other) == 0):
        return log
    attempts = tuple(extra | own for own, extra in zip(log.attempts, other.attempts, strict=True))
    return replace(log, attempts=attempts, paths=tuple(dict.fromkeys(log.paths + other.paths)))
