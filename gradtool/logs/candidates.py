"""Reads the logs below a folder, with the files that belong together as one. Other files are passed over."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gradtool.errors import DumpError
from gradtool.inventory.roles import FileRole
from gradtool.inventory.walk import File, Folder, log_files
from gradtool.logs.columns import EPISODE, EPOCH, EVALUATION, SIGNALS, STEP, quantity_of
from gradtool.logs.comparing import (
    has_signal_and_steps,
    has_witness,
    main_signal,
    shift_between,
)
from gradtool.logs.errors import MissingColumn, NotALog, SeveralRuns
from gradtool.logs.formats.recognition import read_table
from gradtool.logs.histories import read_histories
from gradtool.logs.log import Log
from gradtool.logs.reading import job_of, read_log
from gradtool.logs.steps import ROW
from gradtool.names import natural_key, some_of
from gradtool.storage.stores import version

# What changes in a path when the same run starts again or another rank writes it: a time, a version, a job number.
_START_MARKS = re.compile(
    r"[A-Z][a-z]{2}[0-9]{2}_[0-9]{2}-[0-9]{2}-[0-9]{2}[^/]*"
    r"|[0-9]{4}-?[0-9]{2}-?[0-9]{2}(?:[-_T/ ][0-9]{2}[-_:]?[0-9]{2}(?:[-_:]?[0-9]{2})?)?(?:-[a-z0-9]{8}(?=/))?"
    r"|(?<=version_)[0-9]+|(?<=slurm-)[0-9]+|(?<=rank)[-_.]?[0-9]+|(?<=[-_.ot])[0-9]{5,}(?=\.(out|log)|$)"
)
# What the files of one log differ in: the checkpoint, the event file's name, the metric.
_PIECES = {
    FileRole.TRAINER_STATE: r"(?<![^/])(tmp-)?checkpoint-[^/]*/",
    FileRole.EVENTS: r"[^/]+$",
    FileRole.MLFLOW: r"^(?!.*metrics/).*|(?<=metrics/).*",
    FileRole.TABLE: r"-tag-[^/]*",
}
# Folders that a logger makes inside a run's own.
_LOGGER_FOLDER = re.compile(
    r"(.*[-_])?(logs?|logger)|runs?|tb|tensorboard|tfevents|events|csv|wandb|files|mlruns|metrics|train|vis_data"
    r"|checkpoints?([-_].*)?|(final|best|last)([-_].*)?|.*\*.*|[0-9a-f]{32}|[0-9]+",
    re.IGNORECASE,
)
_OWN_REPORT = {"numel", "is_verdict", "gradtool_journal"}
_LARGE_BYTES = 1 << 20
_FEWEST_ROWS = 3  # of a file that has no steps to show that it is a log


class Candidate(NamedTuple):
    log: Log
    role: FileRole
    home: tuple[str, ...] = ()  # the folders that lead to its run's, without those that a logger makes

    @property
    def writer(self) -> tuple[FileRole, str]:
        is_tracker = self.role in (FileRole.EVENTS, FileRole.MLFLOW)
        role = FileRole.TABLE if self.role is FileRole.UNNAMED_TABLE else self.role
        return role, "" if is_tracker else Path(job_of(self.log.paths[0])).suffix


def candidates_below(folder: Folder, columns: Mapping[str, str]) -> tuple[list[Candidate], list[DumpError]]:
    """Also the faults of the files that are logs, but cannot be read as they are."""
    groups: dict[tuple[FileRole, str], list[str]] = {}
    for file in log_files(folder):
        if not _is_data_set(file, columns):
            groups.setdefault((file.role, _log_name(file, folder.path)), []).append(file.path)
    found, faults = [], list[DumpError]()
    for (role, name), paths in groups.items():
        read = read_histories if role is FileRole.TRAINER_STATE else read_log
        home = tuple(part for part in name.split("/")[:-1] if not _LOGGER_FOLDER.fullmatch(part))
        try:
            candidate = Candidate(read(paths, columns), role, home)
            found += [candidate] * _is_plausible(candidate)
        except MissingColumn as error:
            with contextlib.suppress(DumpError):
                faults += [error] * _is_plausible(Candidate(read(paths, {}), role))
        except DumpError as error:
            if not isinstance(error, NotALog) and (
                role is not FileRole.UNNAMED_TABLE or "--column" in error.cause
            ):
                faults.append(error)
    return [one for one in found if one.log.attempts] or found[:1], faults


def _is_data_set(file: File, columns: Mapping[str, str]) -> bool:
    """Whether a large table's first rows show that it is no log, so that the rest need not be read."""
    if file.role not in (FileRole.TABLE, FileRole.UNNAMED_TABLE):
        return False
    try:
        if version(file.path)[1] < _LARGE_BYTES:
            return False
        table = read_table(file.path, frozenset(columns.values()), only_start=True)
    except (OSError, DumpError):
        return False  # reading it gives the same fault, as early
    if not table.names or table.columns.keys() & columns.values():
        return False
    has_counter = table.holding(STEP, EPOCH, EPISODE)
    is_mostly_known = file.role is FileRole.TABLE and 2 * len(table.columns) > len(table.names)
    return not (table.holding(*SIGNALS, EVALUATION) and (has_counter or is_mostly_known))


