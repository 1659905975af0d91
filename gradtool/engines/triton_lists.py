"""Measures and clips lists of live GPU tensors with the Triton kernels."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradtool.engines import triton_kernels
from gradtool.engines.base import Request
from gradtool.engines.span_table import SpanTable
from gradtool.engines.summary_table import SUMS
from gradtool.engines.torch_lists import Launch

OPTIONS = {"enable_fp_fusion": False}
# With this block size, each GPU thread loads 16 bytes at once.
_WARPS, _BLOCK_BYTES, _DEPTH = 4, 2048, 4
_POWERS_WARPS, _POWERS_BLOCK = 16, 2048
_CLIP_WARPS, _CLIP_BLOCK, _CLIP_PARTS = 4, 2048, 8
_JOINT_WARPS, _JOINT_BLOCK = 16, 1024


def _bits(number: float) -> int:
    """A float64's bit pattern. Triton would pass a Python float to a kernel as float32."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _launch(kernel: Any, programs: int, tensor: Tensor, *arguments: Any, **options: Any) -> None:
    """Launches a kernel on the current stream of `tensor`'s device. `tensor` is its first argument."""
    with torch.cuda.device_of(tensor):
        kernel[(programs,)](tensor, *arguments, **options, **OPTIONS)


class TritonList:
    """Tensors of one device and dtype, given by address. The caller keeps them alive until each launch."""

    def __init__(self, device: torch.device, table: SpanTable, request: Request) -> None:
        self._device, self._table, self._request = device, table, request
        self._format = {"BITS": table.dtype.bits, "MANTISSA": table.dtype.float_format.mantissa_bits}
        self._spans = self._uploaded(np.append(table.spans, np.array(request.orders).view(np.int64)))

    def _uploaded(self, table: NDArray[np.int64]) -> Tensor:
        # Pinned, since a large copy from pageable memory would wait for the device.
        host = torch.from_numpy(table)
        return host if self._device.type == "cpu" else host.pin_memory().to(self._device, non_blocking=True)

    def launch(self) -> Launch:
        """Queues the summaries of the tensors, without waiting for the device."""
        (dtype, spans, lengths), orders = self._table, self._request.orders
        rows = torch.empty(len(spans), SUMS + 2 * len(orders), dtype=torch.float64, device=self._device)
        shape = (
            {"PLAIN": True, "BLOCK": _BLOCK_BYTES // dtype.nbytes(1), "DEPTH": _DEPTH, "num_warps": _WARPS}
            if self._request.is_plain
            else {"PLAIN": False, "BLOCK": _POWERS_BLOCK, "DEPTH": 1, "num_warps": _POWERS_WARPS}
        )
        _launch(triton_kernels.summarize, len(spans), self._spans, len(orders), rows, **self._format, **shape)
        return Launch(rows, lengths, orders)

    @staticmethod
    def joint_norm(lists: Sequence[TritonList], p: float) -> Tensor:
        """The p-norm of all the lists together, on the first list's device. p is their requested order, at least 1."""
        return TritonList.norm_of([part.launch().rows for part in lists], p)

    @staticmethod
    def norm_of(parts: Sequence[Tensor], p: float) -> Tensor:
        """The joint p-norm from the `rows` of several launches, whose first order must be p."""
        rows = torch.cat([part.to(parts[0].device) for part in parts]) if parts[1:] else parts[0]
        norm = rows.new_empty(())
        options = {"BLOCK": _JOINT_BLOCK, "num_warps": _JOINT_WARPS}
        _launch(triton_kernels.joint_norm, 1, rows, *rows.shape, _bits(p), norm, **options)
        return norm

    def copy_if_over(self, targets: Sequence[int], limit: float, norm: Tensor) -> None:
        """Copies each tensor of 16-bit values to its address in `targets`, if `norm` is NaN or over the limit."""
        _, spans, lengths = self._table
        moved = spans.copy()
        moved[:, 0] += (np.array(targets) - spans[lengths.cumsum() - lengths, 0]).repeat(lengths)
        arguments = self._spans, self._uploaded(moved), _bits(limit), norm
        _launch(triton_kernels.copy_if_over, len(spans), *arguments, BLOCK=_CLIP_BLOCK, num_warps=_CLIP_WARPS)

    def clip_(self, limit: float, norm: Tensor, *, nearest: bool = False) -> None:
        """Scales in place by limit / norm, if `norm` is finite and over the limit. Shared memory is scaled once."""
        disjoint = self._table.disjoint()
        _launch(
            triton_kernels.clip,
            len(disjoint) * _CLIP_PARTS,
            self._spans if disjoint is self._table.spans else self._uploaded(disjoint),
            _bits(limit),
            norm.to(self._device),
            **self._format,
            BLOCK=_CLIP_BLOCK,
            PARTS=_CLIP_PARTS,
            NEAREST=nearest,
            num_warps=_CLIP_WARPS,
        )
