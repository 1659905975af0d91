"""Presents strided, sparse and quantized tensors as virtual row-major files, so that any job can read them."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradtool.errors import DumpError
from gradtool.formats.pickled_tensors import EncodedTensor, View
from gradtool.names import shortened
from gradtool.storage.files import DerivedFile, DumpFile, copy_into

_BLOCK_BYTES = 16 << 20  # how much of the tensor is rearranged at once
_WINDOW_BYTES = 4 << 20  # how much of its storage is read at once
_block_cache = threading.local()  # each thread's last block


class StridedFile(DerivedFile):
    """A non-contiguous, conjugated, negated or big-endian tensor, whose storage begins at byte `start`."""

    def __init__(self, file: DumpFile, start: int, view: View, *, big_endian: bool) -> None:
        super().__init__(file, math.prod(view.sizes) * view.item_bytes)
        self._first, self._view, self._big_endian = start + view.offset * view.item_bytes, view, big_endian
        # Strides are in bytes. A final axis of size 1 covers tensors with a single element.
        axes = [
            (size, stride * view.item_bytes) for size, stride in zip(view.sizes, view.strides, strict=True)
        ]
        self._sizes, self._strides = zip(*(axis for axis in axes if axis[0] > 1), (1, 0), strict=True)

    def read_some(self, offset: int, buffer: memoryview) -> int:
        if offset >= self.size:
            return 0
        owner, start, block = getattr(_block_cache, "block", (None, 0, b""))
        if owner is not self or not start <= offset < start + len(block):
            _block_cache.block = None, 0, b""
            start, block = self._block_at(offset)
            _block_cache.block = self, start, block
        return copy_into(buffer, block, offset - start)

    def _block_at(self, offset: int) -> tuple[int, memoryview]:
        """Builds the block that contains `offset`, and returns its start and bytes.

        A block is a range of indices on one axis, with all of each later axis and one index of each earlier axis.
        """
        item, sizes = self._view.item_bytes, self._sizes
        axis = next(axis for axis in range(len(sizes)) if math.prod(sizes[axis + 1 :]) * item <= _BLOCK_BYTES)
        row_bytes = math.prod(sizes[axis + 1 :]) * item
        rows = _BLOCK_BYTES // row_bytes
        *outer, row = map(int, np.unravel_index(offset // row_bytes, sizes[: axis + 1]))
        first = row // rows * rows
        block = np.empty((min(rows, sizes[axis] - first), *sizes[axis + 1 :]), f"V{item}")
        position = self._first + sum(map(math.prod, zip((*outer, first), self._strides, strict=False)))
        self._fill(block, position, self._strides[axis:])
        return (offset // row_bytes - row + first) * row_bytes, self._resolved(
            block.reshape(-1).view(np.uint8)
        )

    def _fill(self, box: NDArray[Any], position: int, strides: tuple[int, ...]) -> None:
        """Copies part of a strided tensor from its storage, split along the widest stride until each read is small."""
        reaches = [(size - 1) * stride for size, stride in zip(box.shape, strides, strict=True)]
        extent = sum(reaches) + box.itemsize
        axis = max(range(box.ndim), key=lambda axis: strides[axis] * (box.shape[axis] > 1))
        has_wide_gaps = reaches[axis] and strides[axis] - (extent - reaches[axis]) > self.base.gap_bytes
        if extent <= _WINDOW_BYTES and not has_wide_gaps:
            stored = bytearray(extent)
            self.base.read_into(position, memoryview(stored))
            plain = np.dtype(f"u{box.itemsize}") if box.itemsize <= 8 else box.dtype  # which copies faster
            box.view(plain)[...] = np.ndarray(box.shape, plain, stored, 0, strides)
            return
        step = 1 if has_wide_gaps else max(min(_WINDOW_BYTES // strides[axis], box.shape[axis] // 2), 1)
        for at in range(0, box.shape[axis], step):
            self._fill(
                box[(slice(None),) * axis + (slice(at, at + step),)], position + at * strides[axis], strides
            )

    def _resolved(self, data: NDArray[np.uint8]) -> memoryview:
        """Applies the view's byte order, negation and conjugation to the data, in place."""
        view = self._view
        parts = data.reshape(-1, view.dtype.parts, view.item_bytes // view.dtype.parts)
        if self._big_endian:
            parts[...] = parts[..., ::-1].copy()
        if view.negated and view.dtype.kind == "integer":
            data.view(f"<i{view.item_bytes}")[...] *= -1
        elif view.negated:
            parts[..., -1] ^= 0x80
        if view.conjugated:
            parts[:, 1:, -1] ^= 0x80
        return data.data


class DecodedFile(DerivedFile):
    """A sparse or quantized tensor, made dense in memory when it is read. This is the only reader that needs torch."""

    _lock = threading.Lock()
    _last: tuple[DecodedFile, memoryview] | None = None

    def __init__(
        self, file: DumpFile, name: str, tensor: EncodedTensor, read: Callable[[View], bytearray]
    ) -> None:
        super().__init__(file, tensor.dtype.nbytes(math.prod(tensor.shape)))
        self._name, self._tensor, self._read = name, tensor, read

    def read_some(self, offset: int, buffer: memoryview) -> int:
        with self._lock:
            if DecodedFile._last is None or DecodedFile._last[0] is not self:
                DecodedFile._last = None
                DecodedFile._last = self, self._decoded()
            dense = DecodedFile._last[1]
        return copy_into(buffer, dense, offset)

    def _decoded(self) -> memoryview:
        import torch

        from gradtool.formats.torch_tensors import as_bytes, from_bytes

        tensor = self._tensor
        try:
            parts: list[Any] = [
                from_bytes(self._read(part), part.dtype, part.shape) if isinstance(part, View) else part
                for part in tensor.parts
            ]
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                # Without `check_invariants`, damaged indices would make `to_dense` write out of bounds.
                if tensor.scheme == "sparse_coo":
                    dense = torch.sparse_coo_tensor(
                        parts[0], parts[1], tensor.shape, check_invariants=True
                    ).to_dense()
                elif tensor.scheme.startswith("sparse_"):
                    layout = getattr(torch, tensor.scheme)
                    sparse = torch.sparse_compressed_tensor(
                        parts[0], parts[1], parts[2], tensor.shape, layout=layout, check_invariants=True
                    )
                    dense = sparse.to_dense()
                elif len(parts) == 3:
                    dense = torch._make_per_tensor_quantized_tensor(*parts).dequantize()
                else:
                    dense = torch._make_per_channel_quantized_tensor(*parts).dequantize()
            return as_bytes(dense).numpy().data
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError, MemoryError) as error:
            cause = shortened(str(error).partition("\n")[0])
            raise DumpError(self.path, f"'{shortened(self._name)}' cannot be made dense: {cause}") from error
