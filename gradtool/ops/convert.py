"""Converts torch.save files, distributed checkpoints and NumPy files to safetensors."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from gradtool.dumps.discovery import discover_one
from gradtool.dumps.dump import Tensor
from gradtool.dumps.opening import open_dump
from gradtool.dumps.repacked import refuse_unstorable
from gradtool.dumps.saved_state import describe_unread
from gradtool.errors import DumpError, GradtoolError, UsageError
from gradtool.execution.listener import Listener
from gradtool.formats.contents import torch_save_contents
from gradtool.formats.header import read_header
from gradtool.formats.new_file import NewTensor, write_tensors
from gradtool.formats.sniff import SNIFF_BYTES, convertible_kind
from gradtool.inventory import file_names
from gradtool.names import counted, shortened, some_of
from gradtool.storage import stores
from gradtool.storage.files import DumpFile
from gradtool.storage.stores import open_file
from gradtool.storage.writer import refuse_existing

_BLOCK_BYTES = 8 << 20


class _Contents(NamedTuple):
    tensors: list[NewTensor]
    skipped: Sequence[str]  # the names of the items that are not tensors
    tied: Sequence[str]
    files: Sequence[DumpFile]

    def verify(self) -> None:
        """Raises if an input file changed while it was read."""
        for file in self.files:
            file.verify()


def convert(path: str, output: str, listener: Listener, *, force: bool) -> list[NewTensor]:
    """Writes the input's tensors to one safetensors file, and returns them. No code in the input is run."""
    if not force:
        _refuse_overwriting_input(output, [path])
        refuse_existing(output)
    is_sharded = stores.is_folder(path) or path.endswith((".index.json", file_names.DISTCP_METADATA))
    try:
        contents = _read_sharded(path) if is_sharded else _read_file(open_file(path).seekable())
        _refuse_overwriting_input(output, [path, *(file.path for file in contents.files)])
        if not contents.tensors:
            raise DumpError(
                path, "holds no tensors" + (f", only {some_of(contents.skipped)}" if contents.skipped else "")
            )
        write_tensors(
            output, contents.tensors, {"format": "pt"}, overwrite=force, before_commit=contents.verify
        )
    except (GradtoolError, BrokenPipeError):
        raise
    except Exception as error:  # NumPy and zipfile raise many kinds for a damaged file
        cause = shortened(str(error).strip().partition("\n")[0] or type(error).__name__)
        raise DumpError(path, f"cannot be converted: {cause}") from error
    if contents.skipped:
        what = counted(len(contents.skipped), "item")
        listener.notify(f"{path}: skipped {what} with no tensor: {some_of(contents.skipped)}")
    if contents.tied:
        listener.notify(
            f"{path}: tied tensors are stored once for each name, so --exclude these from a norm: "
            f"{some_of(contents.tied)}"
        )
    return contents.tensors


def _refuse_overwriting_input(output: str, inputs: Sequence[str]) -> None:
    if os.path.isfile(output) and any(
        os.path.isfile(path) and os.path.samefile(path, output) for path in inputs
    ):
        raise UsageError(
            f"-o {output} is the input, and converting keeps only its tensors; name another file"
        )


def _read_file(file: DumpFile) -> _Contents:
    kind = convertible_kind(file.read(0, SNIFF_BYTES))
    if kind is None:
        if not stores.is_file(file.path):
            raise DumpError(file.path, "is not a torch.save or NumPy file")
        read_header(file.path)  # raises an error that says what the file is, unless it is safetensors
        raise DumpError(file.path, "is safetensors already")
    if kind != "torch":
        from gradtool.formats.numpy_files import read_numpy

        return _Contents(*read_numpy(file.path, file.location, kind), (), [file])
    _, slices, tree, is_cut = torch_save_contents(file)
    if is_cut or tree is None:
        raise DumpError(
            file.path,
            "cannot be converted: it is cut short; `gradtool combine --salvage --scale 1` keeps the intact tensors",
        )
    _refuse_unread(file.path, tree.objects)
    return _Contents(_new_tensors(file.path, slices), [*tree.values], tree.tied, [file])


def _read_sharded(path: str) -> _Contents:
    dump = open_dump(discover_one(path), lambda _: None)
    if dump.state is None:
        raise DumpError(path, "is safetensors already")
    _refuse_unread(path, dump.state.objects)
    return _Contents(
        _new_tensors(path, dump.tensors), [*dump.state.values], sorted(dump.state.tied), dump.files
    )


def _refuse_unread(path: str, objects: Mapping[str, str]) -> None:
    """Raises if the input has pickled objects whose tensors cannot be read, and would be lost."""
    if objects:
        raise DumpError(
            path,
            f"cannot be converted without losing {describe_unread(objects, len(objects))}; "
            "`gradtool combine FILE --scale 1 -o OUT` keeps the rest",
        )


def _new_tensors(path: str, tensors: Sequence[Tensor]) -> list[NewTensor]:
    refuse_unstorable(path, tensors)
    return [NewTensor(*tensor[:3], partial(_blocks, tensor)) for tensor in tensors]


def _blocks(tensor: Tensor) -> Iterator[memoryview]:
    (piece,) = tensor.slices
    for at in range(0, tensor.nbytes, _BLOCK_BYTES):
        block = memoryview(bytearray(min(_BLOCK_BYTES, tensor.nbytes - at)))
        piece.file.read_into(piece.start + at, block)
        yield block
