"""torch.save files, read where they lie: the zip archive, and the stream of pickles that came before it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from gradtool.errors import DumpError
from gradtool.formats import limits
from gradtool.formats.archive import MEMBER_MARK, Archive, ArchiveError
from gradtool.formats.header import Slice
from gradtool.formats.pickled_tensors import Pickled, Storage, View, storage_in, views_of
from gradtool.formats.pickled_tree import Tree, tree_of
from gradtool.formats.pickles import CutPickle, Node, PickleError, read_pickle
from gradtool.storage.files import DerivedFile, DumpFile

_PICKLE, _BYTE_ORDER, _STORAGES = "data.pkl", "byteorder", "data/"
_FIRST_READ = 1 << 18


class Saved(NamedTuple):
    tree: Tree
    starts: dict[str, int]  # of each storage that is whole, in the file
    big_endian: bool = False
    is_cut: bool = False


@contextmanager
def damage_reported(path: str) -> Iterator[None]:
    try:
        yield
    except PickleError as error:
        raise DumpError(path, f"its pickle {error}") from None
    except ArchiveError as error:
        raise DumpError(path, f"its archive {error}") from None


def read_saved(file: DumpFile, start: int, stop: int) -> Saved:
    """What torch.save wrote from `start` to `stop`."""
    with damage_reported(file.path):
        if file.read(start, len(MEMBER_MARK)) == MEMBER_MARK:
            return _read_archive(Archive(file, start, stop))
        return _read_stream(file, start, stop)


@lru_cache(maxsize=4)  # the steps and checkpoints of a run often have the same pickle, byte for byte
def _parsed(pickle: bytes) -> tuple[Tree, dict[str, Storage]]:
    nodes: list[Node] = []
    root, _ = read_pickle(pickle, 0, nodes)
    storages = _by_key(nodes)
    return tree_of(root, len(pickle), storages), storages


def _by_key(nodes: list[Node]) -> dict[str, Storage]:
    return {storage.key: storage for node in nodes if (storage := storage_in(node))}


def _read_archive(archive: Archive) -> Saved:
    storages: dict[str, Storage] = {}

    def known_size(name: str) -> int | None:
        storage = storages.get(name.removeprefix(_STORAGES)) if name.startswith(_STORAGES) else None
        return storage.nbytes if storage else None

    for name in archive.recover(known_size) if archive.is_cut else ():
        if name == _PICKLE:
            storages = _parsed(archive.read(_PICKLE))[1]
    if _PICKLE not in archive.members:
        cut = "is cut short before the end of its list of tensors, so there is nothing to salvage"
        raise ArchiveError(cut if archive.is_cut else f"has no {_PICKLE}")
    tree, _ = _parsed(archive.read(_PICKLE))
    members = {}
    for key, _, nbytes, _ in (view.storage for tensor in tree.tensors.values() for view in views_of(tensor)):
        if (member := archive.members.get(_STORAGES + key)) is None and archive.is_cut:
            continue
        if member and member.compressed:
            raise ArchiveError("has been compressed, so it cannot be read in place; pack it with `zip -0`")
        if member is None or member.size < nbytes:
            raise ArchiveError("lacks some of a tensor's data")
        members[key] = member
    starts = dict(zip(members, archive.starts_of(list(members.values())), strict=True))
    return Saved(
        tree, starts, _BYTE_ORDER in archive.members and archive.read(_BYTE_ORDER) == b"big", archive.is_cut
    )


def _read_stream(file: DumpFile, start: int, stop: int) -> Saved:
    """Three pickles about the writer, the object, its storages' keys, and then each storage after its length."""
    length = _FIRST_READ
    while True:
        data, at, nodes, pickles = file.read(start, min(length, stop - start)), 0, list[Node](), []
        try:
            for _ in range(5):
                value, at = read_pickle(data, at, nodes)
                pickles.append(value)
            break
        except CutPickle:
            if len(data) < length:
                raise PickleError("is cut short, so there is nothing to salvage") from None
            if length >= limits.PICKLE_BYTES:
                raise PickleError(f"is over the limit of {limits.PICKLE_BYTES:,} bytes") from None
            length = min(16 * length, limits.PICKLE_BYTES)
    storages, keys = _by_key(nodes), pickles[4]
    tree = tree_of(pickles[3], at, storages)
    used = {view.storage for tensor in tree.tensors.values() for view in views_of(tensor)}
    if type(keys) is not list or not all(type(key) is str and key in storages for key in keys):
        raise PickleError("lists storages that it does not describe")
    if not {storage.key for storage in used} <= set(keys) or any(
        storage.nbytes > storages[storage.key].nbytes for storage in used
    ):
        raise PickleError("has a tensor with no storage")
    starts, position = {}, start + at
    for key in keys:
        position += 8 + storages[key].nbytes
        if position <= stop:
            starts[key] = position - storages[key].nbytes
    return Saved(tree, starts, is_cut=position > stop)


def slices_of(file: DumpFile, saved: Saved) -> list[Slice]:
    """The tensors whose data is whole, in the order saved."""
    slices = [
        _slice(file, saved, name, tensor)
        for name, tensor in saved.tree.tensors.items()
        if all(view.storage.key in saved.starts for view in views_of(tensor))
    ]
    refuse_expansion(file, sum(piece.stop - piece.start for piece in slices))
    return slices


def refuse_expansion(file: DumpFile, nbytes: int) -> None:
    if nbytes > limits.EXPANDED_BYTES + limits.EXPANSION * (file.size or 0):
        raise DumpError(file.path, f"its views expand to {nbytes:,} bytes, which is over the limit")


class _ArrayData(DerivedFile):
    def __init__(self, file: DumpFile, data: bytes) -> None:
        super().__init__(file, len(data))
        self._data = data

    def read_some(self, offset: int, buffer: memoryview) -> int:
        part = self._data[offset : offset + len(buffer)]
        buffer[: len(part)] = part
        return len(part)


def _slice(file: DumpFile, saved: Saved, name: str, tensor: Pickled) -> Slice:
    if isinstance(tensor, View):
        if tensor.storage.data is not None:
            file, saved = _ArrayData(file, tensor.storage.data), Saved(saved.tree, {tensor.storage.key: 0})
        start = saved.starts[tensor.storage.key]
        if tensor.is_row_major and not (tensor.conjugated or tensor.negated or saved.big_endian):
            return Slice(name, tensor.dtype, tensor.shape, file, start + tensor.offset * tensor.item_bytes)
    from gradtool.formats.views import DecodedFile, StridedFile  # and so numpy

    def read(view: View) -> bytearray:
        piece = _slice(file, saved, name, view)
        refuse_expansion(file, piece.stop - piece.start)
        data = bytearray(piece.stop - piece.start)
        if data:
            piece.file.read_into(piece.start, memoryview(data))
        return data

    if isinstance(tensor, View):
        return Slice(
            name, tensor.dtype, tensor.shape, StridedFile(file, start, tensor, big_endian=saved.big_endian), 0
        )
    return Slice(name, tensor.dtype, tensor.shape, DecodedFile(file, name, tensor, read), 0)
