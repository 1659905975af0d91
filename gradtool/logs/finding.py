"""The log of the run in an output folder."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gradtool.errors import DumpError
from gradtool.logs.errors import MissingColumn, NotALog, SeveralRuns
from gradtool.logs.folders.candidates import Candidate, candidates_below
from gradtool.logs.folders.comparing import (
    SAME_TIME,
    completed,
    continues,
    first_step,
    has_witness,
    lead,
    reach,
    shift_between,
    standing,
    stride,
    with_later_attempt,
    written_at,
)
from gradtool.logs.folders.ranking import merit, with_real_steps
from gradtool.logs.folders.sources import Source, Writer, is_named_as_printed
from gradtool.logs.folders.sweeps import of_one_run
from gradtool.logs.folders.trainer_states import read_states
from gradtool.logs.formats.events import is_events
from gradtool.logs.formats.source import SNIFFED_BYTES, Request, chunks_of, is_text
from gradtool.logs.log import Log
from gradtool.logs.reading import NO_COLUMNS, read_log
from gradtool.names import some_of
from gradtool.storage.stores import is_file


def is_log(path: str) -> bool:
    """Whether a regular file begins as text or as TensorBoard's events, and not as other binary data."""
    if not is_file(path):
        return False
    try:
        start = next(chunks_of(Request(path, lambda _: None, frozenset()), SNIFFED_BYTES), b"")
    except DumpError:
        return False
    return bool(start.strip(b"\0")) and (is_events(start) or is_text(start))


def find_log(
    folder: str, notify: Callable[[str], None], columns: Mapping[str, str] = NO_COLUMNS
) -> Log | None:
    """The log of the one run below the folder. Several runs are an error that lists them."""
    found, faults = candidates_below(folder, columns)
    if faults and not any(has_witness(candidate.log) for candidate in found):
        raise faults[0]
    if not found:
        return None
    return _best_of(of_one_run(folder, found), folder, notify, faults=faults)


def log_of_folders(
    folders: Sequence[str], notify: Callable[[str], None], columns: Mapping[str, str]
) -> Log | None:
    """Several folders are one run only if each takes over from another, as after a resume into a new one."""
    logs = [log for folder in folders if (log := find_log(folder, notify, columns))]
    if len(logs) < 2:
        return logs[0] if logs else None
    logs.sort(key=lambda log: (first_step(log), reach(log)))
    for earlier, later in itertools.pairwise(logs):
        if not continues(later, earlier) and shift_between(later, earlier) is None:
            cause = f"is the log of another run than {earlier.paths[0]}; give one run at a time"
            raise SeveralRuns(later.paths[0], cause, folders)
    paths = [path for log in logs for path in log.paths]
    are_states = all(os.path.basename(path) == "trainer_state.json" for path in paths)
    return (read_states if are_states else read_log)(paths, notify, columns)


def log_of_files(
    paths: Sequence[str], folders: Sequence[str], notify: Callable[[str], None], columns: Mapping[str, str]
) -> Log:
    """Printed output and data are weighed as in a folder. Logs in the folders only lend their steps."""
    printed = tuple(path for path in paths if is_named_as_printed(path))
    groups = {Writer.PRINTED: printed, Writer.TABLE: tuple(path for path in paths if path not in printed)}
    found, faults = [], []
    for writer, group in groups.items():
        notices: list[str] = []
        try:
            if group:
                found.append(
                    Candidate(
                        Source(writer, group, (), True), read_log(group, notices.append, columns), notices
                    )
                )
        except (NotALog, MissingColumn) as error:
            faults.append(error)
    if not found:
        raise faults[-1]
    needs_steps = any(candidate.log.numbered for candidate in found)
    guides = [one for folder in folders if needs_steps for one in candidates_below(folder, NO_COLUMNS)[0]]
    return _best_of(found, None, notify, faults=faults, guides=guides)


def _best_of(
    found: list[Candidate],
    folder: str | None,
    notify: Callable[[str], None],
    *,
    faults: Sequence[DumpError],
    guides: Sequence[Candidate] = (),
) -> Log:
    found = [with_real_steps(candidate, [*found, *guides]) for candidate in found]
    best = max(found, key=lambda candidate: merit(candidate, found))
    log = best.log
    for other in sorted(found, key=lambda candidate: -candidate.source.writer):
        if other is not best and not other.log.numbered:
            log = completed(with_later_attempt(log, other.log), other.log)
    # Printed output that reaches as far shows how the run ended, whichever log has the figures.
    ends = [one.log for one in found if one.log.ending and _is_as_late(one.log, log)]
    log = replace(log, ending=ends[0].ending) if ends else log
    for notice in best.notices:
        notify(notice)
    unused = [_name(folder, other.log) for other in found if other.log.paths[0] not in log.paths]
    unused += [
        f"{_shown(fault.path, folder)} ({fault.cause})"
        for fault in faults
        if not isinstance(fault, MissingColumn)
    ]
    if unused:
        where = "" if folder is None else f"{folder}: "
        notify(f"{where}the log is read from {_name(folder, best.log)}; passed over {some_of(unused)}")
    return log


def _is_as_late(printed: Log, log: Log) -> bool:
    if standing(printed) != standing(log):
        return written_at(printed) + SAME_TIME >= written_at(log)
    ends = [int(lead(one.attempts[-1]).steps[-1]) for one in (printed, log)]
    return ends[0] + stride(printed) >= ends[1]


def _name(folder: str | None, log: Log) -> str:
    more = f" and {len(log.paths) - 1} more" if len(log.paths) > 1 else ""
    return _shown(log.paths[-1], folder) + more


def _shown(path: str, folder: str | None) -> str:
    return path if folder is None else os.path.relpath(path, folder)
