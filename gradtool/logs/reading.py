"""Reads the files of one run into a Log, whether they follow one another or were written side by side."""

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
from gradtool.logs.columns import BAR, CLOCK, RANK, SIGNALS, STEP, WITNESSES, meaning_of
from gradtool.logs.endings import Ending, ending_after
from gradtool.logs.errors import EmptyLog
from gradtool.logs.formats.recognition import read_table
from gradtool.logs.interpretation import log_of
from gradtool.logs.log import Log
from gradtool.logs.table import Column, Format, Table, in_sequence
from gradtool.names import natural_key

_RANK_IN_NAME = re.compile(r"rank[-_.]?([0-9]+)", re.IGNORECASE)
_STREAM = re.compile(r"(?<![a-zA-Z])(std)?(out|err)(put|or)?(?![a-zA-Z])(?=[^/]*$)|(?<=\.)[oe](?=[0-9]+$)")


def read_log(paths: Sequence[str], columns: Mapping[str, str]) -> Log:
    """`columns` names the column of a quantity."""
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
    """Of a job's output that has no figures of its own."""
    tails = []
    for path in paths:
        with suppress(DumpError):
            tails.append(_last_endings(read_table(path, frozenset())))
    return ending_after(in_sequence(tails), 0) if tails else None


def is_stream(path: str) -> bool:
    """Whether it is named as a job's standard output or standard error."""
    return _STREAM.search(path) is not None


def job_of(path: str) -> str:
    """The same for a job's standard output and standard error."""
    return _STREAM.sub("out", path)


def _merged(tables: list[Table]) -> Table:
    jobs: dict[str, list[Table]] = {}
    for table in tables:
        jobs.setdefault(job_of(table.paths[0]) if table.format is Format.TEXT else table.paths[0], []).append(
            table
        )
    tables = _in_order([_one_job(streams) for streams in jobs.values()])
    # Files of one rank and the same quantities follow one another. The others were written at the same time.
    named = [_RANK_IN_NAME.findall(table.paths[0]) for table in tables]
    ranks = [int(numbers[-1]) for numbers in named] if all(named) else [0] * len(tables)
    sequences: dict[tuple[object, ...], list[Table]] = {}
    for table, rank in zip(tables, ranks, strict=True):
        if len(set(ranks)) > 1 and not table.holding(RANK) and table.columns:
            rows = np.unique(np.concatenate([column.rows for column in table.columns.values()]))
            table.columns[RANK] = Column(rows, np.full(len(rows), float(rank)))
        held = table.holding(*SIGNALS) if table.format is Format.EXPORT else ()
        sequences.setdefault((rank, *held), []).append(table)
    return _side_by_side([in_sequence(sequence) for sequence in sequences.values()])


def _side_by_side(tables: list[Table]) -> Table:
    """What each file has before its steps go back is the first attempt, and so on."""
    pieces = []
    for table in tables if len(tables) > 1 else ():
        # Other figures may have counters of their own, as an event file's tags do.
        lead = max((table.columns[name] for name in table.holding(*SIGNALS)), key=len, default=None)
        counter = min(table.holding(STEP), key=meaning_of, default=None)
        starts = []
        if lead and counter:
            steps = np.nan_to_num(table.columns[counter].at(lead.rows)).clip(0, 2**53).astype(np.int64)
            starts = lead.rows[attempt_starts(steps, is_ordered=False)].tolist()
        bounds = itertools.pairwise([0, *starts, math.inf])
        pieces += [(attempt, table.between(*span)) for attempt, span in enumerate(bounds)]
    if not pieces:
        return tables[0]
    return in_sequence([piece for _, piece in sorted(pieces, key=lambda pair: pair[0])], restarts=False)


def _one_job(streams: list[Table]) -> Table:
    """The stream with the figures, and then how the other ends: nothing shows where its earlier lines belong."""
    streams.sort(
        key=lambda table: -max((len(table.columns[n]) for n in table.holding(*WITNESSES)), default=0)
    )
    tails = map(_last_endings, streams[1:])
    return replace(in_sequence([streams[0], *tails]), is_open_ended=streams[0].is_open_ended)


def _last_endings(table: Table) -> Table:
    """A table of only the errors and stops after which the job did not go on."""
    figures = [int(table.columns[name].rows[-1]) for name in table.holding(*WITNESSES)]
    bars = table.columns[BAR].rows[-1:].tolist() if BAR in table.columns else []
    trained_until = max(figures + bars, default=0)
    endings = [
        (row, kind, text)
        for row, kind, text in table.endings
        if row >= trained_until and (kind != "error" or row > table.last_routine_row)
    ]
    return Table(table.paths, table.format, endings=endings)


def _in_order(tables: list[Table]) -> list[Table]:
    tables = [table for table in tables if table.columns or table.format is Format.TEXT] or tables
    if all(map(_times, tables)):
        return sorted(tables, key=_times)
    # A shell puts slurm-10.out before slurm-9.out.
    if len({re.sub(r"[0-9]+", "", job_of(table.paths[0])) for table in tables}) == 1:
        return sorted(tables, key=lambda table: natural_key(job_of(table.paths[0])))
    return tables


def _times(table: Table) -> list[float]:
    """When its first and last rows were written, if it says."""
    clocks = [table.columns[name] for name in table.holding(CLOCK)]
    return sorted(clocks[0].values[[0, -1]].tolist()) if clocks else []
