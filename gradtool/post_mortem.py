"""The Python API for finished runs: `gradtool.load_run`, `gradtool.diagnose` and `gradtool.compare`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradtool.comparison.reading import read_runs
from gradtool.dumps.roles import Role
from gradtool.errors import UsageError
from gradtool.examination import examine
from gradtool.execution.context import Context
from gradtool.execution.listener import Notices
from gradtool.messages import warn
from gradtool.report.comparison import Comparison, compared
from gradtool.report.diagnosis import Diagnosis, build_diagnosis
from gradtool.runs.reading import RunReader, RunSettings
from gradtool.runs.run import Run
from gradtool.storage.urls import without_secrets
from gradtool.training.eager import eager

Path = str | os.PathLike[str]


def load_run(
    *paths: Path, log: Path | None = None, columns: Mapping[str, str] | None = None, role: str | None = None
) -> Run:
    """Reads a run from any mix of output folders, logs, journals and dumps. `steps()` and `tensors()` give its tables.

    `columns`, such as `{"loss": "train/mse"}`, names the columns of an ambiguous log. `role` says whether the dumps
    hold "gradients" or "weights". Notices and unreadable files are reported as warnings.
    """
    return _read(paths, log, columns, role)[0]


def diagnose(
    *paths: Path,
    log: Path | None = None,
    columns: Mapping[str, str] | None = None,
    role: str | None = None,
    all_checkpoints: bool = False,
) -> Diagnosis:
    """Diagnoses a run. The result has `.verdict`, `.findings`, `.conclusive` and `.resume_from`.

    The arguments are those of `load_run`. `all_checkpoints` reads every checkpoint, not only those that the verdict
    needs.
    """
    run, partial = _read(paths, log, columns, role)
    return _diagnosed(run, partial, all_checkpoints)


def compare(*paths: Path, columns: Mapping[str, str] | None = None) -> Comparison:
    """Finds the first step at which two runs differ, or which runs of a sweep succeeded.

    The result has `.parting`, `.runs`, `.best`, `.settings` and `.divides`. Each path is a run's folder, journal or
    log. A single folder stands for the runs inside it. A run that cannot be read has the verdict "unreadable".
    """
    if not paths:
        raise UsageError("give two or more runs, or a folder that holds them")
    notices = Notices()
    comparison = _compared(_path_strings(paths), columns or {}, notices)
    for notice in [*notices.messages, *filter(None, [comparison.error])]:
        warn(notice)
    return comparison


@eager
def _compared(paths: list[str], columns: Mapping[str, str], notices: Notices) -> Comparison:
    return compared(read_runs(notices, paths, columns))


def _path_strings(paths: Sequence[Path]) -> list[str]:
    if others := [given for given in paths if not isinstance(given, str | os.PathLike)]:
        raise UsageError(f"give paths, not a {type(others[0]).__name__}; a table can be saved as CSV first")
    return [without_secrets(os.fspath(path)) for path in paths]


@eager
def _diagnosed(run: Run, partial: bool, all_checkpoints: bool) -> Diagnosis:
    run = replace(run, reads_all_checkpoints=all_checkpoints)
    return build_diagnosis(run, examine(run), partial=partial)


@eager
def _read(
    paths: tuple[Path, ...], log: Path | None, columns: Mapping[str, str] | None, role: str | None
) -> tuple[Run, bool]:
    """Returns the run, and whether some of its files could not be read."""
    if not paths and log is None:
        raise UsageError("give a run's folder, log, journal or dumps")
    texts, logs = _path_strings(paths), _path_strings([] if log is None else [log])
    if role not in (None, Role.GRADIENTS, Role.WEIGHTS):
        raise UsageError(f"role must be 'gradients' or 'weights', not {role!r}")
    notices = Notices()
    settings = RunSettings(next(iter(logs), None), columns or {}, Role(role) if role else None)
    run, errors = RunReader(Context(notices), texts, settings).read()
    if errors and run.is_empty:
        raise errors[0]
    for notice in [*notices.messages, *map(str, errors)]:
        warn(notice)
    return run, bool(errors)
