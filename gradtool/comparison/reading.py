"""Finds the runs among the given paths, and reads them one at a time."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from gradtool.errors import DumpError, FileError
from gradtool.execution.context import Context
from gradtool.execution.listener import Listener, Notices
from gradtool.inventory.roles import FileRole, FolderRole
from gradtool.inventory.walk import Folder, log_files, walk
from gradtool.logs.errors import SeveralRuns
from gradtool.logs.reading import job_of
from gradtool.runs.reading import RunReader, RunSettings
from gradtool.runs.run import Run
from gradtool.runs.saved_settings import saved_settings
from gradtool.storage import stores


class ReadRun(NamedTuple):
    """A run as it was read. `run` is None if it could not be read at all."""

    path: str
    run: Run | None
    errors: list[FileError]  # the files that could not be read


def _paths_by_run(paths: Sequence[str]) -> list[list[str]]:
    """Groups the paths by run. A single folder expands to the runs in it; a job's .out and .err are one run."""
    if len(paths) == 1 and stores.is_folder(paths[0]):
        paths = _runs_in(walk(paths[0])) or paths
    jobs: dict[str, list[str]] = {}
    for at, path in enumerate(paths):
        is_repeated = path in jobs.get(job_of(path), ())
        jobs.setdefault(f"{at}" if is_repeated else job_of(path), []).append(path)
    return list(jobs.values())


def _runs_in(folder: Folder) -> list[str]:
    """Lists the runs in a sweep's folder. Empty if the folder is itself one run.

    Log files count as runs only if they outnumber the run folders, since a sweep may have its own log or summary.
    """
    roles = {entry.role for entry in folder.files} | {entry.role for entry in folder.folders}
    if roles & {FileRole.JOURNAL, FileRole.TRAINER_STATE, FolderRole.CHECKPOINT}:
        return []
    folders = [
        entry for entry in folder.folders if entry.role is not FolderRole.SKIPPED and _may_be_a_run(entry)
    ]
    files = [file.path for file in log_files(replace(folder, folders=[])) if not _is_a_report(file.path)]
    files = files if len(set(map(job_of, files))) > len(folders) or len(folders) < 2 else []
    return (
        _runs_in(folders[0]) if len(folders) == 1 and not files else [entry.path for entry in folders] + files
    )


def _may_be_a_run(folder: Folder) -> bool:
    """Tells a run's folder from, say, one of plots. A run that crashed at start leaves it empty, or only a YAML."""
    files = list(folder.below())
    return not files or any(file.role is not FileRole.OTHER or file.name.endswith(".yaml") for file in files)


def _is_a_report(path: str) -> bool:
    """Whether the file is an earlier CSV, TSV or JSONL report of `gradtool compare`."""
    with suppress(OSError, FileError), stores.open_stream(path) as file:
        return bool(re.match(rb'path[,\t]verdict[,\t]|\{"path": ', file.read(20)))
    return False


def read_runs(listener: Listener, paths: Sequence[str], columns: Mapping[str, str]) -> Iterator[ReadRun]:
    """Reads the runs one at a time. A folder that turns out to hold several runs yields each of them."""
    runs = _paths_by_run(paths)
    for run_paths in runs:
        settings, notices = RunSettings(columns=columns, fingerprints=len(runs) <= 2), Notices()
        try:
            found = _read(Context(notices), run_paths, settings)
            # If the user names exactly two paths, each is one run, as `diagnose` would read it.
            has_several = len(paths) != 2 and found.run is not None and found.run.has_restarted_in_another_log
        except FileError as error:
            found, has_several = ReadRun(run_paths[0], None, [error]), isinstance(error, SeveralRuns)
        if has_several and len(_paths_by_run(run_paths)) > 1:
            yield from read_runs(listener, run_paths, columns)
            continue
        for notice in notices.messages:
            listener.notify(notice if notice.startswith(run_paths[0]) else f"{run_paths[0]}: {notice}")
        yield found


def _read(context: Context, paths: Sequence[str], settings: RunSettings) -> ReadRun:
    run, errors = RunReader(context, paths, settings).read()
    if run.is_empty:
        raise errors[0] if errors else DumpError(paths[0], "holds no step")
    saved = saved_settings(_settings_folder(paths[0]), context.listener.notify)
    return ReadRun(paths[0], replace(run, settings={**saved, **run.settings}), errors)


def _settings_folder(path: str) -> Folder:
    """Returns the folder in which to look for the run's saved arguments. It is empty for a plain log."""
    if os.path.basename(path) in ("trainer_state.json", "metrics.csv"):
        path = os.path.dirname(path) or "."
    return walk(path) if stores.is_folder(path) else Folder(path, FolderRole.OTHER, "")
