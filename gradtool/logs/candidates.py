"""Finds the files in a folder that are training logs, and groups the files that make up one log."""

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
from gradtool.logs.errors import AmbiguousColumn, MissingColumn, NotALog, SeveralRuns, UnparsedLog
from gradtool.logs.formats.detection import read_table
from gradtool.logs.log import Log
from gradtool.logs.matching import shift_between
from gradtool.logs.reading import job_of, read_log
from gradtool.logs.steps import ROW
from gradtool.logs.trainer_states import read_histories
from gradtool.names import natural_key, some_of
from gradtool.storage.stores import version

# The parts of a path that change when a run restarts or another rank writes: a time, a version, a job number.
_RESTART_MARKS = re.compile(
    r"[A-Z][a-z]{2}[0-9]{2}_[0-9]{2}-[0-9]{2}-[0-9]{2}[^/]*"
    r"|[0-9]{4}-?[0-9]{2}-?[0-9]{2}(?:[-_T/ ][0-9]{2}[-_:]?[0-9]{2}(?:[-_:]?[0-9]{2})?)?(?:-[a-z0-9]{8}(?=/))?"
    r"|(?<=version_)[0-9]+|(?<=slurm-)[0-9]+|(?<=rank)[-_.]?[0-9]+|(?<=[-_.ot])[0-9]{5,}(?=\.(out|log)|$)"
)
# The part of the path in which the files of one log differ: the checkpoint, the event file's name, the metric.
_VARYING_PART = {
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
_GRADTOOL_REPORT_COLUMNS = {"numel", "is_verdict", "gradtool_journal"}
_LARGE_BYTES = 1 << 20
_FEWEST_ROWS = 3  # for a file without steps to count as a log


class Candidate(NamedTuple):
    """A log that was found in a folder."""

    log: Log
    role: FileRole
    run_folder: tuple[str, ...] = ()  # the parts of its folder's path, without those that a logger makes

    @property
    def writer(self) -> tuple[FileRole, str]:
        """The kind of file and its suffix, which tell one logger's files from another's."""
        is_tracker = self.role in (FileRole.EVENTS, FileRole.MLFLOW)
        role = FileRole.TABLE if self.role is FileRole.UNNAMED_TABLE else self.role
        return role, "" if is_tracker else Path(job_of(self.log.paths[0])).suffix


def candidates_below(folder: Folder, columns: Mapping[str, str]) -> tuple[list[Candidate], list[DumpError]]:
    """The logs below a folder, and the errors of the files that are logs but cannot be read."""
    groups: dict[tuple[FileRole, str], list[str]] = {}
    for file in log_files(folder):
        if not _is_data_set(file, columns):
            groups.setdefault((file.role, _log_name(file, folder.path)), []).append(file.path)
    found, errors = [], list[DumpError]()
    for (role, name), paths in groups.items():
        read = read_histories if role is FileRole.TRAINER_STATE else read_log
        run_folder = tuple(part for part in name.split("/")[:-1] if not _LOGGER_FOLDER.fullmatch(part))
        try:
            candidate = Candidate(read(paths, columns), role, run_folder)
            if _is_plausible(candidate):
                found.append(candidate)
        except MissingColumn as error:
            with contextlib.suppress(DumpError):
                if _is_plausible(Candidate(read(paths, {}), role)):
                    errors.append(error)
        except NotALog as error:
            if isinstance(error, UnparsedLog) and role in (FileRole.TABLE, FileRole.TRAINER_STATE):
                errors.append(error)
        except DumpError as error:
            if role is not FileRole.UNNAMED_TABLE or isinstance(error, AmbiguousColumn):
                errors.append(error)
    return [candidate for candidate in found if candidate.log.attempts] or found[:1], errors


def _is_data_set(file: File, columns: Mapping[str, str]) -> bool:
    """Whether the first rows of a large table show that it is no log, which spares reading the rest."""
    if file.role not in (FileRole.TABLE, FileRole.UNNAMED_TABLE):
        return False
    try:
        if version(file.path)[1] < _LARGE_BYTES:
            return False
        table = read_table(file.path, frozenset(columns.values()), only_start=True)
    except (OSError, DumpError):
        return False  # the full read raises the same error just as early
    if not table.names or table.columns.keys() & columns.values():
        return False
    has_counter = table.names_of(STEP, EPOCH, EPISODE)
    is_mostly_known = file.role is FileRole.TABLE and 2 * len(table.columns) > len(table.names)
    return not (table.names_of(*SIGNALS, EVALUATION) and (has_counter or is_mostly_known))


def _log_name(file: File, folder: str) -> str:
    """A key that is equal for all the files of one log."""
    name = os.path.relpath(file.path, folder)
    name = (
        job_of(name) if file.role is FileRole.PRINTED else re.sub(_VARYING_PART.get(file.role, "^"), "", name)
    )
    return _RESTART_MARKS.sub("*", name)


def _is_plausible(candidate: Candidate) -> bool:
    """Whether a table is a training log. Results and data sets may have a `loss` column too, but no steps."""
    log, is_named = candidate.log, candidate.role is not FileRole.UNNAMED_TABLE
    if not _GRADTOOL_REPORT_COLUMNS.isdisjoint(log.columns):
        return False
    if not log.attempts:
        return is_named and any(quantity_of(name) in (STEP, EPOCH) for name in log.columns)
    rows = sum(map(len, log.attempt_steps))
    return log.unit == STEP or log.hides_nan_loss or (rows >= _FEWEST_ROWS and (is_named or log.unit != ROW))


def of_one_run(folder: str, found: list[Candidate]) -> list[Candidate]:
    """The logs of the folder's one run. Raises SeveralRuns, with the choices, if there are more."""
    conflicting, others = list[Candidate](), list[Candidate]()
    for candidate in found:
        is_other_run = any(_are_different_runs(candidate, other) for other in found if other is not candidate)
        (conflicting if is_other_run else others).append(candidate)
    # A metrics file in the top folder is the run's log, whatever other runs are kept below it.
    if not conflicting or any(
        not run_folder and role is not FileRole.PRINTED and all(log.has_signal_and_steps)
        for log, role, run_folder in others
    ):
        return others
    paths = [Path(os.path.relpath(item.log.paths[0], folder)) for item in conflicting]
    depth = len(Path(os.path.commonpath(paths)).parts) + 1  # down to the first folder that they do not share
    choices = sorted({str(Path(*path.parts[:depth])) for path in paths}, key=natural_key)
    cause = f"it holds the logs of several runs: {some_of(choices, 10)}; name one of them, or use `gradtool compare`"
    raise SeveralRuns(folder, cause, [os.path.join(folder, choice) for choice in choices])


def _are_different_runs(first: Candidate, second: Candidate) -> bool:
    """Whether two logs have different losses, and are not two loggers' files in one run's folder."""
    if not first.log.has_core_signal or first.log.has_signal_and_steps != second.log.has_signal_and_steps:
        return False
    if first.run_folder == second.run_folder and first.log.attempts[0].keys().isdisjoint(
        second.log.attempts[0]
    ):
        return False  # a file for each quantity
    are_nested = all(a == b for a, b in zip(first.run_folder, second.run_folder, strict=False))
    is_second_writer = first.writer != second.writer and (
        first.writer[0] != second.writer[0] or first.run_folder == second.run_folder
    )
    return not (is_second_writer and are_nested) and shift_between(first.log, second.log) is None
