"""Opens a torch.distributed.checkpoint folder. Its metadata has the global shapes, so any missing slice is detected."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence

from gradtool.dumps.dump import Tensor
from gradtool.dumps.gather import as_one_slice
from gradtool.dumps.missing_parts import MissingParts
from gradtool.dumps.saved_state import SavedState, saved_state
from gradtool.dumps.tiling import GapError, TilingError, tiled
from gradtool.errors import DumpError
from gradtool.formats.distcp import (
    DistcpMetadata,
    Item,
    may_hold_tensors,
    read_metadata,
    read_object,
    read_slices,
)
from gradtool.formats.header import Shape, Slice
from gradtool.formats.pickled_tree import Value
from gradtool.formats.torch_save import refuse_expansion
from gradtool.inventory import file_names
from gradtool.names import counted, natural_key, some_of
from gradtool.storage import stores
from gradtool.storage.files import DumpFile
from gradtool.storage.stores import open_file

_WANTED_VALUES = ("betas", "step", "global_step")
_MAX_VALUES = 16
_BLOCK_BYTES = 8 << 20


def open_distributed(
    metadata: Sequence[DumpFile], missing_parts: MissingParts
) -> tuple[list[DumpFile], list[Tensor], SavedState]:
    """Returns the checkpoint's data files, its tensors and its state, given its `.metadata` files.

    With `use_collectives=False`, each rank saves its own metadata, and its own copy of every replicated tensor.
    """
    present = set(stores.names_in(os.path.dirname(metadata[0].path)))
    _check_ranks([os.path.basename(file.path) for file in metadata], present, missing_parts)
    reader = _Reader(missing_parts)
    for file in metadata:
        reader.add(read_metadata(file), present, _rank_of(os.path.basename(file.path)))
    tensors = []
    for name, shape in reader.shapes.items():
        try:
            if name not in missing_parts.tensors:
                if name not in reader.slices:
                    raise GapError(f"no file holds '{name}'")
                tensors.append(as_one_slice(tiled(list(reader.slices[name].values()), shape)))
        except GapError as error:
            missing_parts.add(str(error), [name])
        except TilingError as error:
            raise DumpError(metadata[0].path, str(error)) from None
    return reader.files, tensors, saved_state(reader.shapes, reader.values, objects=reader.objects)


def _rank_of(name: str) -> int | None:
    found = file_names.DISTCP_RANK_FILE.fullmatch(name)
    return int(found[1]) if found else None


def _check_ranks(metadata: list[str], present: set[str], missing_parts: MissingParts) -> None:
    if metadata == [file_names.DISTCP_METADATA]:
        return
    begun = {rank for name in present if (rank := _rank_of(name)) is not None}
    finished = set(map(_rank_of, metadata))
    if len(finished) <= max(begun):
        rank = next(rank for rank in range(len(finished) + 1) if rank not in finished)
        missing_parts.add(
            f"has no __{rank}.metadata: the save of that rank did not finish, or a copy lacks it"
        )


class _Reader:
    """Collects the slices and values that one or more `.metadata` files list."""

    def __init__(self, missing_parts: MissingParts) -> None:
        self.missing_parts = missing_parts
        self.files: list[DumpFile] = []
        self.shapes: dict[str, Shape] = {}
        self.slices: dict[str, dict[object, Slice]] = defaultdict(dict)  # by name, then by (offsets, shape)
        self.values: dict[str, Value] = {}
        self.objects: dict[str, str] = {}

    def add(self, metadata: DistcpMetadata, present: set[str], rank: int | None) -> None:
        missing = sorted(
            (path for path in metadata.items if os.path.basename(path) not in present), key=natural_key
        )
        if missing:
            names = some_of(list(map(os.path.basename, missing)), 3)
            lost = (item.name for path in missing for item in metadata.items[path] if item.has_elements)
            self.missing_parts.add(
                f"missing {counted(len(missing), 'file')} that its metadata names: {names}", lost
            )
        for name, shape in metadata.shapes.items():
            self.shapes.setdefault(name, shape)
        for path in sorted(metadata.items.keys() - missing, key=natural_key):
            self.files.append(file := open_file(path))
            file.data_end = file.size or 0
            items = self._complete_items(file, metadata.items[path])
            pieces = list(read_slices(file, [item for item in items if item.offsets is not None]))
            pieces += self._slices_in_objects(file, [item for item in items if item.offsets is None])
            refuse_expansion(file, sum(piece.stop - piece.start for piece in pieces))
            self._report_truncated(
                file, [piece for piece in pieces if piece.file is file and piece.stop > file.data_end]
            )
            for piece in pieces:
                if piece.name not in self.missing_parts.tensors:
                    self._place(piece, metadata.shapes.get(piece.name, piece.shape), rank)

    def _complete_items(self, file: DumpFile, items: list[Item]) -> list[Item]:
        self._report_truncated(file, [item for item in items if item.stop > file.data_end])
        return [item for item in items if item.stop <= file.data_end]

    def _report_truncated(self, file: DumpFile, cut: Sequence[Item | Slice]) -> None:
        if cut:
            missing = max(part.stop for part in cut) - file.data_end
            cause = f"{os.path.basename(file.path)} is cut short: {missing:,} bytes are missing"
            self.missing_parts.add(
                cause, (part.name for part in cut if part.offsets is not None and all(part.shape))
            )

    def _slices_in_objects(self, file: DumpFile, items: list[Item]) -> list[Slice]:
        wanted = [item for item in items if item.name.rpartition(".")[2] in _WANTED_VALUES][:_MAX_VALUES]
        pieces = []
        for item in items:
            if item in wanted or may_hold_tensors(file, item):
                slices, tree = read_object(file, item)
                pieces += slices
                self.values |= tree.values
                self.objects |= tree.objects
        return pieces

    def _place(self, piece: Slice, whole: Shape, rank: int | None) -> None:
        """Adds a slice of a tensor. Equal replicas count once; a replica that differs is listed as `rankN.NAME`."""
        name, place = piece.name, (piece.offsets, piece.shape)
        first = self.slices[name].get(place)
        if self.shapes.setdefault(name, whole) == whole and first is None:
            self.slices[name][place] = piece
        elif first is None or not _are_equal(first, piece):
            name = f"rank{rank or 0}.{name}"
            self.shapes[name] = piece.shape
            self.slices[name][place] = piece._replace(name=name, offsets=None)


def _are_equal(first: Slice, second: Slice) -> bool:
    nbytes = first.stop - first.start

    def block(piece: Slice, at: int) -> bytes:
        return piece.file.read(piece.start + at, min(_BLOCK_BYTES, nbytes - at))

    return first.dtype == second.dtype and all(
        block(first, at) == block(second, at) for at in range(0, nbytes, _BLOCK_BYTES)
    )
