"""Presents a pickled dump as a virtual safetensors file, for jobs such as `clip` that write a changed copy."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import replace

from gradtool.dumps.dump import Dump, Tensor
from gradtool.errors import DumpError
from gradtool.formats.header import Slice, build_header
from gradtool.names import shortened
from gradtool.storage.files import DerivedFile, copy_into


def as_safetensors(dump: Dump) -> Dump:
    refuse_unstorable(dump.path, dump.tensors)
    try:
        header, starts = build_header((tensor[:3] for tensor in dump.tensors), {"format": "pt"})
    except ValueError as error:
        raise DumpError(dump.path, str(error)) from None
    file = _RepackedFile(dump, header, starts)
    tensors: list[Tensor] = [Slice(*tensor[:3], file, starts[tensor.name]) for tensor in dump.tensors]
    return replace(dump, tensors=tensors, files=(file,), indexes=())


def refuse_unstorable(path: str, tensors: Sequence[Tensor]) -> None:
    """Raises if any tensor has a dtype that safetensors cannot store."""
    if tensor := next((tensor for tensor in tensors if tensor.dtype.kind == "opaque"), None):
        what = f"'{shortened(tensor.name)}' is {tensor.dtype.torch_name or tensor.dtype.name}"
        raise DumpError(path, f"{what}, which safetensors cannot hold; cast it and save again")


class _RepackedFile(DerivedFile):
    def __init__(self, dump: Dump, header: bytes, starts: dict[str, int]) -> None:
        super().__init__(dump.files[0], len(header) + sum(tensor.nbytes for tensor in dump.tensors))
        self.path, self.data_start, self._dump, self._header = dump.path, len(header), dump, header
        self._tensors = sorted(
            (tensor for tensor in dump.tensors if tensor.numel), key=lambda tensor: starts[tensor.name]
        )
        self._starts = [starts[tensor.name] for tensor in self._tensors]

    def read_some(self, offset: int, buffer: memoryview) -> int:
        if offset < len(self._header) or offset >= self.size:
            return copy_into(buffer, self._header, offset)
        at = bisect.bisect_right(self._starts, offset) - 1
        tensor, within = self._tensors[at], offset - self._starts[at]
        count, (piece,) = min(len(buffer), tensor.nbytes - within), tensor.slices
        piece.file.read_into(piece.start + within, buffer[:count])
        return count

    def verify(self) -> None:
        self._dump.verify()
