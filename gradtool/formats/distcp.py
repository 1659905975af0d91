"""Reads torch.distributed.checkpoint's format, where `.metadata` locates each slice in the `.distcp` files.

Each slice is a complete torch.save archive. With the safetensors option, a file's slices form one safetensors file.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gradtool.errors import DumpError, UnreadableError
from gradtool.formats import limits
from gradtool.formats.archive import MEMBER_MAGIC
from gradtool.formats.header import Shape, Slice, parse_header, slices_at
from gradtool.formats.pickled_tensors import View, decode_shape
from gradtool.formats.pickled_tree import UNNAMED, Tree
from gradtool.formats.pickles import Node, PickleError, read_pickle
from gradtool.formats.strict_json import JsonError
from gradtool.formats.torch_save import TorchSave, read_torch_save, reporting_damage, slices_of
from gradtool.names import shortened
from gradtool.storage.files import DumpFile

_HEAD_BYTES = 1024  # a slice's data usually begins within this many bytes of its archive's start
_SMALL_VALUE = 4096
_TENSOR_SIGNS = re.compile(rb"Storage|numpy|_rebuild_")


class Item(NamedTuple):
    """One entry of the metadata: a tensor's slice or a pickled object, and its byte range in a `.distcp` file."""

    name: str
    offsets: Shape | None  # None for a pickled object
    shape: Shape
    start: int
    stop: int

    @property
    def has_elements(self) -> bool:
        """Whether the item is a slice with at least one element."""
        return self.offsets is not None and 0 not in self.shape


class DistcpMetadata(NamedTuple):
    """The parsed `.metadata` file."""

    shapes: dict[str, Shape]  # of the whole tensors, in the order saved
    items: dict[str, list[Item]]  # by each file's path


def read_metadata(file: DumpFile) -> DistcpMetadata:
    with reporting_damage(file.path):
        if (file.size or 0) > limits.DISTCP_BYTES:
            raise PickleError(f"is over the limit of {limits.DISTCP_BYTES:,} bytes")
        root, _ = read_pickle(file.read(0, file.size or 0))
        try:
            return _parse_metadata(root.fields(), os.path.dirname(file.path))
        except (AttributeError, KeyError, TypeError):
            raise PickleError("is damaged, or is not a distributed checkpoint's metadata") from None


def _parse_metadata(metadata: dict[str, Any], folder: str) -> DistcpMetadata:
    parsed, sizes = DistcpMetadata({}, defaultdict(list)), dict[tuple[str, Shape], Shape]()
    chunks_left = limits.DISTCP_BYTES // 16  # a small pickle can refer to one long list many times
    for name, node in metadata["state_dict_metadata"].fields().items():
        if "chunks" in (tensor := node.fields()):
            parsed.shapes[name] = decode_shape(tensor["size"])
            if (chunks_left := chunks_left - len(tensor["chunks"])) < 0 or len(sizes) > len(
                metadata["storage_data"].items
            ):
                raise PickleError("is damaged: it lists slices that have no location")
            for chunk in map(Node.fields, tensor["chunks"]):
                sizes[name, decode_shape(chunk["offsets"])] = decode_shape(chunk["sizes"])
    paths: dict[str, str] = {}
    for key, value in metadata["storage_data"].pairs():
        index, place = key.fields(), value.fields()
        name, relative = "".join([index["fqn"]]), "".join([place["relative_path"]])
        if place.get("transform_descriptors"):
            raise PickleError("says that the slices are compressed, so they cannot be read in place")
        if relative not in paths:
            if (
                os.path.basename(relative) != relative
                or relative in ("", os.curdir, os.pardir)
                or "\0" in relative
            ):
                raise PickleError(f"names {shortened(relative)!r}, which is not in its folder")
            paths[relative] = os.path.join(folder, relative)
        start, length = decode_shape((place["offset"], place["length"]))
        offsets = decode_shape(index["offset"]) if name in parsed.shapes else None
        shape = () if offsets is None else sizes[name, offsets]
        parsed.items[paths[relative]].append(Item(name, offsets, shape, start, start + length))
    return parsed


