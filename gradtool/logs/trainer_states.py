"""Merges the checkpoints' trainer_state.json files into one log, in which differing histories are attempts."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradtool.errors import DumpError
from gradtool.logs.errors import NotALog
from gradtool.logs.log import Log
from gradtool.logs.matching import SAME_TIME, last_step, main_signal
from gradtool.logs.reading import read_log
from gradtool.storage.freshness import last_modified


def read_histories(paths: Sequence[str], columns: Mapping[str, str]) -> Log:
    """Orders the attempts by their files' mtimes, or by their last steps if a copy has made those equal."""
    logs, errors = [], []
    for path in paths:
        try:
            logs.append(read_log([path], columns))
        except DumpError as error:
            errors.append(error)
    if not logs:
        raise errors[-1]
    # A checkpoint can come before the first logged step.
    notices = [f"{error}; this file is skipped" for error in errors if not isinstance(error, NotALog)]
    ends: list[Log] = []  # each attempt's last state: its history is no prefix of another's
    for log in sorted(
        (log for log in logs if log.attempts), key=lambda log: (-last_step(log), not _is_final(log))
    ):
        if all(_first_differing_step(log, end) is not None for end in ends):
            ends.append(log)
    ends.sort(key=lambda log: last_modified(log.paths))
    if len(ends) > 1 and min(np.diff([last_modified(end.paths) for end in ends])) < SAME_TIME:
        # An attempt overwrites the checkpoints that it passes, so the attempt that ends lower came later.
        ends.sort(key=lambda end: (_is_final(end), -last_step(end)))
        doubt = "the files' modification times do not show their order"
        notices.append(f"{ends[-1].paths[0]}: assumed to be the last of {len(ends)} attempts; {doubt}")
    merged = ends[0] if ends else logs[-1]
    for earlier, later in itertools.pairwise(ends):
        resume_step, last = _first_differing_step(earlier, later) or 0, later.attempts[-1]
        since = {
            name: signal.where(signal.steps >= resume_step)
            for name, signal in last.items()
            if signal.steps[-1] >= resume_step
        }
        merged = replace(
            later,
            paths=merged.paths + later.paths,
            attempts=(*merged.attempts, *later.attempts[:-1], since),
            resumed_at=tuple(sorted({*merged.resumed_at, resume_step} - {int(main_signal(last).steps[0])})),
            notices=merged.notices + later.notices,
        )
    return replace(merged, notices=(*notices, *merged.notices))


def _is_final(log: Log) -> bool:
    """Whether this is the state that the Trainer saves beside the checkpoints when training ends."""
    return "checkpoint-" not in os.path.basename(os.path.dirname(log.paths[0]))


def _first_differing_step(earlier: Log, later: Log) -> int | None:
    """The first step of the later log at which the two histories differ, or None."""
    ours, theirs = earlier.attempts[-1], later.attempts[-1]
    differing = []
    for quantity in ours.keys() & theirs.keys():
        shared = slice(min(len(ours[quantity]), len(theirs[quantity])))
        first, second = ours[quantity].where(shared), theirs[quantity].where(shared)
        is_same = np.isclose(first.values, second.values, 0, 0, equal_nan=True) & (
            first.steps == second.steps
        )
        differing += second.steps[~is_same][:1].tolist()
    return min(differing, default=None)
