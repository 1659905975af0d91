"""Merges the checkpoints' trainer_state.json files into one log, in which differing histories are attempts."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Mapping, Sequence

import numpy as np

from gradtool.errors import DumpError
from gradtool.logs.columns import SIGNALS, STEP
from gradtool.logs.errors import EmptyLog
from gradtool.logs.formats.detection import read_table
from gradtool.logs.interpretation import log_of
from gradtool.logs.log import Log
from gradtool.logs.matching import SAME_TIME
from gradtool.logs.table import Rows, Table, concatenated
from gradtool.signals import Floats
from gradtool.storage.freshness import last_modified


def read_histories(paths: Sequence[str], columns: Mapping[str, str]) -> Log:
    """Orders the attempts by their files' mtimes, or by their last steps if a copy has made those equal."""
    states, errors = [], []
    for path in paths:
        try:
            states.append(read_table(path, frozenset(columns.values())))
        except DumpError as error:
            errors.append(error)
    if not states:
        raise errors[-1]
    notices = [f"{error}; this file is skipped" for error in errors if not isinstance(error, EmptyLog)]
    ends: list[Table] = []  # each attempt's last state: its history is no prefix of another's
    for state in sorted(states, key=lambda state: (-_last_step(state), not _is_final(state))):
        if all(_first_differing_row(state, end) < math.inf for end in ends):
            ends.append(state)
    ends.sort(key=lambda end: last_modified(end.paths))
    if len(ends) > 1 and min(np.diff([last_modified(end.paths) for end in ends])) < SAME_TIME:
        # An attempt overwrites the checkpoints that it passes, so the attempt that ends lower came later.
        ends.sort(key=lambda end: (_is_final(end), -_last_step(end)))
        doubt = "the files' modification times do not show their order"
        notices.append(f"{ends[-1].paths[0]}: assumed to be the last of {len(ends)} attempts; {doubt}")
    resumed = [
        later.between(_first_differing_row(earlier, later), math.inf)
        for earlier, later in itertools.pairwise(ends)
    ]
    table = concatenated([ends[0], *resumed])
    table.notices[:0] = notices
    return log_of(table, columns)


def _history(state: Table) -> dict[str, tuple[Rows, Floats]]:
    """Each signal's rows in a trainer_state.json, with their (step, value) pairs. Empty if nothing is logged yet."""
    steps = state.columns.get(STEP)
    signals = {name: state.columns[name] for name in state.names_of(*SIGNALS)}
    return {
        name: (signal.rows, np.stack([(steps or signal).at(signal.rows), signal.values], axis=1))
        for name, signal in signals.items()
    }


def _last_step(state: Table) -> float:
    return max((points[-1, 0] for _, points in _history(state).values()), default=-1)


def _is_final(state: Table) -> bool:
    """Whether this is the state that the Trainer saves beside the checkpoints when training ends."""
    return "checkpoint-" not in os.path.basename(os.path.dirname(state.paths[0]))


def _first_differing_row(earlier: Table, later: Table) -> float:
    """The first row of the later state at which the two histories differ, or infinity."""
    ours, theirs, differing = _history(earlier), _history(later), [math.inf]
    for name in ours.keys() & theirs.keys():
        (_, first), (rows, second) = ours[name], theirs[name]
        is_same = np.isclose(first[: len(second)], second[: len(first)], 0, 0, equal_nan=True).all(axis=1)
        differing += rows[np.flatnonzero(~is_same)[:1]].tolist()
    return min(differing)
