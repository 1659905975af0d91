"""Plans and loads the chunks of one dump. A chunk is contiguous bytes of one file and dtype, read in one call."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from gradtool.dtypes import DType
from gradtool.dumps.dump import Tensor
from gradtool.engines.base import Bytes, Engine
from gradtool.execution.chunks import Chunk, plan_chunks
from gradtool.formats.header import Slice
from gradtool.storage.files import DumpFile


def stored_order(tensors: Iterable[Tensor]) -> tuple[list[Slice], Sequence[int]]:
    """The non-empty slices, sorted by file and offset, and the index of each slice's tensor."""
    by_file: dict[DumpFile, tuple[list[Slice], array[int]]] = defaultdict(lambda: ([], array("I")))
    for number, tensor in enumerate(tensors):
        for piece in tensor.slices:
            if 0 not in piece.shape:
                slices, numbers = by_file[piece.file]
                slices.append(piece)
                numbers.append(number)
    all_slices: list[Slice] = []
    all_numbers = array("I")
    for file in sorted(by_file, key=lambda file: file.path):
        slices, numbers = by_file.pop(file)
        order = sorted(range(len(slices)), key=[piece.start for piece in slices].__getitem__)
        all_slices += map(slices.__getitem__, order)
        all_numbers.extend(map(numbers.__getitem__, order))
    return all_slices, all_numbers


def stored_chunks(slices: Iterable[Slice], most_elements: Callable[[DType], int]) -> Iterator[Chunk[Slice]]:
    def owners() -> Iterator[tuple[Slice, int, tuple[DType], bool]]:
        file, end = None, 0
        for piece in slices:
            numel, dtype = piece.numel, piece.dtype
            yield piece, numel, (dtype,), piece.start == end and piece.file is file
            file, end = piece.file, piece.start + numel * dtype.bits // 8

    return plan_chunks(owners(), most_elements)


def position_of(chunk: Chunk[Slice]) -> tuple[DumpFile, int]:
    """The file and offset of the chunk's first byte."""
    first = chunk.owners[0]
    return first.file.locate_range(first.start + chunk.dtype.nbytes(chunk.starts[0]), chunk.nbytes)


def load(engine: Engine, chunk: Chunk[Slice]) -> Bytes:
    """Reads the chunk, and moves it to the engine's device."""
    (file, offset), buffer = position_of(chunk), engine.buffer(chunk.nbytes)
    file.read_into(offset, buffer)
    return engine.upload(buffer)
