"""One log from the trainer_state.json of each checkpoint, some of which an abandoned attempt may have left."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradtool.errors import DumpError
from gradtool.logs.comparing import SAME_TIME, last_step, main_signal
from gradtool.logs.errors import NotALog
from gradtool.logs.log import Log
from gradtool.logs.reading import read_log
from gradtool.storage.freshness import last_modified


def read_histories(paths: Sequence[str], columns: Mapping[str, str]) -> Log:
    logs, errors = [], []
    for path in paths:
        try:
            logs.append(read_log([path], columns))
        except DumpError as error:
            errors.append(error)
    if not logs:
        raise errors[-1]
    # A checkpoint can come before the first logged step.
    notices = [f"{error}; passed over" for error in errors if not isinstance(error, NotALog)]
    ends: list[Log] = []  # those whose history is not the beginning of another's
    for log in sorted(
        (log for log in logs if log.attempts), key=lambda log: (-last_step(log), not _is_final(log))
    ):
        if all(_first_differing_step(log, end) is not None for end in ends):
            ends.append(log)
    ends.sort(key=lambda log: last_modified(log.paths))
    if len(ends) > 1 and min(np.diff([last_modified(end.paths) for end in ends])) < SAME_TIME:
        # An attempt overwrites the checkpoints that it passes, so one that is left lower down came later.
        ends.sort(key=lambda end: (_is_final(end), -last_step(end)))
        doubt = "though the files' times do not show their order"
        notices.append(f"{ends[-1].paths[0]}: taken for the last of {len(ends)} attempts, {doubt}")
    whole = ends[0] if ends else logs[-1]
    for earlier, later in itertools.pairwise(ends):
        parting, last = _first_differing_step(earlier, later) or 0, later.attempts[-1]
        since = {
            name: one.where(one.steps >= parting) for name, one in last.items() if one.steps[-1] >= parting
        }
        whole = replace(
            later,
            paths=whole.paths + later.paths,
            attempts=(*whole.attempts, *later.attempts[:-1], since),
            resumed_at=tuple(sorted({*whole.resumed_at, parting} - {int(main_signal(last).steps[0])})),
            notices=whole.notices + later.notices,
        )
    return replace(whole, notices=(*notices, *whole.notices))


def _is_final(log: Log) -> bool:
    """The state beside the checkpoints is saved when training ends."""
    return "checkpoint-" not in os.path.basename(os.path.dirname(log.paths[0]))


def _first_differing_step(earlier: Log, later: Log) -> int | None:
    """The later one's first step at which the histories differ."""
    ours, theirs = earlier.attempts[-1], later.attempts[-1]
    partings = []
    for quantity in ours.keys() & theirs.keys():
        shared = slice(min(len(ours[quantity]), len(theirs[quantity])))
        one, other = ours[quantity].where(shared), theirs[quantity].where(shared)
        is_same = np.isclose(one.values, other.values, 0, 0, equal_nan=True) & (one.steps == other.steps)
        partings += other.steps[~is_same][:1].tolist()
    return min(partings, default=None)
