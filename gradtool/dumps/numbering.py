"""Finds lost files that leave no gap in any tensor, from the numbers of those that are there."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from gradtool.dumps.losses import Losses
from gradtool.dumps.source import Source
from gradtool.formats.provenance import Provenance
from gradtool.inventory import file_names
from gradtool.names import some_of


def check_numbering(
    source: Source,
    records: Sequence[Provenance],
    losses: Losses,
    notify: Callable[[str], None],
    *,
    sliced: bool,
) -> None:
    def require(noun: str, found: set[int | None], wanted: Sequence[int]) -> None:
        # A damaged count can be huge; the first few that are missing make the point.
        if missing := [number for number in wanted[: len(found) + 100] if number not in found]:
            losses.add(f"{noun} {some_of(missing)} of {len(wanted):,} is missing", whole_file=True)

    paths = source.files
    if slicers := [record for record in records if record.shapes and record.world_size]:
        world = max(record.world_size or 0 for record in slicers)
        teams = {record.ranks for record in slicers}
        ranks = range(world) if None in teams else sorted({rank for team in teams for rank in team or ()})
        require("rank", {record.rank for record in records}, ranks)
        if len(ranks) < world:
            notify(
                f"the part of ranks {some_of(ranks)}, in a job of {world:,}; the others hold other stages or copies"
            )
    if writers := {file_names.writer_of(path) for path in paths} - {None}:
        numbers = range(1, max(filter(None, writers), default=0) + 1)
        # A rank with nothing to write leaves no file. Only a gap in some tensor shows that one is lost.
        if losses.partial or not sliced:
            require("shard", writers, numbers)
        elif skipped := [number for number in numbers[: len(writers) + 100] if number not in writers]:
            notify(
                f"there is no shard {some_of(skipped)}, but the slices cover every tensor here: either that rank had "
                "nothing to write, or tensors that it alone held are lost"
            )
    if writers == {1}:
        losses.add(
            "only the first rank's file is here; if there was just one rank, name that file", whole_file=True
        )
    elif writers:
        notify(f"slices of {len(writers)} ranks; the files cannot show whether there were more")
    families: dict[tuple[str, int], set[int | None]] = {}
    for path in paths:
        if part := file_names.part_of(path):
            family = os.path.join(os.path.dirname(path), file_names.family(path))
            families.setdefault((family, part[1]), set()).add(part[0])
    for (_, count), found in families.items():
        require("shard", found, range(count) if 0 in found and count not in found else range(1, count + 1))
    if len(paths) > 1 and not (families or sliced or source.joined):
        notify(f"its {len(paths)} files have no tensor name in common, so they are taken as one dump")
