"""Lists the tensors of a safetensors or torch.save file. The first bytes decide the format, not the file's name."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from gradtool.errors import DumpError
from gradtool.formats.header import Slice, read_open_header
from gradtool.formats.sniff import SNIFF_BYTES, convertible_kind, explain_wrong_format, may_be_torch_save
from gradtool.storage.files import DumpFile
from gradtool.storage.stores import open_file

if TYPE_CHECKING:
    from gradtool.formats.pickled_tree import Tree


class Contents(NamedTuple):
    file: DumpFile
    slices: list[Slice]
    tree: Tree | None = None  # only for a torch.save file
    is_cut: bool = False  # a truncated torch.save file; `slices` omits the lost tensors


def read_contents(path: str, *, seekable: bool = False, salvage: bool = False) -> Contents:
    file = open_file(path)
    prefix = file.read(0, 8)
    if not may_be_torch_save(prefix):
        return Contents(*read_open_header(file, prefix, seekable=seekable, salvage=salvage))
    start = prefix + file.read(len(prefix), SNIFF_BYTES - len(prefix))
    if convertible_kind(start) != "torch":
        raise DumpError(
            path, explain_wrong_format(start, path) or "is neither safetensors nor a torch.save file"
        )
    return torch_save_contents(file.seekable(start))


def torch_save_contents(file: DumpFile) -> Contents:
    from gradtool.formats.torch_save import read_torch_save, slices_of

    file.data_end = file.size or 0
    saved = read_torch_save(file, 0, file.data_end)
    return Contents(file, slices_of(file, saved), saved.tree, saved.is_cut)
