"""Opens a Source: reads its headers, and checks that its files make one complete dump."""

from __future__ import annotations

import os
from collections.abc import Callable
from itertools import chain
from typing import TYPE_CHECKING, Any

from gradtool.dumps.discovery import holds_consolidated_slices
from gradtool.dumps.dump import Dump, Tensor
from gradtool.dumps.last_rank import check_last_rank
from gradtool.dumps.missing_parts import MissingParts
from gradtool.dumps.numbering import check_numbering
from gradtool.dumps.saved_state import SavedState, describe_unread, saved_state
from gradtool.dumps.source import Source
from gradtool.dumps.tiling import GapError, TilingError, concatenated, tiled
from gradtool.errors import DumpError
from gradtool.formats.contents import Contents, read_contents
from gradtool.formats.header import Slice
from gradtool.formats.hf_index import read_index
from gradtool.formats.provenance import Provenance, read_offsets, read_provenance, split_into_boxes
from gradtool.inventory import file_names
from gradtool.names import counted, natural_key, shortened, some_of
from gradtool.storage import stores
from gradtool.storage.files import DumpFile
from gradtool.storage.freshness import fingerprint_as_opened
from gradtool.storage.stores import open_file
from gradtool.storage.swap import refuse_interrupted_swap

if TYPE_CHECKING:
    from gradtool.formats.pickled_tree import Tree

Notify = Callable[[str], None]


def open_dump(source: Source, notify: Notify, *, salvage: bool = False, seekable: bool = False) -> Dump:
    """Opens a dump. With `seekable`, a pipe is copied to a temporary file, for jobs that read it twice."""
    if source.error:
        raise source.error
    return _Assembly(source, notify, salvage, seekable).dump()