def read_slices(file: DumpFile, items: Sequence[Item]) -> Iterator[Slice]:
    """Locates the items' data. In the safetensors layout, a slice may extend past a truncated file's end."""
    if (
        items
        and file.read(items[0].start, len(MEMBER_MAGIC)) != MEMBER_MAGIC
        and (found := _safetensors_slices(file, items[0].start))
    ):
        for item in items:
            if item.name not in found or found[item.name].shape != item.shape:
                raise _missing_slice_error(file, item)
            yield found[item.name]._replace(offsets=item.offsets)
    else:
        yield from _archived_slices(file, items)


def _safetensors_slices(file: DumpFile, start: int) -> dict[str, Slice]:
    """The tensors of the safetensors file that begins at `start`. Empty if there is none."""
    length = int.from_bytes(file.read(start, 8), "little")
    try:
        header = parse_header(file.read(start + 8, length) if length <= limits.HEADER_BYTES else b"")
    except JsonError:
        return {}
    return {piece.name: piece for piece in slices_at(file, header, start + 8 + length)}


def _missing_slice_error(file: DumpFile, item: Item) -> DumpError:
    cause = f"does not hold the slice of '{shortened(item.name)}' that .metadata lists for it"
    return DumpError(file.path, cause)


def _archived_slices(file: DumpFile, items: Sequence[Item]) -> Iterator[Slice]:
    """Locates slices saved as torch.save archives. Equal shapes have equal headers, so few need parsing."""
    # By archive size and shape: the bytes before the data, their parsed form, and the archive's offset.
    known: dict[tuple[int, Shape], tuple[bytes, TorchSave, int]] = {}
    heads = file.read_many([(item.start, min(_HEAD_BYTES, item.stop - item.start)) for item in items])
    for item, head in zip(items, heads, strict=True):
        before, saved, start = known.get((item.stop - item.start, item.shape), (b"", None, 0))
        if saved is None or not before or not head.startswith(before):
            saved, start = read_torch_save(file, item.start, item.stop), item.start
            data = min(saved.starts.values(), default=item.stop) - start
            is_simple = data <= len(head) and len(saved.starts) == 1 and not saved.is_cut
            known[item.stop - start, item.shape] = head[:data] * is_simple, saved, start
        moved = saved._replace(starts={key: at - start + item.start for key, at in saved.starts.items()})
        tensor = saved.tree.tensors.get(UNNAMED)
        if saved.is_cut or not isinstance(tensor, View) or tensor.sizes != item.shape:
            raise _missing_slice_error(file, item)
        yield slices_of(file, moved)[0]._replace(name=item.name, offsets=item.offsets)


def may_hold_tensors(file: DumpFile, item: Item) -> bool:
    """Whether a pickled object is worth parsing. There can be thousands, and most are a single number."""
    if item.stop - item.start > _SMALL_VALUE:
        return True
    data = bytearray(item.stop - item.start)
    file.read_into(item.start, memoryview(data))
    return _TENSOR_SIGNS.search(data) is not None


def read_object(file: DumpFile, item: Item) -> tuple[list[Slice], Tree]:
    """Parses a pickled object. Its tensors, values and unread parts get the item's name as a prefix."""

    def named(key: str) -> str:
        return item.name if key == UNNAMED else f"{item.name}.{key}"

    try:
        saved = read_torch_save(file, item.start, item.stop)
    except UnreadableError:
        raise
    except DumpError as error:
        return [], Tree(objects={item.name: error.cause})
    values = {named(key): value for key, value in saved.tree.values.items()}
    objects = {named(key): kind for key, kind in saved.tree.objects.items()}
    objects |= {item.name: "cut short"} if saved.is_cut else {}
    slices = [piece._replace(name=named(piece.name)) for piece in slices_of(file, saved)]
    return slices, Tree(values=values, objects=objects)
