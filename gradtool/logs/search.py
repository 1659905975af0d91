"""Chooses the most informative of a run's logs, and adds what only the others have."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradtool.errors import DumpError
from gradtool.inventory.roles import FileRole, file_role
from gradtool.inventory.walk import Folder, log_files
from gradtool.logs.candidates import Candidate, candidates_below, of_one_run
from gradtool.logs.columns import LOSS, STEP
from gradtool.logs.errors import ONE_AT_A_TIME, MissingColumn, NotALog, SeveralRuns
from gradtool.logs.log import Log
from gradtool.logs.matching import (
    SAME_TIME,
    continues,
    shift_between,
    with_missing_signals,
    with_steps_from_state,
)
from gradtool.logs.reading import ending_of, is_stream, job_of, read_log
from gradtool.logs.steps import ROW
from gradtool.logs.trainer_states import read_histories
from gradtool.names import natural_key, some_of
from gradtool.storage.freshness import last_modified

# Between two equally informative logs, the role that is later in this list wins.
_ROLE_PREFERENCE = [
    FileRole.PRINTED,
    FileRole.MLFLOW,
    FileRole.EVENTS,
    FileRole.UNNAMED_TABLE,
    FileRole.TABLE,
    FileRole.TRAINER_STATE,
]
_MICRO_BATCHES = 1.9  # output with other losses and this many times the steps counts micro-batches


def find_log(folder: Folder, columns: Mapping[str, str]) -> Log | None:
    """The log of the run below a folder. Raises SeveralRuns if there is more than one run."""
    found, errors = candidates_below(folder, columns)
    if errors and not any(candidate.log.has_core_signal for candidate in found):
        raise errors[0]
    if not found:
        return None
    printed = [
        file.path for file in log_files(folder) if file.role is FileRole.PRINTED and is_stream(file.path)
    ]
    return _with_ending(_best_log(of_one_run(folder.path, found), folder.path, errors), printed, found)


def _with_ending(log: Log, printed: Sequence[str], found: Sequence[Candidate]) -> Log:
    """Adds the error or stop that ended the last job, if its output has no metrics and is no older than the log."""
    if log.ending or not (printed and log.attempts):
        return log
    newest = max(printed, key=lambda path: (last_modified([path]) // SAME_TIME, natural_key(job_of(path))))
    streams = [path for path in printed if job_of(path) == job_of(newest)]
    has_metrics = any(
        path in candidate.log.paths for candidate in found if candidate.log.attempts for path in streams
    )
    if has_metrics or last_modified(streams) + SAME_TIME < last_modified(log.paths):
        return log
    return replace(log, ending=ending_of(streams))


def log_of_folders(folders: Sequence[Folder], columns: Mapping[str, str]) -> Log | None:
    """One log from several folders, each of which must continue another, as after a resume into a new folder."""
    found = [log for folder in folders if (log := find_log(folder, columns))]
    logs = sorted((log for log in found if log.attempts), key=lambda log: (log.first_step, log.last_step))
    if len(logs) < 2:
        return next(iter(logs or found), None)
    for earlier, later in itertools.pairwise(logs):
        if not continues(later, earlier) and shift_between(later, earlier) is None:
            cause = f"belongs to a different run than {earlier.paths[0]}; {ONE_AT_A_TIME}"
            raise SeveralRuns(later.paths[0], cause, [folder.path for folder in folders])
    paths = [path for log in logs for path in log.paths]
    are_states = all(file_role(path)[0] is FileRole.TRAINER_STATE for path in paths)
    return (read_histories if are_states else read_log)(paths, columns)


def log_of_files(paths: Sequence[str], folders: Sequence[Folder], columns: Mapping[str, str]) -> Log:
    """The log of the files that the user named.

    Printed output and metrics files are ranked as in a folder. The logs in `folders` supply step numbers to rows
    that have none, and supply the metrics too if the files have none.
    """
    printed = [path for path in paths if file_role(path)[0] is FileRole.PRINTED]
    groups = {FileRole.PRINTED: printed, FileRole.TABLE: [path for path in paths if path not in printed]}
    found, errors = [], list[DumpError]()
    for role, group in groups.items():
        try:
            found += [Candidate(read_log(group, columns), role)] if group else []
        except (NotALog, MissingColumn) as error:
            errors.append(error)
    if (
        not any(candidate.log.attempts for candidate in found)
        and printed
        and (log := log_of_folders(folders, columns))
    ):
        return _with_ending(log, printed, found)
    if not found:
        raise errors[-1]
    needs_steps = any(candidate.log.unit == ROW for candidate in found)
    step_sources = [
        candidate for folder in folders if needs_steps for candidate in candidates_below(folder, {})[0]
    ]
    log = _best_log(
        [candidate for candidate in found if candidate.log.attempts] or found[:1], None, errors, step_sources
    )
    return _with_ending(log, printed, found)


def _best_log(
    found: list[Candidate],
    folder: str | None,
    errors: Sequence[DumpError],
    step_sources: Sequence[Candidate] = (),
) -> Log:
    """The best candidate, completed from the others, with a notice that names those that were not used."""
    if not found[0].log.attempts:
        return found[0].log
    found = [item._replace(log=_with_real_steps(item, [*found, *step_sources])) for item in found]
    best = max(found, key=lambda candidate: _preference(candidate, found))
    log = best.log
    for other in found:
        log = with_missing_signals(log, other.log)
    # Printed output that reaches as far shows how the run ended, whichever log has the metrics.
    endings = [other.log.ending for other in found if other.log.ending and _is_as_late(other.log, log)]
    log = replace(log, ending=endings[0]) if endings else log

    def shown(*paths: str) -> str:
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        return (paths[0] if folder is None else os.path.relpath(paths[0], folder)) + more

    unused = [shown(*other.log.paths) for other in found if other.log.paths[0] not in log.paths]
    unused += [
        f"{shown(error.path)} ({error.cause})" for error in errors if not isinstance(error, MissingColumn)
    ]
    notice = f"the log is read from {shown(*best.log.paths)}; not used: {some_of(unused)}"
    return (
        replace(log, notices=(*log.notices, f"{folder}: {notice}" if folder else notice)) if unused else log
    )


def _with_real_steps(candidate: Candidate, found: list[Candidate]) -> Log:
    """Aligns printed output with the steps of the run's metrics files, so that the two can be compared."""
    log = candidate.log
    if candidate.role is not FileRole.PRINTED:
        return log
    for data, role, _ in found:
        if role is FileRole.PRINTED or not all(data.has_signal_and_steps):
            continue
        is_trainer = log.unit == ROW and log.hides_nan_loss and data.hides_nan_loss
        if is_trainer and (placed := with_steps_from_state(log, data)):
            return placed
        if log.unit != STEP:
            continue
        if shift_between(log, data) is not None:
            return replace(log, counts_batches=False)
        if log.last_step > _MICRO_BATCHES * data.last_step and not continues(log, data):
            return replace(log, counts_batches=True)
    return log


def _preference(candidate: Candidate, found: list[Candidate]) -> tuple[object, ...]:
    """A sort key for logs. Having real steps and reaching the run's end matter most."""
    log, last = candidate.log, candidate.log.attempts[-1]
    furthest = max(
        other.log.last_step for other in found if other.log.has_signal_and_steps == log.has_signal_and_steps
    )
    slack = max(log.stride, 2)  # a log that counts from 0 is not behind
    return (
        log.has_signal_and_steps,
        log.counts_batches,  # better than epochs or row numbers
        log.last_step + slack > furthest,
        len(log.attempts),
        not all(np.isfinite(signal.values[-1]) for signal in last.values()),
        LOSS in last,
        _ROLE_PREFERENCE.index(candidate.role),
        -log.stride,
        -len(log.paths[0]),
    )


def _is_as_late(printed: Log, log: Log) -> bool:
    """Whether the printed output reaches the log's end: by steps if those are comparable, else by mtime."""
    if printed.has_signal_and_steps != log.has_signal_and_steps:
        return last_modified(printed.paths) + SAME_TIME >= last_modified(log.paths)
    return bool(printed.attempt_steps[-1][-1] + printed.stride >= log.attempt_steps[-1][-1])