class _Assembly:
    """Collects a Source's files and slices, and builds the Dump from them."""

    def __init__(self, source: Source, notify: Notify, salvage: bool, seekable: bool) -> None:
        self.source, self.salvage, self.seekable = source, salvage, seekable
        self.notify: Notify = lambda text: notify(f"{source.path}: {text}")
        self.files: list[DumpFile] = []
        self.slices: list[Slice] = []
        self.records: list[Provenance] = []
        self.trees: list[Tree] = []
        self.missing_parts = MissingParts(source.path, self.notify, salvage=salvage)
        self.sliced = False  # whether any file gives offsets
        # A single file given by name is measured as it is, even if it is one shard of a larger dump.
        self.is_single_file = source.root is None and len(source.files) == 1 and not source.indexes

    def dump(self) -> Dump:
        refuse_interrupted_swap((*self.source.indexes, *self.source.files))
        indexes = [open_file(index) for index in self.source.indexes]
        state: SavedState | None
        if indexes and self.source.indexes[0].endswith(file_names.DISTCP_METADATA):
            from gradtool.dumps.distributed import open_distributed

            if len({os.path.dirname(index.path) for index in indexes}) > 1 or self.source.files:
                raise DumpError(
                    self.source.path,
                    "a distributed checkpoint is complete by itself, and cannot be joined to other files",
                )
            self.files, tensors, state = open_distributed(indexes, self.missing_parts)
        elif self.source.is_partitioned:
            from gradtool.dumps.zero import open_partitions

            self.files, tensors, state = open_partitions(self.source)
        else:
            tensors, state = self._tensors_from_files(), self._state()
        if state and state.objects:
            self.notify(f"not read: {describe_unread(state.objects, 3)}")
        if self.missing_parts.partial:
            tensors = self._salvaged(tensors)
        orders = dict.fromkeys(record.order or () for record in self.records)  # one order per pipeline stage
        position = {name: at for at, name in enumerate(dict.fromkeys(chain.from_iterable(orders)))}
        tensors.sort(key=lambda tensor: natural_key(tensor.name))
        if position:
            tensors.sort(key=lambda tensor: position.get(tensor.name, len(position)))
        named_step, named_rank = self.source.named_step_and_rank()
        return Dump(
            self.source.path,
            tensors,
            tuple(self.files),
            self.source.indexes,
            ordered=bool(position),
            step=self._common_value("step", state.step if state and named_step is None else named_step),
            rank=self._rank(named_rank),
            loss_scale=self._common_value("loss_scale", None),
            partial=self.missing_parts.partial,
            lost=tuple(sorted(self.missing_parts.tensors, key=natural_key)),
            fingerprint=fingerprint_as_opened([*indexes, *self.files]),
            state=state,
        )

    def _tensors_from_files(self) -> list[Tensor]:
        for index in self.source.indexes:
            self._add_index(index)
        for path in self.source.files:
            self._add_file(path)
        self._refuse_repeated_files()
        tensors = self._tensors()
        if not self.is_single_file:
            check_numbering(self.source, self.records, self.missing_parts, self.notify, sliced=self.sliced)
            check_last_rank(self.source, tensors, self.missing_parts, self.notify)
        return tensors

    def _state(self) -> SavedState | None:
        if not self.trees:
            return None
        shapes = {name: tensor.shape for tree in self.trees for name, tensor in tree.tensors.items()}
        objects = {name: kind for tree in self.trees for name, kind in tree.objects.items()}
        if not shapes and self.is_single_file:
            advice = f" that can be read, only {describe_unread(objects, 3)}" if objects else ""
            raise DumpError(self.source.path, f"holds no tensors{advice}")
        if tied := [name for tree in self.trees for name in tree.tied]:
            self.notify(
                f"shared tensors are counted under each of their names; to count them once, --exclude {some_of(tied)}"
            )
        values = {name: value for tree in self.trees for name, value in tree.values.items()}
        weights = {name for tree in self.trees for name in tree.weights}
        return saved_state(shapes, values, weights=weights, tied=tied, objects=objects)

    def _add_tree(self, contents: Contents, tree: Tree) -> None:
        self.trees.append(tree)
        lost = tree.tensors.keys() - {piece.name for piece in contents.slices}
        if contents.is_cut:
            where = (
                ""
                if self.is_single_file or len(self.source.files) == 1
                else f"{os.path.basename(contents.file.path)} is "
            )
            self.missing_parts.add(
                f"{where}cut short, losing {len(lost):,} of {counted(len(tree.tensors), 'tensor')}",
                lost,
            )

    def _salvaged(self, tensors: list[Tensor]) -> list[Tensor]:
        """The tensors that are known to be complete.

        A missing rank can take the end of a split tensor without leaving a gap. So unless the global shapes were
        recorded, no split tensor is trusted once a file is missing.
        """
        lost = self.missing_parts.tensors
        if (
            self.missing_parts.unknown_tensors
            and self.sliced
            and not any(record.shapes for record in self.records)
        ):
            only_first = {file_names.writer_of(file.path) for file in self.files} <= {1}
            lost.update(tensor.name for tensor in tensors if only_first or len(tensor.slices) > 1)
        # With flat shards, most tensors are on a single rank, so only the recorded shapes name the missing ones.
        known = {name for record in self.records if record.boxes is not None for name in record.shapes or ()}
        lost.update(known - {tensor.name for tensor in tensors})
        whole = [tensor for tensor in tensors if tensor.name not in lost]
        if not whole:
            raise DumpError(
                self.source.path, "no tensor is known to be intact, so there is nothing to salvage"
            )
        names = some_of(sorted(lost, key=natural_key))
        self.notify(f"partial result; lost {names or 'some tensors, whose names are unknown'}")
        return whole

    def _add_index(self, path: str) -> None:
        index, first = read_index(path), (len(self.files), len(self.slices))
        missing = [shard for shard in index.shards if not stores.exists(shard)]
        if missing:
            self.missing_parts.add(
                f"missing {counted(len(missing), 'shard')} that the index names: {some_of(missing, 3)}",
                (name for shard in missing for name in index.shards[shard]),
            )
        refuse_interrupted_swap(index.shards)
        for shard in sorted(index.shards.keys() - missing, key=natural_key):
            self._add_file(shard, index.shards[shard])
        stored = sum(piece.stop - piece.start for piece in self.slices[first[1] :])
        with_headers = sum(file.data_end for file in self.files[first[0] :])
        if index.total_size and not self.missing_parts.partial and stored < index.total_size != with_headers:
            cause = (
                "only one rank's slices were saved (pass save_distributed=True)"
                if self.sliced
                else "some tensors are missing"
            )
            self.missing_parts.add(
                f"the index counts {index.total_size:,.0f} bytes but its tensors hold {stored:,}: {cause}"
            )
            if self.sliced:  # any of the tensors may have been split
                self.missing_parts.tensors.update(piece.name for piece in self.slices[first[1] :])
        if (
            self.source.path != path
            and not self.source.joined
            and not self.source.is_among_all
            and file_names.stated_step(path) is None
        ):
            self._note_unindexed(os.path.dirname(path), set(index.shards))

    def _note_unindexed(self, folder: str, shards: set[str]) -> None:
        beside = (os.path.join(folder, name) for name in stores.names_in(folder) if not name.startswith("."))
        others = set(beside) - shards - set(map(os.path.dirname, shards))
        if unused := sorted(filter(_holds_tensors, others), key=natural_key):
            self.notify(f"not in the index, so not counted: {some_of(unused, 3)}")

    def _add_file(self, path: str, indexed: list[str] | None = None) -> None:
        try:
            contents = read_contents(path, seekable=self.seekable, salvage=self.salvage)
        except DumpError as error:
            if not self.salvage or (indexed is None and len(self.source.files) == 1):
                raise
            self.missing_parts.add(str(error), indexed or (), unknown_tensors=True)
            return
        file, slices, tree, _ = contents
        if tree:
            self._add_tree(contents, tree)
        if indexed is not None:
            slices = self._keep_indexed(path, slices, set(indexed) - self.missing_parts.tensors)
        if file.size is not None and file.size < file.data_end:
            self.missing_parts.add(
                f"{file.data_end - file.size:,} bytes are missing from {os.path.basename(path)}",
                (piece.name for piece in slices if piece.numel and piece.stop > file.size),
            )
        record, offsets = read_provenance(file), read_offsets(file)
        boxes = None
        if record.boxes is not None:
            boxes = [box for piece in slices for box in split_into_boxes(piece, record)]
        if self.is_single_file and _is_shard(path, record, offsets is not None or boxes is not None):
            self.notify("this is one shard of a larger dump; give its folder to measure the whole")
            offsets = boxes = None
            record = Provenance(record.order, record.step, record.rank, None, record.loss_scale)
        elif self.is_single_file and offsets is not None and record.world_size is None:
            self.notify("holds one rank's slices; if other ranks saved too, give their folder")
        if boxes is not None:
            self.sliced, slices = True, boxes
        elif offsets is not None:
            self.sliced = True
            slices = [piece._replace(offsets=offsets.get(piece.name)) for piece in slices]
        self.files.append(file)
        self.records.append(record)
        self.slices += slices

    def _keep_indexed(self, path: str, slices: list[Slice], names: set[str]) -> list[Slice]:
        shard = os.path.basename(path)
        if stale := [piece.name for piece in slices if piece.name not in names]:
            self.notify(
                f"{shard} holds stale tensors that the index does not list for it; not counted: {some_of(stale)}"
            )
        if absent := sorted(names - {piece.name for piece in slices}, key=natural_key):
            self.missing_parts.add(f"{shard} lacks {some_of(absent)}, which the index lists for it", absent)
        return [piece for piece in slices if piece.name in names]

    def _refuse_repeated_files(self) -> None:
        seen: set[str] = set()
        given = set(self.source.files)
        for file in self.files:
            if file.disk_path:
                # In the Hugging Face cache, an index's identical shards are links to one file.
                where = file.location if file.path in given else os.path.abspath(file.path)
                if where in seen:
                    raise DumpError(file.path, "is given twice, and would be counted twice")
                seen.add(where)

    def _tensors(self) -> list[Tensor]:
        if len(self.files) == 1 and not self.sliced:
            return [piece for piece in self.slices if piece.name not in self.missing_parts.tensors]
        shapes = {name: shape for record in self.records for name, shape in (record.shapes or {}).items()}
        by_name: dict[str, list[Slice]] = {}
        for piece in self.slices:
            by_name.setdefault(piece.name, []).append(piece)
        tensors, concatenated_names, gaps = [], [], []
        for name, slices in by_name.items():
            if name in self.missing_parts.tensors:
                continue
            try:
                if len(slices) == 1 or any(piece.offsets is not None for piece in slices):
                    tensors.append(tiled(slices, shapes.get(name)))
                elif self.source.joined:
                    tensors.append(concatenated(slices))
                    concatenated_names.append(name)
                else:
                    raise TilingError(
                        f"'{shortened(name)}' is in both {slices[0].file.path} and {slices[1].file.path}; "
                        "if those are slices pass --shards, otherwise name the files one by one"
                    )
            except GapError as error:
                gaps.append(str(error))
                self.missing_parts.tensors.add(name)
            except TilingError as error:
                raise DumpError(self.source.path, str(error)) from None
        if gaps:
            self.missing_parts.add(f"{gaps[0]}, so a rank's file is lost or was never saved")
        if concatenated_names:
            self.notify(
                f"repeated names are treated as slices and concatenated: {some_of(concatenated_names)}"
            )
        return tensors

    def _rank(self, named: int | None) -> int | None:
        """The rank whose gradients these are, or a pipeline stage's first rank. None if they are the whole job's."""
        ranks = {record.rank for record in self.records}
        if self.sliced:
            rank_groups = {record.ranks for record in self.records}
            return min(rank_groups.pop() or (), default=None) if len(rank_groups) == 1 else None
        if len(ranks) != 1:
            return None
        return named if None in ranks else ranks.pop()

    def _common_value(self, field: str, default: Any) -> Any:
        """The value of a Provenance field, which must be the same in every file that records it."""
        values = {getattr(record, field) for record in self.records} - {None}
        if len(values) > 1:
            what = field.replace("_", " ")
            raise DumpError(
                self.source.path,
                f"its files differ in {what} ({some_of(sorted(values))}), so they are not one dump",
            )
        return values.pop() if values else default


def _holds_tensors(path: str) -> bool:
    if path.endswith(file_names.SUFFIX):
        return True
    inside = stores.readable_names(path) if stores.is_folder(path) else []
    return any(name.endswith(file_names.SUFFIX) for name in inside) and not holds_consolidated_slices(path)


def _is_shard(path: str, record: Provenance, has_offsets: bool) -> bool:
    """Whether the file's name or metadata marks it as one shard of several."""
    part = file_names.part_of(path)
    by_rank = file_names.writer_of(path) is not None or (has_offsets and (record.world_size or 1) > 1)
    return by_rank or (part is not None and part[1] > 1)
