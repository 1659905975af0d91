"""Converts between torch tensors and the bytes that a safetensors file stores."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from gradtool.dtypes import DTYPES, DType
from gradtool.formats.header import Shape

STORED_TYPES: dict[torch.dtype, DType] = {
    getattr(torch, dtype.torch_name): dtype
    for dtype in DTYPES.values()
    if dtype.torch_name and hasattr(torch, dtype.torch_name)
}
_BLOCK_BYTES = 32 << 20


def stored_shape(tensor: Tensor) -> Shape:
    """The shape to write in a header. It differs only for F4, where torch packs two values in each element."""
    shape = tuple(tensor.shape)
    if STORED_TYPES[tensor.dtype].bits == 4:
        return (*shape[:-1], 2 * shape[-1]) if shape else (2,)
    return shape


def as_bytes(tensor: Tensor) -> Tensor:
    """A dense tensor's bytes in row-major order: a view if it is contiguous, else a copy."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format).as_strided((len(flat),), (1,))
    return flat.view(torch.uint8)


def from_bytes(data: bytearray, dtype: DType, shape: Shape) -> Tensor:
    """A tensor that shares the memory of `data`."""
    kind = getattr(torch, str(dtype.torch_name))
    sizes = (*shape[:-1], shape[-1] // 2) if dtype.bits == 4 else shape
    return (
        torch.frombuffer(data, dtype=torch.uint8).view(kind).reshape(sizes)
        if data
        else torch.empty(sizes, dtype=kind)
    )


def byte_blocks(tensor: Tensor) -> Iterator[memoryview]:
    """Yields a tensor's bytes on the CPU, one block at a time. A sparse tensor is made dense first."""
    if not tensor.numel():
        return
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().cpu().to_dense()
    rows = max(1, _BLOCK_BYTES * len(dense) // dense.nbytes) if dense.ndim else 0
    for block in dense.split(rows) if rows else [dense]:
        yield as_bytes(block).cpu().numpy().data
