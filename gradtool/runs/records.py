"""The Record: the snapshots and logged signals of a range of steps, and how attempts' Records are joined."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gradtool.attempts import Attempt, attempt_starts, end_to_end, kept_until
from gradtool.runs.snapshot import Snapshot
from gradtool.signals import Signal


class Record(NamedTuple):
    """The snapshots and logged signals of some steps."""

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


def join_records(records: Iterable[Record]) -> Record:
    """Merges records that follow one another, or that hold different ranks or quantities."""
    snapshots: list[Snapshot] = []
    pieces: dict[str, list[Signal]] = {}
    for record in records:
        snapshots += record.snapshots
        for name, signal in record.logged.items():
            pieces.setdefault(name, []).append(signal)
    snapshots.sort(key=lambda snapshot: (snapshot.step, -1 if snapshot.rank is None else snapshot.rank))
    return Record(snapshots, {name: end_to_end(signals) for name, signals in pieces.items()})


def attempts_in(snapshots: Sequence[Snapshot]) -> list[Record]:
    """Splits a journal's snapshots into attempts. Of a step that is written twice in a row, the later counts."""
    starts = attempt_starts(np.array([snapshot.step for snapshot in snapshots], np.int64))
    spans = itertools.pairwise([0, *starts, len(snapshots)])
    return [
        Record(list({snapshot.step: snapshot for snapshot in snapshots[start:end]}.values()))
        for start, end in spans
    ]


def with_history(attempts: Sequence[Record]) -> Record:
    """The last attempt, with the steps that it resumed from."""
    filled = [(attempt, extent) for attempt in attempts if (extent := attempt.extent)]
    limits = kept_until([extent.first_step for _, extent in filled])
    return join_records(
        attempt if extent.last_step < limit else attempt.between(-np.inf, limit - 1)
        for (attempt, extent), limit in zip(filled, limits, strict=True)
    )
