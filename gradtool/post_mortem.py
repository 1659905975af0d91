"""The post-mortem from Python. The command line takes the same steps."""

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
from gradtool.report.diagnosis import Diagnosis, worded
from gradtool.runs.reading import RunReader, RunSettings
from gradtool.runs.run import Run
from gradtool.storage.urls import without_secrets
from gradtool.training.eager import eager

Path = str | os.PathLike[str]


def load_run(
    *paths: Path, log: Path | None = None, columns: Mapping[str, str] | None = None, role: str | None = None
) -> Run:
    """Reads a run from any mix of output folders, logs, journals and dumps. See its `steps()` and `tensors()`.

    `columns`, such as `{"loss": "train/mse"}`, settles an ambiguous log. `role` says that the dumps are
    "gradients" or "weights". Notices, and files that the run has to do without, come as warnings.
    """
    run, _, notices = _read(paths, log, columns, role)
    for notice in notices:
        warn(notice)
    return run


def diagnose(
    *paths: Path,
    log: Path | None = None,
    columns: Mapping[str, str] | None = None,
    role: str | None = None,
    all_checkpoints: bool = False,
) -> Diagnosis:
    """Says what killed a run: `.verdict`, `.findings`, `.conclusive`, `.resume_from`. It reads as `load_run` does."""
    run, partial, notices = _read(paths, log, columns, role)
    for notice in notices:
        warn(notice)
    return _diagnosed(run, partial, all_checkpoints)


def compare(*paths: Path, columns: Mapping[str, str] | None = None) -> Comparison:
    """Says where two runs part, or which of many lived: `.parting`, `.runs`, `.best`, `.settings`, `.divides`.

    Each path is a run's folder, journal or log. One folder alone stands for the runs in it. A run that cannot be read
    has the verdict "unreadable".
    """
    if not paths:
        raise UsageError("give two or more runs, or a folder that holds them")
    notices = Notices()
    comparison = _compared(_texts_of(paths), columns or {}, notices)
    for notice in [*notices.messages, *filter(None, [comparison.error])]:
        warn(notice)
    return comparison


@eager
def _compared(paths: list[str], columns: Mapping[str, str], notices: Notices) -> Comparison:
    return compared(read_runs(notices, paths, columns))


def _texts_of(paths: Sequence[Path]) -> list[str]:
    if odd := [given for given in paths if not isinstance(given, str | os.PathLike)]:
        raise UsageError(f"give paths, not a {type(odd[0]).__name__}; a table can be saved as CSV first")
    return [without_secrets(os.fspath(path)) for path in paths]


@eager
def _diagnosed(run: Run, partial: bool, all_checkpoints: bool) -> Diagnosis:
    run = replace(run, reads_all_checkpoints=all_checkpoints)
    return worded(run, examine(run), partial=partial)


@eager
def _read(
    paths: tuple[Path, ...], log: Path | None, columns: Mapping[str, str] | None, role: str | None
) -> tuple[Run, bool, list[str]]:
    if not paths and log is None:
        raise UsageError("give a run's folder, log, journal or dumps")
    texts, logs = _texts_of(paths), _texts_of([] if log is None else [log])
    if role not in (None, Role.GRADIENTS, Role.WEIGHTS):
        raise UsageError(f"role must be 'gradients' or 'weights', not {role!r}")
    notices = Notices()
    settings = RunSettings(next(iter(logs), None), columns or {}, Role(role) if role else None)
    run, errors = RunReader(Context(notices), texts, settings).read()
    if errors and run.is_empty:
        raise errors[0]
    return run, bool(errors), [*notices.messages, *map(str, errors)]
