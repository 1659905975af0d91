"""Shortens and wraps long tensor names. A name is cut only at a dot or slash, and keeps its layer numbers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from gradtool.report.text import width_of

_BREAK = re.compile(r"(?<=/)(?=.)|(?<=[^./]\.)(?=[^\d./])")  # a number stays with the word before it
_NUMBER = re.compile(r"(?:^|[._])\d+(?:\.|$)")
_MOST_SAMPLED = 2000
_NEARLY_ALL = 0.8  # share of names that must have a prefix, so that one `lm_head` does not prevent it
_GENERIC_SUFFIXES = ("weight", "default.")  # other suffixes identify the layer, so all names must share them
_LONG_END = 15  # characters
_LEAST_SHARED = 4  # characters; a shorter prefix or suffix is not worth an ellipsis


def parts_of(name: str) -> list[str]:
    """Splits a name where it may be broken. Each part keeps the dot or slash that ends it."""
    return _BREAK.split(name)


class SharedEnds(NamedTuple):
    """The prefix and suffix that most names share. `short` replaces them with `mark`."""

    start: str = ""
    end: str = ""
    mark: str = "…"

    def short(self, name: str) -> str:
        first = len(self.start) * name.startswith(self.start)
        last = len(name) - len(self.end) * name.endswith(self.end)
        if first >= last:
            return name
        return self.mark * (first > 0) + name[first:last] + self.mark * (last < len(name))

    @property
    def is_long(self) -> bool:
        """Whether the shared ends are long enough to shorten the names even when there is room."""
        return max(len(self.start), len(self.end)) >= _LONG_END

    @property
    def legend(self) -> str:
        """A line that says what the marks stand for. Empty if nothing is shared."""
        whole = f"{self.start}NAME{self.end}"
        return f"{self.short(whole)} is {whole}" if self.start or self.end else ""


def shared_ends(names: Sequence[str], mark: str = "…") -> SharedEnds:
    """Finds the prefix and suffix that most of the names share."""
    sample = dict.fromkeys(names[:: len(names) // _MOST_SAMPLED + 1])
    paths = [parts for parts in map(parts_of, sample) if len(parts) > 1]
    start = _shared_start([parts[:-1] for parts in paths], lambda _: _NEARLY_ALL)
    rests = (parts[len(start) :] if parts[: len(start)] == start else parts for parts in paths)
    end = _shared_start(
        [parts[:0:-1] if parts[0].endswith(".") else parts[:1:-1] for parts in rests],
        lambda part: _NEARLY_ALL if part in _GENERIC_SUFFIXES else 1,
    )
    ends = "".join(start), "." + "".join(reversed(end))
    first, last = (text if len(text) >= _LEAST_SHARED else "" for text in ends)
    return SharedEnds(first, last, mark)


def _shared_start(paths: list[list[str]], share_needed: Callable[[str], float]) -> list[str]:
    """Returns the leading parts that enough paths share. It stops before a layer number."""
    shared: list[str] = []
    total = len(paths)
    while counts := Counter(parts[len(shared)] for parts in paths if len(parts) > len(shared)):
        ((part, count),) = counts.most_common(1)
        if count < max(2, share_needed(part) * total) or _NUMBER.search(part):
            break
        shared.append(part)
        paths = [parts for parts in paths if parts[: len(shared)] == shared]
    return shared


def split_to_fit(name: str, room: int) -> tuple[str, str]:
    """Splits a name into the shortest possible head, and a tail that fits in `room` cells."""
    cuts = accumulate(map(len, parts_of(name)), initial=0)
    cut = next((cut for cut in cuts if width_of(name[cut:]) <= room), len(name))
    return name[:cut], name[cut:]


def elided(name: str, room: int) -> str:
    """Shortens a name to one line by dropping parts from the left. Numbered parts and the last two stay."""
    parts = parts_of(name)
    for at, part in enumerate(parts[:-2]):
        if width_of(name) > room and not _NUMBER.search(part):
            parts[at] = "…"
            name = re.sub(r"\.?…+", "…", "".join(parts))
    return name


def wrapped(text: str, room: int) -> Iterator[str]:
    """Wraps text to `room` cells and keeps its indent. A name is broken only if no line could hold it."""
    body = text.lstrip(" ")
    line = indent = text[: len(text) - len(body)]
    for word in re.findall(r"[^ ]+ *", body):
        for piece in parts_of(word) if width_of(indent + word.rstrip()) > room else [word]:
            if line != indent and width_of(line + piece.rstrip()) > room:
                yield line.rstrip()
                line = indent
            line += piece
    yield line.rstrip()
