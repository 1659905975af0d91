"""Reading logs that a test has written, into plain values."""

import math
from typing import NamedTuple

from gradtool.inventory.walk import walk
from gradtool.logs.log import Log
from gradtool.logs.reading import read_log
from gradtool.logs.search import find_log

NAN = "nan"  # in place of the float, so that results compare equal


class Reading(NamedTuple):
    log: Log
    notices: list[str]

    def attempts(self, quantity="loss"):
        return [as_dict(attempt[quantity]) for attempt in self.log.attempts if quantity in attempt]

    def only(self, quantity="loss"):
        assert len(self.log.attempts) == 1
        return self.attempts(quantity)[0]

    def spans(self, quantity="loss"):
        return [(min(attempt), max(attempt)) for attempt in self.attempts(quantity)]

    def has_notice(self, words):
        return any(words in notice for notice in self.notices)


def as_dict(signal):
    assert (signal.steps[1:] > signal.steps[:-1]).all()
    values = [NAN if math.isnan(value) else value for value in signal.values.tolist()]
    return dict(zip(signal.steps.tolist(), values, strict=True))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return [folder / name for name in files]


def read_paths(paths, **columns):
    log = read_log(list(map(str, paths)), columns)
    return Reading(log, list(log.notices))


def read_text(folder, text, **columns):
    return read_paths(write(folder, {"log": text}), **columns)


def find(folder, **columns):
    log = find_log(walk(str(folder)), columns)
    return Reading(log, list(log.notices) if log else [])


def table(rows, header="step,loss"):
    return header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)
