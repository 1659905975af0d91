"""Chooses the log that tells most among a run's logs, and completes it from the others."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradtool.errors import DumpError
from gradtool.inventory.roles import FileRole, file_role
from gradtool.inventory.walk import Folder, log_files
from gradtool.logs import comparing
from gradtool.logs.candidates import Candidate, candidates_below, of_one_run
from gradtool.logs.columns import LOSS, STEP
from gradtool.logs.comparing import (
    continues,
    has_signal_and_steps,
    last_step,
    main_signal,
    shift_between,
    stride,
)
from gradtool.logs.errors import ONE_AT_A_TIME, MissingColumn, NotALog, SeveralRuns
from gradtool.logs.histories import read_histories
from gradtool.logs.log import Log
from gradtool.logs.reading import ending_of, is_stream, job_of, read_log
from gradtool.logs.steps import ROW
from gradtool.names import natural_key, some_of
from gradtool.storage.freshness import last_modified

# Of two logs that tell as much, the later in this list is used.
_ROLES = [
    FileRole.PRINTED,
    FileRole.MLFLOW,
    FileRole.EVENTS,
    FileRole.UNNAMED_TABLE,
    FileRole.TABLE,
    FileRole.TRAINER_STATE,
]
_MICRO_BATCHES = 1.9  # output with other losses and this many times the data's steps counts micro-batches


def find_log(folder: Folder, columns: Mapping[str, str]) -> Log | None:
    """The log of the one run below the folder. Several runs are an error that lists them."""
    found, faults = candidates_below(folder, columns)
    if faults and not any(comparing.has_witness(candidate.log) for candidate in found):
        raise faults[0]
    if not found:
        return None
    printed = [
        file.path for file in log_files(folder) if file.role is FileRole.PRINTED and is_stream(file.path)
    ]
    return _with_ending(_best_of(of_one_run(folder.path, found), folder.path, faults), printed, found)


def _with_ending(log: Log, printed: Sequence[str], found: Sequence[Candidate]) -> Log:
    """From the last job's output, if that has no figures and was written to after the log."""
    if log.ending or not (printed and log.attempts):
        return log
    last_job = job_of(
        max(
            printed,
            key=lambda path: (last_modified([path]) // comparing.SAME_TIME, natural_key(job_of(path))),
        )
    )
    streams = [path for path in printed if job_of(path) == last_job]
    has_figures = any(path in one.log.paths for one in found if one.log.attempts for path in streams)
    if has_figures or last_modified(streams) + comparing.SAME_TIME < last_modified(log.paths):
        return log
    return replace(log, ending=ending_of(streams))


def log_of_folders(folders: Sequence[Folder], columns: Mapping[str, str]) -> Log | None:
    """Several folders are one run only if each takes over from another, as after a resume into a new one."""
    found = [log for folder in folders if (log := find_log(folder, columns))]
    logs = sorted(
        (log for log in found if log.attempts), key=lambda log: (comparing.first_step(log), last_step(log))
    )
    if len(logs) < 2:
        return next(iter(logs or found), None)
    for earlier, later in itertools.pairwise(logs):
        if not continues(later, earlier) and shift_between(later, earlier) is None:
            cause = f"is the log of another run than {earlier.paths[0]}; {ONE_AT_A_TIME}"
            raise SeveralRuns(later.paths[0], cause, [folder.path for folder in folders])
    paths = [path for log in logs for path in log.paths]
    are_states = all(file_role(path)[0] is FileRole.TRAINER_STATE for path in paths)
    return (read_histories if are_states else read_log)(paths, columns)


def log_of_files(paths: Sequence[str], folders: Sequence[Folder], columns: Mapping[str, str]) -> Log:
    """Printed output and data are weighed as in a folder. Logs in the folders lend their steps.

    They lend their figures too, if the files have none.
    """
    printed = [path for path in paths if file_role(path)[0] is FileRole.PRINTED]
    groups = {FileRole.PRINTED: printed, FileRole.TABLE: [path for path in paths if path not in printed]}
    found, faults = [], list[DumpError]()
    for role, group in groups.items():
        try:
            found += [Candidate(read_log(group, columns), role)] if group else []
        except (NotALog, MissingColumn) as error:
            faults.append(error)
    if not any(one.log.attempts for one in found) and printed and (log := log_of_folders(folders, columns)):
        return _with_ending(log, printed, found)
    if not found:
        raise faults[-1]
    needs_steps = any(candidate.log.unit == ROW for candidate in found)
    guides = [one for folder in folders if needs_steps for one in candidates_below(folder, {})[0]]
    log = _best_of([one for one in found if one.log.attempts] or found[:1], None, faults, guides)
    return _with_ending(log, printed, found)


def _best_of(
    found: list[Candidate], folder: str | None, faults: Sequence[DumpError], guides: Sequence[Candidate] = ()
) -> Log:
    if not found[0].log.attempts:
        return found[0].log
    found = [one._replace(log=_with_real_steps(one, [*found, *guides])) for one in found]
    best = max(found, key=lambda candidate: _preference(candidate, found))
    log = best.log
    for other in found:
        log = comparing.completed(log, other.log)
    # Printed output that reaches as far shows how the run ended, whichever log has the figures.
    endings = [one.log.ending for one in found if one.log.ending and _is_as_late(one.log, log)]
    log = replace(log, ending=endings[0]) if endings else log

    def shown(*paths: str) -> str:
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        return (paths[0] if folder is None else os.path.relpath(paths[0], folder)) + more

    unused = [shown(*other.log.paths) for other in found if other.log.paths[0] not in log.paths]
    unused += [
        f"{shown(fault.path)} ({fault.cause})" for fault in faults if not isinstance(fault, MissingColumn)
    ]
    notice = f"the log is read from {shown(*best.log.paths)}; passed over {some_of(unused)}"
    return (
        replace(log, notices=(*log.notices, f"{folder}: {notice}" if folder else notice)) if unused else log
    )


def _with_real_steps(candidate: Candidate, found: list[Candidate]) -> Log:
    """Printed output goes by the steps of the run's other logs, so that the two can be compared."""
    log = candidate.log
    if candidate.role is not FileRole.PRINTED:
        return log
    for data in (
        one.log for one in found if one.role is not FileRole.PRINTED and all(has_signal_and_steps(one.log))
    ):
        is_trainer = log.unit == ROW and log.hides_nan_loss and data.hides_nan_loss
        if is_trainer and (placed := comparing.on_steps_of(log, data)):
            return placed
        if log.unit == STEP and shift_between(log, data) is not None:
            return replace(log, counts_batches=False)
        if (
            log.unit == STEP
            and last_step(log) > _MICRO_BATCHES * last_step(data)
            and not continues(log, data)
        ):
            return replace(log, counts_batches=True)
    return log


def _preference(candidate: Candidate, found: list[Candidate]) -> tuple[object, ...]:
    """Above all, that it has real steps and shows how the run ended."""
    log, last = candidate.log, candidate.log.attempts[-1]
    furthest = max(
        last_step(other.log)
        for other in found
        if has_signal_and_steps(other.log) == has_signal_and_steps(log)
    )
    slack = max(stride(log), 2)  # counting from 0 and not from 1 is no lack
    return (
        has_signal_and_steps(log),
        log.counts_batches,  # finer than epochs, and truer than row numbers
        last_step(log) + slack > furthest,
        len(log.attempts),
        not all(np.isfinite(signal.values[-1]) for signal in last.values()),
        LOSS in last,
        _ROLES.index(candidate.role),
        -stride(log),
        -len(log.paths[0]),
    )


def _is_as_late(printed: Log, log: Log) -> bool:
    if has_signal_and_steps(printed) != has_signal_and_steps(log):
        return last_modified(printed.paths) + comparing.SAME_TIME >= last_modified(log.paths)
    return bool(
        main_signal(printed.attempts[-1]).steps[-1] + stride(printed)
        >= main_signal(log.attempts[-1]).steps[-1]
    )