def _log_name(file: File, folder: str) -> str:
    """The same for the files of one log."""
    name = os.path.relpath(file.path, folder)
    name = job_of(name) if file.role is FileRole.PRINTED else re.sub(_PIECES.get(file.role, "^"), "", name)
    return _START_MARKS.sub("*", name)


def _is_plausible(candidate: Candidate) -> bool:
    """A table of results has a loss too, and an insurer's data set, but neither has steps."""
    log, is_named = candidate.log, candidate.role is not FileRole.UNNAMED_TABLE
    if not _OWN_REPORT.isdisjoint(log.columns):
        return False
    if not log.attempts:
        return is_named and any(quantity_of(name) in (STEP, EPOCH) for name in log.columns)
    rows = sum(len(main_signal(attempt)) for attempt in log.attempts)
    return log.unit == STEP or log.hides_nan_loss or (rows >= _FEWEST_ROWS and (is_named or log.unit != ROW))


def of_one_run(folder: str, found: list[Candidate]) -> list[Candidate]:
    """Raises an error that lists the runs, if the logs are of several."""
    is_rival = [any(_are_rivals(one, other) for other in found if other is not one) for one in found]
    rivals = [one for one, flag in zip(found, is_rival, strict=True) if flag]
    others = [one for one, flag in zip(found, is_rival, strict=True) if not flag]
    # A run's own data at the top settles it, whatever else was kept beside it.
    if not rivals or any(
        not one.home and one.role is not FileRole.PRINTED and all(has_signal_and_steps(one.log))
        for one in others
    ):
        return others
    paths = [Path(os.path.relpath(rival.log.paths[0], folder)) for rival in rivals]
    depth = len(Path(os.path.commonpath(paths)).parts) + 1  # down to the first folder that they do not share
    choices = sorted({str(Path(*path.parts[:depth])) for path in paths}, key=natural_key)
    cause = f"it holds the logs of several runs: {some_of(choices, 10)}; name one of them, or use `gradtool compare`"
    raise SeveralRuns(folder, cause, [os.path.join(folder, choice) for choice in choices])


def _are_rivals(one: Candidate, other: Candidate) -> bool:
    if not has_witness(one.log) or has_signal_and_steps(one.log) != has_signal_and_steps(other.log):
        return False
    if one.home == other.home and one.log.attempts[0].keys().isdisjoint(other.log.attempts[0]):
        return False  # a file for each quantity
    are_nested = all(a == b for a, b in zip(one.home, other.home, strict=False))
    is_second_writer = one.writer != other.writer and (
        one.writer[0] != other.writer[0] or one.home == other.home
    )
    return not (is_second_writer and are_nested) and shift_between(one.log, other.log) is None
