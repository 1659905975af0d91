"""The logs below a folder, read. Files that are none are passed over in silence."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from gradtool.errors import DumpError
from gradtool.logs.errors import MissingColumn, NotALog
from gradtool.logs.folders.comparing import continues, first_step, lead, stride
from gradtool.logs.folders.sources import Source, Writer, sources_below
from gradtool.logs.folders.trainer_states import read_states
from gradtool.logs.formats.exports import MLFLOW_LINE
from gradtool.logs.formats.source import BLOCK_BYTES, SNIFFED_BYTES
from gradtool.logs.log import Log
from gradtool.logs.reading import NO_COLUMNS, glance_at, read_log
from gradtool.storage import stores

_GRADTOOL_OUTPUT = re.compile(rb"\bgradtool_journal\b|\b(numel|is_verdict)\b.*\bpartial\b")
_FEWEST_ROWS = 3  # of a file that has no steps to show that it is a log


@dataclass(frozen=True)
class Candidate:
    source: Source
    log: Log
    notices: list[str]


def candidates_below(folder: str, columns: Mapping[str, str]) -> tuple[list[Candidate], list[DumpError]]:
    """Also the faults of those that are logs, but cannot be read as they are."""
    found: list[Candidate] = []
    faults: list[DumpError] = []
    for source in sources_below(folder):
        try:
            if candidate := _candidate(source, columns):
                found.append(candidate)
        except DumpError as error:
            faults.append(error)
    return _with_parts_joined(found, columns), faults


def _candidate(source: Source, columns: Mapping[str, str]) -> Candidate | None:
    source = replace(
        source, paths=tuple(path for path in source.paths if _is_worth_reading(source, path, columns))
    )
    if not source.paths:
        return None
    try:
        candidate = _read(source, columns)
    except DumpError as error:
        if _is_fault_in_log(source, error):
            raise
        return None
    return candidate if _is_plausible(source, candidate.log) else None


def _is_fault_in_log(source: Source, error: DumpError) -> bool:
    if isinstance(error, NotALog):
        return False
    if isinstance(error, MissingColumn):
        try:
            return _candidate(source, NO_COLUMNS) is not None
        except DumpError:
            return True
    return _seems_a_log(source, error.path)


def _seems_a_log(source: Source, path: str) -> bool:
    return source.is_named_as_log or bool(re.search(rb"(?i)\b(global_)?(step|epoch|iter)", _first_line(path)))


def _first_line(path: str) -> bytes:
    try:
        with stores.open_stream(path) as file:
            return file.readline(SNIFFED_BYTES)
    except OSError:
        return b""


def _read(source: Source, columns: Mapping[str, str]) -> Candidate:
    notices: list[str] = []
    read = read_states if source.writer is Writer.TRAINER_STATE else read_log
    return Candidate(source, read(source.paths, notices.append, columns), notices)


def _is_worth_reading(source: Source, path: str, columns: Mapping[str, str]) -> bool:
    if source.writer is Writer.MLFLOW:
        return bool(MLFLOW_LINE.match(_first_line(path)))
    if _GRADTOOL_OUTPUT.search(_first_line(path)):
        return False
    may_be_data = source.writer is Writer.TABLE or path.endswith((".txt", ".txt.gz"))
    try:
        return (
            not may_be_data
            or stores.version(path)[1] <= BLOCK_BYTES
            or _is_plausible(source, glance_at(path, columns))
        )
    except (OSError, NotALog):
        return False
    except DumpError:
        return _seems_a_log(source, path)


def _is_plausible(source: Source, log: Log) -> bool:
    """A table of results has a loss too, and an insurer's data set, but neither has steps."""
    rows = sum(len(lead(attempt)) for attempt in log.attempts)
    if log.is_trainer or not (log.numbered or log.step_unit != "step"):
        return True
    return rows >= _FEWEST_ROWS and (source.is_named_as_log or not log.numbered)


def _with_parts_joined(found: list[Candidate], columns: Mapping[str, str]) -> list[Candidate]:
    """Files of one kind are one log if one takes over from the other, or each has other quantities."""
    joined: list[Candidate] = []
    for part in sorted(found, key=lambda candidate: first_step(candidate.log)):
        wholes = [at for at, whole in enumerate(joined) if _is_part(part, whole)]
        if len(wholes) == 1:
            source = joined[wholes[0]].source
            try:
                joined[wholes[0]] = _read(replace(source, paths=source.paths + part.source.paths), columns)
                continue
            except DumpError:
                pass  # their columns do not fit together, so they stay two
        joined.append(part)
    return joined


def _is_part(part: Candidate, whole: Candidate) -> bool:
    writer = part.source.writer
    if writer is not whole.source.writer or writer is Writer.TRAINER_STATE or part.log.numbered:
        return False
    if part.source.home == whole.source.home and part.log.attempts[0].keys().isdisjoint(
        whole.log.attempts[0]
    ):
        return not whole.log.numbered and part.log.step_unit == whole.log.step_unit
    is_alike = part.log.attempts[0].keys() == whole.log.attempts[0].keys()
    return is_alike and continues(part.log, whole.log) and stride(part.log) == stride(whole.log)
