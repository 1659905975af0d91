"""Whether the logs in a folder are of one run."""

from __future__ import annotations

import os
from pathlib import Path

from gradtool.logs.errors import SeveralRuns
from gradtool.logs.folders.candidates import Candidate
from gradtool.logs.folders.comparing import (
    has_witness,
    shift_between,
    standing,
)
from gradtool.logs.folders.sources import Writer
from gradtool.names import natural_key, some_of


def of_one_run(folder: str, found: list[Candidate]) -> list[Candidate]:
    rivals = [one for one in found if any(_are_rivals(one, other) for other in found if other is not one)]
    others = [one for one in found if not any(one is rival for rival in rivals)]
    # A run's own data at the top settles it, whatever else was kept beside it.
    if not rivals or any(
        not one.source.home and one.source.writer is not Writer.PRINTED and standing(one.log) == (True, True)
        for one in others
    ):
        return others
    paths = [os.path.relpath(rival.log.paths[-1], folder) for rival in rivals]
    homes = {rival.source.home for rival in rivals}
    if len(homes) > 1 and () not in homes:
        paths = [_first_difference(path, paths) for path in paths]
    choices = sorted(set(paths), key=natural_key)
    cause = f"it holds the logs of several runs: {some_of(choices, 10)}; name one of them"
    raise SeveralRuns(folder, cause, [os.path.join(folder, choice) for choice in choices])


def _first_difference(path: str, paths: list[str]) -> str:
    """The path down to the first folder that they do not all share."""
    return str(Path(*Path(path).parts[: len(Path(os.path.commonpath(paths)).parts) + 1]))


def _are_rivals(one: Candidate, other: Candidate) -> bool:
    """Whether they are logs of different runs."""
    if not has_witness(one.log) or standing(one.log) != standing(other.log):
        return False
    are_nested = all(a == b for a, b in zip(one.source.home, other.source.home, strict=False))
    is_second_writer = one.source.writer is not other.source.writer or (
        one.source.home == other.source.home and _suffix(one) != _suffix(other)
    )
    return not (is_second_writer and are_nested) and shift_between(one.log, other.log) is None


def _suffix(candidate: Candidate) -> str:
    return (
        Path(candidate.log.paths[0]).suffix
        if candidate.source.writer in (Writer.TABLE, Writer.PRINTED)
        else ""
    )
