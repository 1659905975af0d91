"""Reads a range of a tensor's elements in row-major order, however the tensor is sliced."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradtool.dumps.dump import Tensor
from gradtool.errors import DumpError
from gradtool.formats.header import Shape, Slice
from gradtool.names import shortened
from gradtool.storage.files import DerivedFile, DumpFile


def read_elements(tensor: Tensor, start: int, buffer: memoryview) -> None:
    """Fills the buffer with the stored bytes of the elements from `start` on."""
    if len(tensor.slices) == 1:
        (piece,) = tensor.slices
        piece.file.read_into(piece.start + tensor.dtype.nbytes(start), buffer)
        return
    _read_bytes(tensor, tensor.slices, tensor.dtype.nbytes(start), buffer)


def as_one_slice(tensor: Tensor) -> Tensor:
    """Presents a sliced tensor as one Slice of a virtual file, so that no result depends on the sharding."""
    if len(tensor.slices) == 1:
        return Slice(*tensor[:3], tensor.slices[0].file, tensor.slices[0].start)
    return Slice(*tensor[:3], _GatheredFile(tensor), 0)


def saved_slices(tensor: Tensor) -> Sequence[Slice]:
    """The slices as they were saved. Undoes `as_one_slice`."""
    file = tensor.slices[0].file
    return file._tensor.slices if isinstance(file, _GatheredFile) else tensor.slices


class _GatheredFile(DerivedFile):
    """A sliced tensor as a virtual file, in row-major order."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.slices[0].file, tensor.nbytes)
        self._tensor, row = tensor, tensor.dtype.nbytes(math.prod(tensor.shape[1:]))
        first_rows = [(piece.offsets or (0,))[0] for piece in tensor.slices]
        # The byte range that each slice's rows cover, so that a read can skip most slices.
        self._extents = [
            (first * row, (first + piece.shape[0]) * row, piece)
            for first, piece in zip(first_rows, tensor.slices, strict=True)
        ]

    def locate_range(self, offset: int, count: int) -> tuple[DumpFile, int]:
        for start, stop, piece in self._extents:
            if start <= offset and offset + count <= stop and piece.shape[1:] == self._tensor.shape[1:]:
                return piece.file, piece.start + offset - start
        return self, offset

    def read_some(self, offset: int, buffer: memoryview) -> int:
        buffer = buffer[: max(self.size - offset, 0)]
        near = [
            piece for start, stop, piece in self._extents if start < offset + len(buffer) and offset < stop
        ]
        _read_bytes(self._tensor, near, offset, buffer)
        return len(buffer)


def _read_bytes(tensor: Tensor, slices: Sequence[Slice], first: int, buffer: memoryview) -> None:
    # Works in bytes: the last axis of each shape is scaled by the element size.
    whole = _in_bytes(tensor, tensor.shape)
    row = math.prod(whole[1:])
    for piece in slices:
        if not piece.numel:
            continue
        offsets, shape = _in_bytes(tensor, piece.offsets or (0,) * len(whole)), _in_bytes(tensor, piece.shape)
        # A slice is row-major too, so its share of a contiguous range is contiguous in its own bytes.
        begin, end = (_count_before(at, whole, offsets, shape) for at in (first, first + len(buffer)))
        if begin == end:
            continue
        if shape[1:] == whole[1:]:
            at = offsets[0] * row + begin - first
            piece.file.read_into(piece.start + begin, buffer[at : at + end - begin])
            continue
        stored = memoryview(bytearray(end - begin))
        piece.file.read_into(piece.start + begin, stored)
        _scatter(stored, begin, buffer, first, whole, offsets, shape)


def _in_bytes(tensor: Tensor, shape: Shape) -> Shape:
    if not shape:
        return (tensor.dtype.nbytes(1),)
    if shape[-1] * tensor.dtype.bits % 8:
        path = tensor.slices[0].file.path
        raise DumpError(path, f"'{shortened(tensor.name)}' is sliced within a byte, so it cannot be joined")
    return (*shape[:-1], tensor.dtype.nbytes(shape[-1]))


def _count_before(position: int, whole: Shape, offsets: Shape, shape: Shape) -> int:
    """The number of the slice's bytes that come before this flat position in the whole tensor."""
    count = 0
    for axis in range(len(whole)):
        index, position = divmod(position, math.prod(whole[axis + 1 :]))
        index -= offsets[axis]
        count += max(0, min(index, shape[axis])) * math.prod(shape[axis + 1 :])
        if not 0 <= index < shape[axis]:
            break
    return count


def _scatter(
    stored: memoryview, begin: int, buffer: memoryview, first: int, whole: Shape, offsets: Shape, shape: Shape
) -> None:
    """Copies a slice's bytes into the buffer, one run at a time. A run is contiguous in the whole tensor too."""
    import numpy as np

    split = max(axis for axis in range(len(whole)) if shape[axis] != whole[axis])
    run = math.prod(shape[split:])
    runs = np.arange(begin // run, (begin + len(stored) - 1) // run + 1)
    index = [within + at for within, at in zip(np.unravel_index(runs, shape[:split]), offsets, strict=False)]
    targets = np.ravel_multi_index(index, whole[:split]) * math.prod(whole[split:])
    targets += offsets[split] * math.prod(whole[split + 1 :]) - first
    for source, target in zip((runs * run - begin).tolist(), targets.tolist(), strict=True):
        low, high = max(source, 0), min(source + run, len(stored))
        buffer[target + low - source : target + high - source] = stored[low:high]
