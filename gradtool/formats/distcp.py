"""torch.distributed.checkpoint's own format: `.metadata` says where each slice lies in the `.distcp` files.

A slice there is a whole torch.save archive, unless all of a file's slices are saved as one safetensors file in it.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gradtool.errors import DumpError, UnreadableError
from gradtool.formats import limits
from gradtool.formats.archive import MEMBER_MARK
from gradtool.formats.header import Shape, Slice, parse_header
from gradtool.formats.pickled_tensors import View, sizes_in
from gradtool.formats.pickled_tree import UNNAMED, Tree
from gradtool.formats.pickles import Node, PickleError, read_pickle
from gradtool.formats.strict_json import JsonError
from gradtool.formats.torch_save import Saved, damage_reported, read_saved, slices_of
from gradtool.names import shortened
from gradtool.storage.files import DumpFile

_HEAD_BYTES = 1024  # of a slice's archive, within which its data usually begins
_SMALL_VALUE = 4096
_TENSOR_MARKS = re.compile(rb"Storage|numpy|_rebuild_")


class Item(NamedTuple):
    name: str
    offsets: Shape | None  # None for what is not a tensor
    shape: Shape
    start: int
    stop: int

    @property
    def is_filled(self) -> bool:
        """Whether it holds any of a tensor's values."""
        return self.offsets is not None and 0 not in self.shape


class Plan(NamedTuple):
    shapes: dict[str, Shape]  # of the whole tensors, in the order saved
    items: dict[str, list[Item]]  # by each file's path


def read_plan(file: DumpFile) -> Plan:
    with damage_reported(file.path):
        if (file.size or 0) > limits.DISTCP_BYTES:
            raise PickleError(f"is over the limit of {limits.DISTCP_BYTES:,} bytes")
        root, _ = read_pickle(file.read(0, file.size or 0))
        try:
            return _plan_in(root.fields(), os.path.dirname(file.path))
        except (AttributeError, KeyError, TypeError):
            raise PickleError("is damaged, or is not a distributed checkpoint's metadata") from None


def _plan_in(metadata: dict[str, Any], folder: str) -> Plan:
    plan, sizes = Plan({}, defaultdict(list)), dict[tuple[str, Shape], Shape]()
    chunks_left = limits.DISTCP_BYTES // 16  # one list of them can be named many times
    for name, node in metadata["state_dict_metadata"].fields().items():
        if "chunks" in (tensor := node.fields()):
            plan.shapes[name] = sizes_in(tensor["size"])
            if (chunks_left := chunks_left - len(tensor["chunks"])) < 0 or len(sizes) > len(
                metadata["storage_data"].items
            ):
                raise PickleError("lists more slices than it places")
            for chunk in map(Node.fields, tensor["chunks"]):
                sizes[name, sizes_in(chunk["offsets"])] = sizes_in(chunk["sizes"])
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
        start, length = sizes_in((place["offset"], place["length"]))
        offsets = sizes_in(index["offset"]) if name in plan.shapes else None
        shape = () if offsets is None else sizes[name, offsets]
        plan.items[paths[relative]].append(Item(name, offsets, shape, start, start + length))
    return plan


def read_slices(file: DumpFile, items: Sequence[Item]) -> Iterator[Slice]:
    """In the safetensors format every item starts where the header does, and so a slice may still be cut."""
    if (
        items
        and file.read(items[0].start, len(MEMBER_MARK)) != MEMBER_MARK
        and (found := _table(file, items[0].start))
    ):
        for item in items:
            if item.name not in found or found[item.name].shape != item.shape:
                raise _misplaced(file, item)
            yield found[item.name]._replace(offsets=item.offsets)
    else:
        yield from _archived_slices(file, items)


def _table(file: DumpFile, start: int) -> dict[str, Slice]:
    """The tensors of the safetensors file that begins there, if one does."""
    length = int.from_bytes(file.read(start, 8), "little")
    try:
        header = parse_header(file.read(start + 8, length) if length <= limits.HEADER_BYTES else b"")
    except JsonError:
        return {}
    slices, at = {}, start + 8 + length
    for name, (dtype, shape, nbytes) in zip(header.names, header.kinds, strict=True):
        slices[name] = Slice(name, dtype, shape, file, at)
        at += nbytes
    return slices


def _misplaced(file: DumpFile, item: Item) -> DumpError:
    cause = f"does not hold the slice of '{shortened(item.name)}' that the metadata places there"
    return DumpError(file.path, cause)


def _archived_slices(file: DumpFile, items: Sequence[Item]) -> Iterator[Slice]:
    """Slices of one shape have archives that begin alike, so most need no parsing."""
    # The bytes before the data, what they say, and where they were.
    known: dict[tuple[int, Shape], tuple[bytes, Saved, int]] = {}
    heads = file.read_many([(item.start, min(_HEAD_BYTES, item.stop - item.start)) for item in items])
    for item, head in zip(items, heads, strict=True):
        before, saved, start = known.get((item.stop - item.start, item.shape), (b"", None, 0))
        if saved is None or not before or not head.startswith(before):
            saved, start = read_saved(file, item.start, item.stop), item.start
            data = min(saved.starts.values(), default=item.stop) - start
            is_simple = data <= len(head) and len(saved.starts) == 1 and not saved.is_cut
            known[item.stop - start, item.shape] = head[:data] * is_simple, saved, start
        moved = saved._replace(starts={key: at - start + item.start for key, at in saved.starts.items()})
        tensor = saved.tree.tensors.get(UNNAMED)
        if saved.is_cut or not isinstance(tensor, View) or tensor.sizes != item.shape:
            raise _misplaced(file, item)
        yield slices_of(file, moved)[0]._replace(name=item.name, offsets=item.offsets)


def may_hold_tensors(file: DumpFile, item: Item) -> bool:
    """Of an entry that is no tensor itself. There can be thousands, and most are one number."""
    if item.stop - item.start > _SMALL_VALUE:
        return True
    data = bytearray(item.stop - item.start)
    file.read_into(item.start, memoryview(data))
    return _TENSOR_MARKS.search(data) is not None


def read_object(file: DumpFile, item: Item) -> tuple[list[Slice], Tree]:
    """The tensors, values and unread parts of an entry that is no tensor itself, named after it."""

    def named(key: str) -> str:
        return item.name if key == UNNAMED else f"{item.name}.{key}"

    try:
        saved = read_saved(file, item.start, item.stop)
    except UnreadableError:
        raise
    except DumpError as error:
        return [], Tree(objects={item.name: error.cause})
    values = {named(key): value for key, value in saved.tree.values.items()}
    objects = {named(key): kind for key, kind in saved.tree.objects.items()}
    objects |= {item.name: "cut short"} if saved.is_cut else {}
    slices = [piece._replace(name=named(piece.name)) for piece in slices_of(file, saved)]
    return slices, Tree(values=values, objects=objects)
