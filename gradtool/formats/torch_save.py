"""Reads torch.save files in place, without torch: the zip format, and the legacy stream of pickles."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from gradtool.errors import DumpError
from gradtool.formats import limits
from gradtool.formats.archive import MEMBER_MAGIC, Archive, ArchiveError
from gradtool.formats.header import Slice
from gradtool.formats.pickled_tensors import PickledTensor, Storage, View, decode_storage, views_of
from gradtool.formats.pickled_tree import Tree, tree_of
from gradtool.formats.pickles import Node, PickleError, TruncatedPickleError, read_pickle
from gradtool.storage.files import DerivedFile, DumpFile, copy_into

_PICKLE, _BYTE_ORDER, _STORAGES = "data.pkl", "byteorder", "data/"
_FIRST_READ = 1 << 18


class TorchSave(NamedTuple):
    """A parsed torch.save file."""

    tree: Tree
    starts: dict[str, int]  # the file offset of each complete storage, by its key
    big_endian: bool = False
    is_cut: bool = False


@contextmanager
def reporting_damage(path: str) -> Iterator[None]:
    """Converts a PickleError or an ArchiveError into a DumpError about `path`."""
    try:
        yield
    except PickleError as error:
        raise DumpError(path, f"its pickle {error}") from None
    except ArchiveError as error:
        raise DumpError(path, f"its zip archive {error}") from None


def read_torch_save(file: DumpFile, start: int, stop: int) -> TorchSave:
    """Parses the torch.save data at bytes `start` to `stop` of the file."""
    with reporting_damage(file.path):
        if file.read(start, len(MEMBER_MAGIC)) == MEMBER_MAGIC:
            return _read_archive(Archive(file, start, stop))
        return _read_legacy(file, start, stop)


@lru_cache(maxsize=4)  # the steps and checkpoints of a run often have the same pickle, byte for byte
def _parsed(pickle: bytes) -> tuple[Tree, dict[str, Storage]]:
    nodes: list[Node] = []
    root, _ = read_pickle(pickle, 0, nodes)
    storages = _storages_by_key(nodes)
    return tree_of(root, len(pickle), storages), storages


def _storages_by_key(nodes: list[Node]) -> dict[str, Storage]:
    return {storage.key: storage for node in nodes if (storage := decode_storage(node))}


def _read_archive(archive: Archive) -> TorchSave:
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
    starts = dict(zip(members, archive.data_offsets(list(members.values())), strict=True))
    return TorchSave(
        tree, starts, _BYTE_ORDER in archive.members and archive.read(_BYTE_ORDER) == b"big", archive.is_cut
    )


def _read_legacy(file: DumpFile, start: int, stop: int) -> TorchSave:
    """Parses the legacy format: three header pickles, the object, its storage keys, then each storage's data."""
    length = _FIRST_READ
    while True:
        data, at, nodes, pickles = file.read(start, min(length, stop - start)), 0, list[Node](), []
        try:
            for _ in range(5):
                value, at = read_pickle(data, at, nodes)
                pickles.append(value)
            break
        except TruncatedPickleError:
            if len(data) < length:
                raise PickleError("is cut short, so there is nothing to salvage") from None
            if length >= limits.PICKLE_BYTES:
                raise PickleError(f"is over the limit of {limits.PICKLE_BYTES:,} bytes") from None
            length = min(16 * length, limits.PICKLE_BYTES)
    storages, keys = _storages_by_key(nodes), pickles[4]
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
    return TorchSave(tree, starts, is_cut=position > stop)


def slices_of(file: DumpFile, saved: TorchSave) -> list[Slice]:
    """The tensors whose data is complete, in the order saved."""
    slices = [
        _slice(file, saved, name, tensor)
        for name, tensor in saved.tree.tensors.items()
        if all(view.storage.key in saved.starts for view in views_of(tensor))
    ]
    refuse_expansion(file, sum(piece.stop - piece.start for piece in slices))
    return slices


def refuse_expansion(file: DumpFile, nbytes: int) -> None:
    """Raises if `nbytes` of tensors is implausibly large for the file, as `expand`ed views can make it."""
    if nbytes > limits.EXPANDED_BYTES + limits.EXPANSION * (file.size or 0):
        raise DumpError(file.path, f"its views expand to {nbytes:,} bytes, which is over the limit")


class _ArrayData(DerivedFile):
    """The bytes of a NumPy array that is stored inside the pickle."""

    def __init__(self, file: DumpFile, data: bytes) -> None:
        super().__init__(file, len(data))
        self._data = data

    def read_some(self, offset: int, buffer: memoryview) -> int:
        return copy_into(buffer, self._data, offset)


def _slice(file: DumpFile, saved: TorchSave, name: str, tensor: PickledTensor) -> Slice:
    if isinstance(tensor, View):
        if tensor.storage.data is not None:
            file, saved = (
                _ArrayData(file, tensor.storage.data),
                TorchSave(saved.tree, {tensor.storage.key: 0}),
            )
        start = saved.starts[tensor.storage.key]
        if tensor.is_row_major and not (tensor.conjugated or tensor.negated or saved.big_endian):
            return Slice(name, tensor.dtype, tensor.shape, file, start + tensor.offset * tensor.item_bytes)
    from gradtool.formats.views import DecodedFile, StridedFile  # lazy, since it imports numpy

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
