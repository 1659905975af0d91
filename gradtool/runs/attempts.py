"""When steps go back, a new attempt begins, and the earlier one's later steps are abandoned."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradtool.runs.snapshot import Snapshot
from gradtool.signals import Signal


class Attempt(NamedTuple):
    first_step: int
    last_step: int


class Record(NamedTuple):
    """What one or more sources hold of some steps."""

    snapshots: Sequence[Snapshot] = ()
    logged: dict[str, Signal] = {}  # noqa: RUF012 (never changed)

    @property
    def extent(self) -> Attempt | None:
        steps = [snapshot.step for snapshot in (*self.snapshots[:1], *self.snapshots[-1:])]
        steps += [int(signal.steps[at]) for signal in self.logged.values() for at in (0, -1)]
        return Attempt(min(steps), max(steps)) if steps else None

    def between(self, first: float, last: float) -> Record:
        kept = {
            name: signal.where((first <= signal.steps) & (signal.steps <= last))
            for name, signal in self.logged.items()
        }
        return Record(
            [snapshot for snapshot in self.snapshots if first <= snapshot.step <= last],
            {name: signal for name, signal in kept.items() if len(signal)},
        )


def joined(records: Iterable[Record]) -> Record:
    """Of records that follow one another, or that hold different ranks or quantities."""
    snapshots: list[Snapshot] = []
    pieces: dict[str, list[Signal]] = {}
    for record in records:
        snapshots += record.snapshots
        for name, signal in record.logged.items():
            pieces.setdefault(name, []).append(signal)
    snapshots.sort(key=lambda snapshot: (snapshot.step, -1 if snapshot.rank is None else snapshot.rank))
    return Record(snapshots, {name: _end_to_end(signals) for name, signals in pieces.items()})


def _end_to_end(signals: list[Signal]) -> Signal:
    if len(signals) == 1:
        return signals[0]
    return replace(
        signals[-1],
        steps=np.concatenate([signal.steps for signal in signals]),
        values=np.concatenate([signal.values for signal in signals]),
    )


def attempts_in(snapshots: Iterable[Snapshot]) -> list[Record]:
    """Of one journal, in the order written. A step that is written twice in a row counts once, as the later."""
    attempts: list[list[Snapshot]] = []
    for snapshot in snapshots:
        if not attempts or snapshot.step < attempts[-1][-1].step:
            attempts.append([])
        elif snapshot.step == attempts[-1][-1].step:
            attempts[-1].pop()
        attempts[-1].append(snapshot)
    return [Record(attempt) for attempt in attempts]


def with_history(attempts: Sequence[Record]) -> Record:
    """The last attempt, with the steps that it resumed from."""
    pieces, last = [], np.inf
    for attempt in reversed(attempts):
        if extent := attempt.extent:
            pieces.append(attempt if extent.last_step <= last else attempt.between(-np.inf, last))
            last = min(last, extent.first_step - 1)
    return joined(reversed(pieces))
