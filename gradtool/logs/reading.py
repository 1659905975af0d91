"""Reads one run's files into a Log, whether they follow one another or were written side by side."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from gradtool.attempts import attempt_starts
from gradtool.errors import DumpError
from gradtool.logs.columns import BAR, CLOCK, CORE_SIGNALS, RANK, SIGNALS, STEP, meaning_of
from gradtool.logs.endings import Ending, ending_after
from gradtool.logs.errors import EmptyLog
from gradtool.logs.formats.detection import read_table
from gradtool.logs.interpretation import log_of
from gradtool.logs.log import Log
from gradtool.logs.table import Column, Format, Table, concatenated
from gradtool.names import natural_key
from gradtool.storage.freshness import last_modified

# Seconds. A job that prints for longer than this after its other stream's last line has survived the errors there.
_LONGEST_SHUTDOWN = 120
_RANK_IN_NAME = re.compile(r"rank[-_.]?([0-9]+)", re.IGNORECASE)
_STREAM = re.compile(r"(?<![a-zA-Z])(std)?(out|err)(put|or)?(?![a-zA-Z])(?=[^/]*$)|(?<=\.)[oe](?=[0-9]+$)")


def read_log(paths: Sequence[str], columns: Mapping[str, str]) -> Log:
    """Reads the files as one log. `columns` maps a quantity to the column that the user named for it."""
    tables, empty = [], list[DumpError]()
    for path in dict.fromkeys(paths):
        try:
            tables.append(read_table(path, frozenset(columns.values())))
        except EmptyLog as error:
            empty.append(error)
    if not tables:
        raise empty[0]
    return log_of(_merged(tables) if len(tables) > 1 else tables[0], columns)


def ending_of(paths: Sequence[str]) -> Ending | None:
    """The error or stop that ends a job's output, for output that has no metrics."""
    tails = []
    for path in paths:
        with suppress(DumpError):
            tails.append(_last_endings(read_table(path, frozenset())))
    return ending_after(concatenated(tails), 0) if tails else None


def is_stream(path: str) -> bool:
    """Whether a file is named like a job's stdout or stderr."""
    return _STREAM.search(path) is not None


def job_of(path: str) -> str:
    """A key that is equal for a job's stdout and stderr files."""
    return _STREAM.sub("out", path)


def _merged(tables: list[Table]) -> Table:
    jobs: dict[str, list[Table]] = {}
    for table in tables:
        path = table.paths[0]
        jobs.setdefault(job_of(path) if table.format is Format.TEXT else path, []).append(table)
    tables = _chronological([_merge_streams(streams) for streams in jobs.values()])
    # Files of one rank and the same quantities follow one another. The others were written at the same time.
    named = [_RANK_IN_NAME.findall(table.paths[0]) for table in tables]
    ranks = [int(numbers[-1]) for numbers in named] if all(named) else [0] * len(tables)
    sequences: dict[tuple[object, ...], list[Table]] = {}
    for table, rank in zip(tables, ranks, strict=True):
        if len(set(ranks)) > 1 and not table.names_of(RANK) and table.columns:
            rows = np.unique(np.concatenate([column.rows for column in table.columns.values()]))
            table.columns[RANK] = Column(rows, np.full(len(rows), float(rank)))
        held = table.names_of(*SIGNALS) if table.format is Format.EXPORT else ()
        sequences.setdefault((rank, *held), []).append(table)
    return _side_by_side([concatenated(sequence) for sequence in sequences.values()])


def _side_by_side(tables: list[Table]) -> Table:
    """Merges tables that were written at the same time: all their first attempts, then all their second ones."""
    pieces = []
    for table in tables if len(tables) > 1 else ():
        # Other metrics may have their own counters, as an event file's tags do.
        lead = max((table.columns[name] for name in table.names_of(*SIGNALS)), key=len, default=None)
        counter = min(table.names_of(STEP), key=meaning_of, default=None)
        starts = []
        if lead and counter:
            steps = np.nan_to_num(table.columns[counter].at(lead.rows)).clip(0, 2**53).astype(np.int64)
            starts = lead.rows[attempt_starts(steps, is_ordered=False)].tolist()
        bounds = itertools.pairwise([0, *starts, math.inf])
        pieces += [(attempt, table.between(*span)) for attempt, span in enumerate(bounds)]
    if not pieces:
        return tables[0]
    return concatenated([piece for _, piece in sorted(pieces, key=lambda pair: pair[0])], restarts=False)


def _merge_streams(streams: list[Table]) -> Table:
    """The stream with the most metrics, followed by the other's ending. Its other lines cannot be placed in time."""
    streams.sort(
        key=lambda table: -max((len(table.columns[n]) for n in table.names_of(*CORE_SIGNALS)), default=0)
    )
    tails = [_last_endings(stream) for stream in streams[1:]]
    if streams[0].names_of(*CORE_SIGNALS):
        for tail in tails:
            if 0 < last_modified(tail.paths) < last_modified(streams[0].paths) - _LONGEST_SHUTDOWN:
                tail.endings = [ending for ending in tail.endings if ending[1] != "error"]
    return replace(concatenated([streams[0], *tails]), has_unfinished_line=streams[0].has_unfinished_line)


def _last_endings(table: Table) -> Table:
    """A table of only the errors and stops that no training or ordinary output follows."""
    metrics = [int(table.columns[name].rows[-1]) for name in table.names_of(*CORE_SIGNALS)]
    bars = table.columns[BAR].rows[-1:].tolist() if BAR in table.columns else []
    trained_until = max(metrics + bars, default=0)
    endings = [
        (row, kind, text)
        for row, kind, text in table.endings
        if row >= trained_until and (kind != "error" or row > table.last_routine_row)
    ]
    return Table(table.paths, table.format, endings=endings)


def _chronological(tables: list[Table]) -> list[Table]:
    """Sorts by the timestamps in the files, else by the numbers in their names, else not at all."""
    tables = [table for table in tables if table.columns or table.format is Format.TEXT] or tables
    if all(map(_timestamps, tables)):
        return sorted(tables, key=_timestamps)
    # A shell puts slurm-10.out before slurm-9.out.
    if len({re.sub(r"[0-9]+", "", job_of(table.paths[0])) for table in tables}) == 1:
        return sorted(tables, key=lambda table: natural_key(job_of(table.paths[0])))
    return tables


def _timestamps(table: Table) -> list[float]:
    """The timestamps of the table's first and last rows, if it has any."""
    clocks = [table.columns[name] for name in table.names_of(CLOCK)]
    return sorted(clocks[0].values[[0, -1]].tolist()) if clocks else []
