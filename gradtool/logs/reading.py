"""The loss, gradient norm, learning rate and loss scale of each step, from the files that a run logged to."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

from gradtool.errors import DumpError
from gradtool.logs.errors import EmptyLog
from gradtool.logs.formats.recognition import read_table
from gradtool.logs.formats.source import Request
from gradtool.logs.interpretation import log_of
from gradtool.logs.log import Log
from gradtool.logs.merging import merged

NO_COLUMNS: Mapping[str, str] = MappingProxyType({})


def read_log(
    paths: Sequence[str], notify: Callable[[str], None], columns: Mapping[str, str] = NO_COLUMNS
) -> Log:
    """The files are one run's. `columns` names the column of a quantity. Notices begin with a path."""
    notices: list[str] = []  # a file that is refused gets its error alone
    tables = []
    empty: list[DumpError] = []
    for path in dict.fromkeys(paths):
        try:
            tables.append(read_table(Request(path, notices.append, frozenset(columns.values()))))
        except EmptyLog as error:
            empty.append(error)
    if not tables:
        raise empty[0]
    log = log_of(merged(tables, notices.append), columns, notices.append)
    for notice in notices:
        notify(notice)
    return log


def glance_at(path: str, columns: Mapping[str, str]) -> Log:
    """The log in a file's first block, to tell a log from a data set before reading gigabytes."""
    request = Request(path, lambda _: None, frozenset(columns.values()), is_glance=True)
    return log_of(read_table(request), columns, lambda _: None)
