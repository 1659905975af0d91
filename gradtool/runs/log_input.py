"""Reads the log among a run's inputs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gradtool.errors import DumpError
from gradtool.inventory.walk import walk
from gradtool.logs.errors import NotALog, SeveralRuns
from gradtool.logs.log import Log
from gradtool.logs.search import log_of_files, log_of_folders
from gradtool.runs.inputs import Inputs
from gradtool.storage import stores


def read_run_log(
    inputs: Inputs,
    paths: Sequence[str],
    given: str | None,
    columns: Mapping[str, str],
    notify: Callable[[str], None],
    *,
    live: bool,
) -> Log | None:
    """The log from `--log` or the named files, or else from the run's folders. None if the run has no usable log."""
    named = list(dict.fromkeys([*inputs.logs, *filter(None, [given])]))
    folders = [walk(path) for path in named if stores.is_folder(path)] if named else inputs.folders
    try:
        if named and not folders:
            log: Log | None = log_of_files(named, inputs.folders, columns)
        else:
            log = log_of_folders(folders, columns)
    except DumpError as error:
        if not _can_do_without(error, inputs, is_asked_for=bool(named or columns), live=live):
            raise
        notify(f"no log is used{' yet' * live}: {error}")
        return None
    if not log and (named or columns) and not live:
        raise DumpError(
            folders[0].path if folders else paths[0], "no log was found" + " for --column" * bool(columns)
        )
    for notice in log.notices if log else ():
        notify(notice)
    return _without_open_row(log) if log and log.attempts and live and log.has_unfinished_line else log


def _can_do_without(error: DumpError, inputs: Inputs, *, is_asked_for: bool, live: bool) -> bool:
    """Whether to go on without the log after this error. A stray file must not keep the gradients from being read."""
    gradients = [*inputs.journals, *(source.path for source in inputs.dumps)]
    if isinstance(error, SeveralRuns):
        run_folders = tuple(os.path.join(stores.normal(run), "") for run in error.runs)
        if any(stores.normal(path).startswith(run_folders) for path in gradients):
            return False
    if is_asked_for:
        return live and isinstance(error, NotALog)  # the job has printed no row so far
    return bool(gradients) or live


def _without_open_row(log: Log) -> Log:
    """Drops a live log's last step, whose line is still being written."""
    last = max(int(signal.steps[-1]) for signal in log.attempts[-1].values())
    whole = {name: signal.before(last) for name, signal in log.attempts[-1].items()}
    return replace(log, attempts=(*log.attempts[:-1], whole))
