"""Opens a Source: reads its headers and proves that they make one whole dump."""

from __future__ import annotations

import os
from collections.abc import Callable
from itertools import chain
from typing import TYPE_CHECKING, Any

from gradtool.dumps.discovery import holds_consolidated_slices
from gradtool.dumps.dump import Dump, Tensor
from gradtool.dumps.losses import Losses
from gradtool.dumps.numbering import check_numbering
from gradtool.dumps.saved_state import SavedState, saved_state, unread_listed
from gradtool.dumps.source import Source
from gradtool.dumps.tiling import GapError, TilingError, joined, tiled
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
    """`seekable` spools a pipe, for jobs that need two passes."""
    if source.error:
        raise source.error
    return _Assembly(source, notify, salvage, seekable).dump()


class _Assembly:
    def __init__(self, source: Source, notify: Notify, salvage: bool, seekable: bool) -> None:
        self.source, self.salvage, self.seekable = source, salvage, seekable
        self.notify: Notify = lambda text: notify(f"{source.path}: {text}")
        self.files: list[DumpFile] = []
        self.slices: list[Slice] = []
        self.records: list[Provenance] = []
        self.trees: list[Tree] = []
        self.losses = Losses(source.path, self.notify, salvage=salvage)
        self.sliced = False  # whether any file gives offsets
        # One file, asked for by name, is measured as it is even if it is a piece of something.
        self.alone = source.root is None and len(source.files) == 1 and not source.indexes

    def dump(self) -> Dump:
        refuse_interrupted_swap((*self.source.indexes, *self.source.files))
        indexes = [open_file(index) for index in self.source.indexes]
        state: SavedState | None
        if indexes and self.source.indexes[0].endswith(file_names.DISTCP_METADATA):
            from gradtool.dumps.distributed import open_distributed

            if len({os.path.dirname(index.path) for index in indexes}) > 1 or self.source.files:
                raise DumpError(
                    self.source.path, "a distributed checkpoint is whole, and cannot be joined to more"
                )
            self.files, tensors, state = open_distributed(indexes, self.losses)
        elif self.source.is_partitioned:
            from gradtool.dumps.zero import open_partitions

            self.files, tensors, state = open_partitions(self.source)
        else:
            tensors, state = self._of_files(), self._state()
        if state and state.objects:
            self.notify(f"not read: {unread_listed(state.objects, 3)}")
        if self.losses.partial:
            tensors = self._salvaged(tensors)
        orders = dict.fromkeys(record.order or () for record in self.records)  # each stage has its own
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
            step=self._agreed("step", state.step if state and named_step is None else named_step),
            rank=self._rank(named_rank),
            loss_scale=self._agreed("loss_scale", None),
            partial=self.losses.partial,
            lost=tuple(sorted(self.losses.tensors, key=natural_key)),
            fingerprint=fingerprint_as_opened([*indexes, *self.files]),
            state=state,
        )

    def _of_files(self) -> list[Tensor]:
        for index in self.source.indexes:
            self._add_index(index)
        for path in self.source.files:
            self._add_file(path)
        self._refuse_repeated_files()
        tensors = self._tensors()
        if not self.alone:
            check_numbering(self.source, self.records, self.losses, self.notify, sliced=self.sliced)
        return tensors

    def _state(self) -> SavedState | None:
        if not self.trees:
            return None
        shapes = {name: tensor.shape for tree in self.trees for name, tensor in tree.tensors.items()}
        objects = {name: kind for tree in self.trees for name, kind in tree.objects.items()}
        if not shapes and self.alone:
            advice = f" that can be read, only {unread_listed(objects, 3)}" if objects else ""
            raise DumpError(self.source.path, f"holds no tensors{advice}")
        if tied := [name for tree in self.trees for name in tree.tied]:
            self.notify(f"shared tensors count under each name, unless you --exclude these: {some_of(tied)}")
        values = {name: value for tree in self.trees for name, value in tree.values.items()}
        weights = {name for tree in self.trees for name in tree.weights}
        return saved_state(shapes, values, weights=weights, tied=tied, objects=objects)

    def _add_tree(self, contents: Contents, tree: Tree) -> None:
        self.trees.append(tree)
        lost = tree.tensors.keys() - {piece.name for piece in contents.slices}
        if contents.is_cut:
            where = (
                ""
                if self.alone or len(self.source.files) == 1
                else f"{os.path.basename(contents.file.path)} is "
            )
            self.losses.add(
                f"{where}cut short: it lacks its end, and {len(lost):,} of {counted(len(tree.tensors), 'tensor')}",
                lost,
            )

    def _salvaged(self, tensors: list[Tensor]) -> list[Tensor]:
        """A lost rank can take the far end of a split tensor and leave no gap, unless the shape was recorded."""
        lost = self.losses.tensors
        if self.losses.whole_file and self.sliced and not any(record.shapes for record in self.records):
            only_first = {file_names.writer_of(file.path) for file in self.files} <= {1}
            lost.update(tensor.name for tensor in tensors if only_first or len(tensor.slices) > 1)
        # A flat run leaves most tensors to one rank, so only the shapes tell of them.
        known = {name for record in self.records if record.boxes is not None for name in record.shapes or ()}
        lost.update(known - {tensor.name for tensor in tensors})
        whole = [tensor for tensor in tensors if tensor.name not in lost]
        if not whole:
            raise DumpError(
                self.source.path, "no tensor is known to be whole, so there is nothing to salvage"
            )
        names = some_of(sorted(lost, key=natural_key))
        self.notify(f"partial result; lost {names or 'tensors whose names are lost too'}")
        return whole

    def _add_index(self, path: str) -> None:
        index, first = read_index(path), (len(self.files), len(self.slices))
        missing = [shard for shard in index.shards if not stores.exists(shard)]
        if missing:
            self.losses.add(
                f"missing {counted(len(missing), 'shard')} that the index names: {some_of(missing, 3)}",
                (name for shard in missing for name in index.shards[shard]),
            )
        refuse_interrupted_swap(index.shards)
        for shard in sorted(index.shards.keys() - missing, key=natural_key):
            self._add_file(shard, index.shards[shard])
        stored = sum(piece.stop - piece.start for piece in self.slices[first[1] :])
        with_headers = sum(file.data_end for file in self.files[first[0] :])
        if index.total_size and not self.losses.partial and stored < index.total_size != with_headers:
            cause = (
                "only one rank's slices were saved (pass save_distributed=True)"
                if self.sliced
                else "some are lost"
            )
            self.losses.add(
                f"the index counts {index.total_size:,.0f} bytes but its tensors hold {stored:,}: {cause}"
            )
            if self.sliced:  # there is no telling which tensors were split
                self.losses.tensors.update(piece.name for piece in self.slices[first[1] :])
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
            self.losses.add(str(error), indexed or (), whole_file=True)
            return
        file, slices, tree, _ = contents
        if tree:
            self._add_tree(contents, tree)
        if indexed is not None:
            slices = self._indexed(path, slices, set(indexed) - self.losses.tensors)
        if file.size is not None and file.size < file.data_end:
            self.losses.add(
                f"{file.data_end - file.size:,} bytes are missing from {os.path.basename(path)}",
                (piece.name for piece in slices if piece.numel and piece.stop > file.size),
            )
        record, offsets = read_provenance(file), read_offsets(file)
        boxes = None
        if record.boxes is not None:
            boxes = [box for piece in slices for box in split_into_boxes(piece, record)]
        if self.alone and _is_piece(path, record, offsets is not None or boxes is not None):
            self.notify("this is one shard of a larger dump; give its folder to measure the whole")
            offsets = boxes = None
            record = Provenance(record.order, record.step, record.rank, None, record.loss_scale)
        elif self.alone and offsets is not None and record.world_size is None:
            self.notify("holds one rank's slices; if other ranks saved too, give their folder")
        if boxes is not None:
            self.sliced, slices = True, boxes
        elif offsets is not None:
            self.sliced = True
            slices = [piece._replace(offsets=offsets.get(piece.name)) for piece in slices]
        self.files.append(file)
        self.records.append(record)
        self.slices += slices

    def _indexed(self, path: str, slices: list[Slice], names: set[str]) -> list[Slice]:
        shard = os.path.basename(path)
        if stale := [piece.name for piece in slices if piece.name not in names]:
            self.notify(
                f"{shard} holds stale tensors that the index does not place there; not counted: {some_of(stale)}"
            )
        if absent := sorted(names - {piece.name for piece in slices}, key=natural_key):
            self.losses.add(f"{shard} lacks {some_of(absent)}, which the index places there", absent)
        return [piece for piece in slices if piece.name in names]

    def _refuse_repeated_files(self) -> None:
        seen: set[str] = set()
        given = set(self.source.files)
        for file in self.files:
            if file.disk_path:
                # In the Hugging Face cache, an index's shards with equal bytes are links to one file.
                where = file.location if file.path in given else os.path.abspath(file.path)
                if where in seen:
                    raise DumpError(file.path, "is given twice, and would be counted twice")
                seen.add(where)

    def _tensors(self) -> list[Tensor]:
        if len(self.files) == 1 and not self.sliced:
            return [piece for piece in self.slices if piece.name not in self.losses.tensors]
        shapes = {name: shape for record in self.records for name, shape in (record.shapes or {}).items()}
        by_name: dict[str, list[Slice]] = {}
        for piece in self.slices:
            by_name.setdefault(piece.name, []).append(piece)
        tensors, end_to_end, gaps = [], [], []
        for name, slices in by_name.items():
            if name in self.losses.tensors:
                continue
            try:
                if len(slices) == 1 or any(piece.offsets is not None for piece in slices):
                    tensors.append(tiled(slices, shapes.get(name)))
                elif self.source.joined:
                    tensors.append(joined(slices))
                    end_to_end.append(name)
                else:
                    raise TilingError(
                        f"'{shortened(name)}' is in both {slices[0].file.path} and {slices[1].file.path}; "
                        "if those are slices pass --shards, otherwise name the files one by one"
                    )
            except GapError as error:
                gaps.append(str(error))
                self.losses.tensors.add(name)
            except TilingError as error:
                raise DumpError(self.source.path, str(error)) from None
        if gaps:
            self.losses.add(f"{gaps[0]}, so a rank's file is lost or was never saved")
        if end_to_end:
            self.notify(f"repeated names are taken as slices and joined end to end: {some_of(end_to_end)}")
        return tensors

    def _rank(self, named: int | None) -> int | None:
        ranks = {record.rank for record in self.records}
        if self.sliced:
            teams = {record.ranks for record in self.records}
            return min(teams.pop() or (), default=None) if len(teams) == 1 else None
        if len(ranks) != 1:
            return None
        return named if None in ranks else ranks.pop()

    def _agreed(self, field: str, default: Any) -> Any:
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


def _is_piece(path: str, record: Provenance, has_offsets: bool) -> bool:
    part = file_names.part_of(path)
    by_rank = file_names.writer_of(path) is not None or (has_offsets and (record.world_size or 1) > 1)
    return by_rank or (part is not None and part[1] > 1)
