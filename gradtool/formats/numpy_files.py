"""Reads tensors from npy and npz files, without unpickling anything."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

import numpy as np

from gradtool.dtypes import DTYPES
from gradtool.errors import DumpError
from gradtool.formats import limits
from gradtool.formats.new_file import NewTensor
from gradtool.formats.pickled_tree import UNNAMED, tree_of
from gradtool.formats.pickles import PickleError, read_pickle
from gradtool.names import shortened
from gradtool.storage.stores import open_stream
from gradtool.storage.urls import is_url

_NUMPY_TYPES = {dtype.torch_name: dtype for dtype in DTYPES.values()}


def read_numpy(path: str, location: str, kind: str) -> tuple[list[NewTensor], list[str]]:
    """Returns the file's tensors, and the names of its other entries. `path` is only for error messages."""
    members: dict[str, Callable[[], IO[bytes]]] = {UNNAMED + ".npy": partial(open_stream, location)}
    if kind == "npz":
        archive = zipfile.ZipFile(open_stream(location))
        members = {member: partial(archive.open, member) for member in archive.namelist()}

    def blocks(member: str) -> Iterator[memoryview]:
        with members[member]() as stream:
            is_mapped = kind == "npy" and not is_url(location)
            array = np.load(location, mmap_mode="r") if is_mapped else np.lib.format.read_array(stream)
        yield np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data

    tensors, skipped, unsupported = [], [], []
    for member, opened in members.items():
        name = member.removesuffix(".npy")
        if name == member:
            skipped.append(name)
            continue
        with opened() as stream:
            shape, dtype = _header(stream)
        if dtype.name in _NUMPY_TYPES:
            tensors.append(NewTensor(name, _NUMPY_TYPES[dtype.name], shape, partial(blocks, member)))
        elif dtype.kind in "fcV" or (dtype.kind == "O" and _may_hold_arrays(opened)):
            unsupported.append(f"'{shortened(name)}' is {dtype}")  # NumPy saves bfloat16 as raw bytes
        else:
            skipped.append(name)
    if unsupported:
        raise DumpError(
            path, f"{', '.join(unsupported)}, which safetensors cannot hold; cast it and save again"
        )
    return tensors, skipped


def _may_hold_arrays(opened: Callable[[], IO[bytes]]) -> bool:
    """Whether an object array, such as a dict passed to `np.savez`, has arrays inside its pickle."""
    with opened() as stream:
        _header(stream)
        try:
            tree = tree_of(read_pickle(pickle := stream.read(limits.PICKLE_BYTES))[0], len(pickle), {})
        except PickleError:
            return True
    return bool(tree.tensors or tree.objects)


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(stream)
    return shape, dtype
