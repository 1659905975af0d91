"""How two logs in one folder relate: the same run by another writer, or a later part of it."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from gradtool.attempts import end_to_end
from gradtool.logs.columns import LOSS, SIGNALS, STEP, WITNESSES
from gradtool.logs.log import Log
from gradtool.logs.steps import NUMBERED, ROW
from gradtool.signals import Floats, Signal
from gradtool.storage.stores import version

_RELATIVE, _ABSOLUTE = 5e-3, 1e-4  # printed with as few as three digits, or four decimals
SAME_TIME = 2.0  # seconds: a copy or a checkout stamps its files this close together
_AGREEING_SHARE = 0.9
_MATCHED_ROWS = 3
_MOST_STRIDES_BETWEEN = 3


def lead(attempt: dict[str, Signal]) -> Signal:
    return next(attempt[quantity] for quantity in SIGNALS if quantity in attempt)


def has_witness(log: Log) -> bool:
    return any(quantity in attempt for attempt in log.attempts for quantity in WITNESSES)


def standing(log: Log) -> tuple[bool, bool]:
    """Whether it has a loss, a reward or a norm, and whether it has real steps."""
    return has_witness(log), log.unit == STEP and not log.counts_batches


def first_step(log: Log) -> int:
    return min(int(lead(attempt).steps[0]) for attempt in log.attempts)


def reach(log: Log) -> int:
    return max(int(lead(attempt).steps[-1]) for attempt in log.attempts)


def stride(log: Log) -> int:
    steps = max((lead(attempt).steps for attempt in log.attempts), key=len)
    return int(np.median(np.diff(steps))) if len(steps) > 1 else max(int(steps[0]), 1)


def continues(later: Log, earlier: Log) -> bool:
    """Whether it begins partway through the other, or where that ends."""
    step = min(stride(later), stride(earlier))
    if later.unit == ROW or later.unit != earlier.unit:
        return False
    return first_step(earlier) + step < first_step(later) <= reach(earlier) + _MOST_STRIDES_BETWEEN * step


def shift_between(one: Log, other: Log) -> int | None:
    """What to add to one's steps to find the same losses in the other, as writers count from 0 or from 1."""
    ours, theirs = (
        [attempt[LOSS] for attempt in log.attempts[-5:] if LOSS in attempt] for log in (one, other)
    )
    for shift, a, b in itertools.product((0, -1, 1), ours, theirs):
        at = np.minimum(np.searchsorted(b.steps, a.steps + shift), len(b) - 1)
        is_shared = b.steps[at] == a.steps + shift
        is_enough = is_shared.sum() >= min(2, len(a), len(b))
        if is_enough and _close(a.values[is_shared], b.values[at[is_shared]]) >= _AGREEING_SHARE:
            return shift
    return None


def shifted(log: Log, shift: int) -> Log:
    attempts = tuple(
        {name: replace(s, steps=s.steps + shift) for name, s in each.items()} for each in log.attempts
    )
    resumed_at = tuple(step + shift for step in log.resumed_at)
    return replace(log, attempts=attempts, resumed_at=resumed_at, counts_batches=False)


def _close(one: Floats, other: Floats) -> float:
    return float(np.isclose(one, other, _RELATIVE, _ABSOLUTE, equal_nan=True).mean())


def lineage(log: Log, quantity: str) -> Signal | None:
    """The last attempt, with the history that it resumed from."""
    signals = [attempt[quantity] for attempt in log.attempts if quantity in attempt]
    return end_to_end(signals) if signals else None


def on_steps_of(printed: Log, state: Log) -> Log | None:
    """The Trainer prints a row for each that it saves, and goes on printing after the last checkpoint."""
    saved, rows = lineage(state, LOSS), printed.attempts[0].get(LOSS)
    if saved is None or rows is None or (skipped := _rows_before(printed, rows, state, saved)) is None:
        return None
    step = stride(state)
    # A first step that is logged out of turn is followed by the regular ones.
    beyond = saved.steps[-1] // step * step + step * np.arange(1, reach(printed) + 1)
    steps = np.append(saved.steps, beyond)[skipped:]
    attempts = tuple(
        {
            quantity: replace(signal, steps=steps[signal.steps - 1], averaged=quantity == LOSS and step > 1)
            for quantity, signal in attempt.items()
        }
        for attempt in printed.attempts
    )
    resumed_at = tuple(int(steps[row - 1]) for row in printed.resumed_at)
    notices = tuple(notice for notice in printed.notices if NUMBERED not in notice)
    return replace(printed, attempts=attempts, unit=STEP, resumed_at=resumed_at, notices=notices)


def _rows_before(printed: Log, rows: Signal, state: Log, saved: Signal) -> int | None:
    """How many saved rows come before the first printed one."""
    for start in (signal.values[:_MATCHED_ROWS] for signal in (rows, lineage(printed, LOSS) or rows)):
        for at in np.flatnonzero(np.isclose(saved.values, start[0], _RELATIVE, _ABSOLUTE)).tolist():
            overlap = saved.values[at : at + len(start)]
            if (at == 0 or len(overlap) > 1) and _close(overlap, start[: len(overlap)]) == 1:
                return int(at)
    if not (printed.epochs and state.epochs and state.epochs[1] > 0):
        return None
    # A job that started again and saved no checkpoint. Its epochs are printed too roughly to be the first choice.
    before = round(printed.epochs[0] / state.epochs[1] * len(saved)) - 1
    return min(max(before, 0), len(saved)) if before <= len(saved) + _MOST_STRIDES_BETWEEN else None


def with_later_attempt(log: Log, other: Log) -> Log:
    """Every log of the Trainer's has the same losses, so a newer one that differs is of another attempt."""
    last = replace(other, attempts=other.attempts[-1:])
    is_newer = written_at(other) > written_at(log) + SAME_TIME
    if not (log.hides_nan_loss and other.hides_nan_loss and is_newer) or first_step(last) > reach(log):
        return log
    if shift_between(last, log) is not None:
        return log
    resumed_at = {*log.resumed_at, first_step(last)} - {first_step(log)}
    return replace(
        log,
        paths=log.paths + other.paths,
        attempts=log.attempts + last.attempts,
        resumed_at=tuple(sorted(resumed_at)),
    )


def written_at(log: Log) -> float:
    return max(version(path)[2] for path in log.paths) / 1e9


def completed(log: Log, other: Log) -> Log:
    """With what only the other log of the same run has: its beginning, or another quantity."""
    attempts = [dict(attempt) for attempt in log.attempts]
    shares_nothing = attempts[0].keys().isdisjoint(other.attempts[0]) and log.unit == other.unit
    is_aligned = shift_between(log, other) == 0
    if continues(log, other) and (is_aligned or (log.hides_nan_loss and other.hides_nan_loss)):
        attempts[0] = {
            quantity: end_to_end([*filter(None, [lineage(other, quantity)]), signal])
            for quantity, signal in attempts[0].items()
        }
        log = replace(log, resumed_at=tuple(sorted({first_step(log), *log.resumed_at})))
    elif (
        (is_aligned or shares_nothing)
        and len(attempts) == len(other.attempts)
        and any(theirs.keys() - ours.keys() for ours, theirs in zip(attempts, other.attempts, strict=True))
    ):
        attempts = [theirs | ours for ours, theirs in zip(attempts, other.attempts, strict=True)]
    else:
        return log
    return replace(log, attempts=tuple(attempts), paths=tuple(dict.fromkeys(log.paths + other.paths)))
