"""One log from the trainer_state.json of each checkpoint, some of which an abandoned attempt may have left."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradtool.errors import DumpError
from gradtool.logs.errors import NotALog
from gradtool.logs.folders.comparing import SAME_TIME, lead, reach, written_at
from gradtool.logs.log import Log
from gradtool.logs.reading import read_log


class _State(NamedTuple):
    log: Log
    notices: list[str]

    @property
    def is_final(self) -> bool:
        """The one beside the checkpoints is saved when training ends."""
        return "checkpoint-" not in os.path.basename(os.path.dirname(self.log.paths[0]))


def read_states(paths: Sequence[str], notify: Callable[[str], None], columns: Mapping[str, str]) -> Log:
    ends = _ends_of_attempts(paths, notify, columns)
    times = sorted(written_at(end.log) for end in ends)
    if len(ends) > 1 and min(np.diff(times)) < SAME_TIME:
        # An attempt overwrites the checkpoints that it passes, so one that is left lower down came later.
        ends.sort(key=lambda end: (end.is_final, -reach(end.log), written_at(end.log)))
        notify(
            f"{ends[-1].log.paths[0]}: taken for the last of {len(ends)} attempts, "
            "though the files' times do not show their order"
        )
    else:
        ends.sort(key=lambda end: written_at(end.log))
    attempts, resumed_at = list(ends[0].log.attempts), set(ends[0].log.resumed_at)
    for earlier, later in itertools.pairwise(ends):
        parting = _parting(earlier.log, later.log)
        *older, last = later.log.attempts
        since = (
            {name: s.where(s.steps >= parting) for name, s in last.items()} if parting is not None else last
        )
        attempts += [*older, {name: signal for name, signal in since.items() if len(signal)}]
        if parting is not None and parting > lead(last).steps[0]:
            resumed_at.add(parting)
    for end in ends:
        for notice in end.notices:
            notify(notice)
    return replace(
        ends[-1].log,
        paths=tuple(end.log.paths[0] for end in ends),
        attempts=tuple(attempts),
        resumed_at=tuple(sorted(resumed_at)),
    )


def _ends_of_attempts(
    paths: Sequence[str], notify: Callable[[str], None], columns: Mapping[str, str]
) -> list[_State]:
    """The states whose history is not the beginning of another's."""
    ends: list[_State] = []
    errors: list[DumpError] = []
    for path in paths:
        notices: list[str] = []
        try:
            state = _State(read_log([path], notices.append, columns), notices)
        except DumpError as error:
            errors.append(error)
            continue
        alike = [end for end in ends if _parting(end.log, state.log) is None]
        if all(_extent(state) > _extent(end) for end in alike):
            ends = [end for end in ends if not any(end is other for other in alike)] + [state]
    if not ends:
        raise errors[-1]
    for failure in errors:
        if not isinstance(failure, NotALog):  # a checkpoint can come before the first logged step
            notify(f"{failure}; passed over")
    return ends


def _extent(state: _State) -> tuple[int, bool]:
    return reach(state.log), state.is_final


def _parting(earlier: Log, later: Log) -> int | None:
    """The later one's first step at which the histories differ."""
    ours, theirs = earlier.attempts[-1], later.attempts[-1]
    partings = []
    for quantity in ours.keys() & theirs.keys():
        a, b = ours[quantity], theirs[quantity]
        shared = slice(min(len(a), len(b)))
        is_same = (a.values[shared] == b.values[shared]) | (
            np.isnan(a.values[shared]) & np.isnan(b.values[shared])
        )
        partings += b.steps[shared][~is_same | (a.steps[shared] != b.steps[shared])][:1].tolist()
    return min(partings, default=None)
