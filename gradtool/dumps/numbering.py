"""Detects missing files that leave no gap in any tensor, from the shard and rank numbers of the files present."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence

from gradtool.dumps.missing_parts import MissingParts
from gradtool.dumps.source import Source
from gradtool.formats.provenance import Provenance
from gradtool.inventory import file_names
from gradtool.names import some_of


def check_numbering(
    source: Source,
    records: Sequence[Provenance],
    missing_parts: MissingParts,
    notify: Callable[[str], None],
    *,
    sliced: bool,
) -> None:
    """Checks for missing files by the recorded world size, torch's `shard-N`, and names like `00002-of-00005`."""

    def require(noun: str, found: Collection[int | None], wanted: Sequence[int]) -> None:
        if missing := _first_missing(found, wanted):
            missing_parts.add(
                f"{noun} {some_of(missing)} of {len(wanted):,} is missing", unknown_tensors=True
            )

    paths = source.files
    if sharded := [record for record in records if record.shapes and record.world_size]:
        world_size = max(record.world_size or 0 for record in sharded)
        groups = {record.ranks for record in sharded}
        ranks = (
            range(world_size)
            if None in groups
            else sorted({rank for group in groups for rank in group or ()})
        )
        require("rank", {record.rank for record in records}, ranks)
        if len(ranks) < world_size:
            notify(
                f"holds only the part of ranks {some_of(ranks)}, in a job of {world_size:,}; "
                "the other ranks hold other pipeline stages or replicas"
            )
    if writers := {file_names.writer_of(path) for path in paths} - {None}:
        numbers = range(1, max(filter(None, writers), default=0) + 1)
        # A rank with nothing to write leaves no file, so a skipped number alone is not an error.
        if missing_parts.partial or not sliced:
            require("shard", writers, numbers)
        elif skipped := _first_missing(writers, numbers):
            notify(
                f"there is no shard {some_of(skipped)}, though no tensor has a gap: either that rank had "
                "nothing to write, or the tensors that only it held are missing"
            )
    if writers == {1}:
        missing_parts.add(
            "only the first rank's file is here; if the job had just one rank, name that file",
            unknown_tensors=True,
        )
    families: dict[tuple[str, int], set[int | None]] = {}
    for path in paths:
        if part := file_names.part_of(path):
            family = os.path.join(os.path.dirname(path), file_names.family(path))
            families.setdefault((family, part[1]), set()).add(part[0])
    for (_, count), found in families.items():
        require("shard", found, range(count) if 0 in found and count not in found else range(1, count + 1))
    if len(paths) > 1 and not (families or sliced or source.joined):
        notify(f"its {len(paths)} files have no tensor name in common, so they are taken as one dump")


def _first_missing(found: Collection[int | None], wanted: Sequence[int]) -> list[int]:
    """The first wanted numbers that were not found. The search is bounded, since a damaged count can be huge."""
    return [number for number in wanted[: len(found) + 100] if number not in found]
