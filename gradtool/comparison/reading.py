"""Finds the runs among the paths given, and reads each by itself."""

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
    path: str
    run: Run | None
    errors: list[FileError]  # why there is no run, or what it does without


def _paths_by_run(paths: Sequence[str]) -> list[list[str]]:
    """The paths of each run. One folder alone stands for the runs in it. A job's two streams are one run."""
    if len(paths) == 1 and stores.is_folder(paths[0]):
        paths = _entries_of(walk(paths[0])) or paths
    jobs: dict[str, list[str]] = {}
    for at, path in enumerate(paths):
        is_repeated = path in jobs.get(job_of(path), ())
        jobs.setdefault(f"{at}" if is_repeated else job_of(path), []).append(path)
    return list(jobs.values())


def _entries_of(folder: Folder) -> list[str]:
    """Empty if the folder is one run's own. Beside folders of runs, a few logs are the sweep's own, or summaries."""
    roles = {one.role for one in folder.files} | {one.role for one in folder.folders}
    if roles & {FileRole.JOURNAL, FileRole.TRAINER_STATE, FolderRole.CHECKPOINT}:
        return []
    folders = [one for one in folder.folders if one.role is not FolderRole.SKIPPED and _may_be_a_run(one)]
    files = [file.path for file in log_files(replace(folder, folders=[])) if not _is_a_report(file.path)]
    files = files if len(set(map(job_of, files))) > len(folders) or len(folders) < 2 else []
    return (
        _entries_of(folders[0]) if len(folders) == 1 and not files else [one.path for one in folders] + files
    )


def _may_be_a_run(folder: Folder) -> bool:
    """One that died at its start has left nothing, or only its settings. A folder of plots is none."""
    files = list(folder.below())
    return not files or any(file.role is not FileRole.OTHER or file.name.endswith(".yaml") for file in files)


def _is_a_report(path: str) -> bool:
    with suppress(OSError, FileError), stores.open_stream(path) as file:
        return bool(re.match(rb'path[,\t]verdict[,\t]|\{"path": ', file.read(20)))
    return False


def read_runs(listener: Listener, paths: Sequence[str], columns: Mapping[str, str]) -> Iterator[ReadRun]:
    """One after another. A folder that turns out to hold several runs gives each of those."""
    runs = _paths_by_run(paths)
    for own in runs:
        settings, notices = RunSettings(columns=columns, fingerprints=len(runs) <= 2), Notices()
        try:
            found = _read(Context(notices), own, settings)
            # Two that are named are taken as `diagnose` takes them.
            has_several = len(paths) != 2 and found.run is not None and found.run.has_restarted_in_another_log
        except FileError as error:
            found, has_several = ReadRun(own[0], None, [error]), isinstance(error, SeveralRuns)
        if has_several and len(_paths_by_run(own)) > 1:
            yield from read_runs(listener, own, columns)
            continue
        for notice in notices.messages:
            listener.notify(notice if notice.startswith(own[0]) else f"{own[0]}: {notice}")
        yield found


def _read(context: Context, paths: Sequence[str], settings: RunSettings) -> ReadRun:
    run, errors = RunReader(context, paths, settings).read()
    if run.is_empty:
        raise errors[0] if errors else DumpError(paths[0], "holds no step")
    saved = saved_settings(_home_of(paths[0]), context.listener.notify)
    return ReadRun(paths[0], replace(run, settings={**saved, **run.settings}), errors)


def _home_of(path: str) -> Folder:
    """Where a run's saved arguments are: in its folder, or beside the file that a framework wrote."""
    if os.path.basename(path) in ("trainer_state.json", "metrics.csv"):
        path = os.path.dirname(path) or "."
    return walk(path) if stores.is_folder(path) else Folder(path, FolderRole.OTHER, "")
