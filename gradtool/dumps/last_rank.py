"""Detects that the last ranks' files are missing from a save by torch's HuggingFaceStorageWriter.

Those files record each slice's offsets, but neither the global shapes nor the world size, and the writer leaves no
index or `.metadata`. So the slices of the first ranks look like a complete save of smaller tensors. The evidence has
to come from a consolidated copy, from the neighbouring steps, or from slices that do not fit the number of ranks.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from gradtool.dumps.discovery import holds_consolidated_slices
from gradtool.dumps.dump import Tensor
from gradtool.dumps.missing_parts import MissingParts
from gradtool.dumps.source import Source
from gradtool.errors import DumpError
from gradtool.formats.header import Shape, read_header
from gradtool.formats.provenance import read_offsets
from gradtool.inventory import file_names
from gradtool.names import counted, shortened, some_of
from gradtool.storage import stores

_NEIGHBOUR_STEPS = 4


def check_last_rank(
    source: Source, tensors: Sequence[Tensor], missing_parts: MissingParts, notify: Callable[[str], None]
) -> None:
    """Reports the last rank's file as missing if there is evidence of that, or else says what could not be verified.

    With --shards, the user states that these are all the files, so no other copy or step is consulted.
    """
    ranks = {rank for path in source.files if (rank := file_names.writer_of(path))}
    if len(ranks) < 2 or missing_parts.partial:
        return
    if not source.joined:
        folder = os.path.dirname(stores.absolute(source.files[0]))
        if _check_consolidated_copy(folder, tensors, missing_parts):
            return
        if _check_other_steps(folder, source.files, missing_parts):
            return
        if misfit := next((tensor for tensor in tensors if not _fits_ranks(tensor, ranks)), None):
            raise DumpError(
                source.path,
                f"the last rank's file seems to be missing: '{shortened(misfit.name)}' is in {len(misfit.slices)} "
                f"equal slices, which does not fit a job of {len(ranks)} ranks; if no file is missing, pass --shards",
            )
    split = [tensor for tensor in tensors if len(tensor.slices) > 1]
    effect = f"'{shortened(split[0].name)}' may be larger than {list(split[0].shape)}, and " if split else ""
    notify(
        f"torch does not record how many ranks saved these files, and the last one here is shard {max(ranks)}; "
        f"if the job had more than {max(ranks)} ranks, {effect}the totals are incomplete"
    )


def _check_consolidated_copy(folder: str, tensors: Sequence[Tensor], missing_parts: MissingParts) -> bool:
    """Checks a `sharded/` folder for missing slices against its consolidated copy. False if that proves nothing."""
    if not holds_consolidated_slices(folder):
        return False
    parent = os.path.dirname(folder)
    whole = {
        name: shape
        for file in stores.readable_names(parent)
        if file.endswith(file_names.SUFFIX) and file_names.part_of(file)
        for name, (shape, _) in _layout(os.path.join(parent, file)).items()
    }
    found = {tensor.name: tensor.shape for tensor in tensors}
    if lost := [name for name, shape in whole.items() if found.get(name) != shape]:
        missing_parts.add(
            f"a rank's file is missing: the slices do not add up to {some_of(lost, 3)} "
            f"as consolidated in {parent}",
            lost,
        )
    return bool(lost) or found.keys() == whole.keys()


def _check_other_steps(folder: str, paths: Sequence[str], missing_parts: MissingParts) -> bool:
    """Looks for a nearby step with the same slices in the same files, and more files. Returns whether there is one.

    A run that was resumed on a different number of ranks does not match, since its slices have other shapes.
    """
    names = set(map(os.path.basename, paths))
    families = set(map(file_names.family, names))
    for other in _at_nearby_steps(folder):
        listed = set(stores.readable_names(other))
        extra = sorted(name for name in listed - names if file_names.family(name) in families)
        if extra and all(
            _layout(path) == _layout(os.path.join(other, os.path.basename(path))) for path in paths
        ):
            missing_parts.add(
                f"missing {counted(len(extra), 'file')} that {other} has beside the same slices: "
                f"{some_of(extra, 3)}",
                (name for file in extra for name in _layout(os.path.join(other, file))),
                unknown_tensors=True,
            )
            return True
    return False


def _at_nearby_steps(folder: str) -> Iterator[str]:
    """The same folder at the nearest other steps: `step_4/model` for `step_5/model`."""
    for step_folder in (folder, os.path.dirname(folder)):
        run, name = os.path.split(step_folder)
        if (step := file_names.stated_step(name)) is not None:
            series = file_names.series(name)
            others = [other for other in stores.readable_names(run) if file_names.series(other) == series]
            others.sort(key=lambda other: abs((file_names.stated_step(other) or 0) - step))
            for other in others[1 : 1 + _NEIGHBOUR_STEPS]:
                yield os.path.join(run, other) + folder.removeprefix(step_folder)


def _layout(path: str) -> dict[str, tuple[Shape, Shape | None]]:
    """The shape and offsets of each slice in a file. Empty if the file cannot be read."""
    with suppress(DumpError):
        if stores.is_file(path):
            file, slices = read_header(path, salvage=True)
            offsets = read_offsets(file) or {}
            return {piece.name: (piece.shape, offsets.get(piece.name)) for piece in slices}
    return {}


def _fits_ranks(tensor: Tensor, ranks: set[int]) -> bool:
    """Whether the tensor's number of slices fits the number of ranks. Slices of unequal shapes always pass.

    A DTensor is split over mesh dimensions, whose sizes divide the world size. This exposes a rank lost from an HSDP
    or 2-D mesh, and a missing one of the last rank's several files.
    """
    count, first = len(tensor.slices), tensor.slices[0].shape
    if (
        not max(ranks) % count
        or not len(ranks) % count
        or any(piece.shape != first for piece in tensor.slices)
    ):
        return True
    # torch.chunk gives fewer chunks than ranks for a short axis.
    return all(
        size == whole or size == -(-whole // max(ranks))
        for size, whole in zip(first, tensor.shape, strict=True)
    )
