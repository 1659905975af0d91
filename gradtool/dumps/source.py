"""A dump that has been found but not yet opened."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from gradtool.errors import DumpError
from gradtool.inventory import file_names

PIPES = ("/dev/fd/", "/proc/self/fd/")


class Source(NamedTuple):
    path: str  # the name shown to the user
    files: tuple[str, ...] = ()
    indexes: tuple[str, ...] = ()
    root: str | None = None  # the folder that was given, or that holds the given index
    joined: bool = False  # by --shards: a repeated name is a further slice
    error: DumpError | None = None  # why it could not be listed; raised on opening
    is_among_all: bool = False  # whether the other dumps in its folder are read too

    @property
    def is_named_as_pickled(self) -> bool:
        return (self.first_file or "").lower().endswith(file_names.PICKLED_SUFFIXES)

    @property
    def is_partitioned(self) -> bool:
        """Whether `files` are ZeRO's per-rank optimizer files, with the model states file as their index."""
        return bool(self.files and self.indexes) and self.indexes[0].endswith("_model_states.pt")

    @property
    def first_file(self) -> str | None:
        """The index if there is one, else the first data file."""
        return next(iter((*self.indexes, *self.files)), None)

    def named_step_and_rank(self) -> tuple[int | None, int | None]:
        """The step and the rank that the path states. Either may be None."""
        named = self.files[0] if len(self.files) == 1 else self.path
        if named.startswith(PIPES):  # a descriptor's number is not a step
            return None, None
        folder = os.path.dirname(named) if self.root is None else self.root
        names = named.removeprefix(folder).strip(os.sep).split(os.sep)
        return file_names.likely_step(names, folder), file_names.stated_rank(names, folder)


def common_name(paths: Sequence[str]) -> str:
    """One name for several files, with a `*` where their paths differ."""
    if len(paths) == 1:
        return paths[0]
    start = os.path.commonprefix(paths).rstrip("0123456789")  # noqa: RUF071 (by character is meant)
    end = os.path.commonprefix([path[len(start) :][::-1] for path in paths])[::-1]  # noqa: RUF071
    return f"{start}*{end}"
