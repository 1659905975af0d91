"""Decides whether the Triton kernels can be used on a device, by testing each on a known input before its first use."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from importlib import util
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from gradtool.dtypes import DType
from gradtool.engines import torch_codec
from gradtool.engines.base import Request
from gradtool.engines.power_sums import finite_magnitudes, power_sum
from gradtool.engines.span_table import SpanTable

if TYPE_CHECKING:
    from gradtool.engines.triton_lists import TritonList

_DTYPES = ("F32", "F16", "BF16")
_MIN_COMPUTE_CAPABILITY = 7
_TEST_SIZE = 9001  # more elements than a Triton program loads at once


class TritonKernels:
    """The Triton kernels for one device. If one fails to build or gives a wrong result, all are disabled."""

    def __init__(self, device: torch.device, notify: Callable[[str], None]) -> None:
        self._device, self._notify = device, notify
        self._checked: set[tuple[str, bool]] = set()
        self._has_failed, self._lock = False, threading.Lock()

    @classmethod
    def if_installed(cls, device: torch.device, notify: Callable[[str], None]) -> TritonKernels | None:
        """The kernels for a CUDA device; None if Triton is not installed, or the GPU is too old."""
        if (
            not util.find_spec("triton")
            or torch.cuda.get_device_capability(device)[0] < _MIN_COMPUTE_CAPABILITY
        ):
            return None
        return cls(device, notify)

    def list_of(
        self, dtype: DType, addresses: Sequence[int], sizes: Sequence[int], request: Request
    ) -> TritonList | None:
        """A TritonList of the tensors at these addresses, or None if the caller must use torch operations.

        That includes CUDA graph capture, since a graph cannot record the upload of the span table.
        """
        if dtype.name not in _DTYPES or (
            self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        ):
            return None
        if (dtype.name, request.is_plain) not in self._checked:
            self._check(dtype, request.is_plain)
        return None if self._has_failed else _list_of(self._device, dtype, addresses, sizes, request)

    def _check(self, dtype: DType, is_plain: bool) -> None:
        with self._lock:
            if self._has_failed or (dtype.name, is_plain) in self._checked:
                return
            try:
                _self_test(self._device, dtype, Request((2.0, 1.0) if is_plain else (2.5, 2.0, -1.0)))
            except Exception as error:  # a missing C compiler, an unknown GPU, a change in Triton
                self._has_failed = True
                cause = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
                self._notify(
                    f"the Triton kernels failed on {self._device} ({cause}); using slower torch operations"
                )
            self._checked.add((dtype.name, is_plain))


def _list_of(
    device: torch.device, dtype: DType, addresses: Sequence[int], sizes: Sequence[int], request: Request
) -> TritonList:
    from gradtool.engines.triton_lists import TritonList  # imports Triton

    return TritonList(device, SpanTable.of(dtype, addresses, sizes), request)


def _self_test(device: torch.device, dtype: DType, request: Request) -> None:
    """Raises unless every kernel gives the same result as the host."""
    torch_dtype = getattr(torch, str(dtype.torch_name))
    known = np.sin(np.arange(_TEST_SIZE)) * 2.0 ** (np.arange(_TEST_SIZE) % 16 - 8)
    known[1] = 3 * dtype.float_format.smallest
    finite = torch.from_numpy(known).to(torch_dtype)
    nonfinite = torch.cat([finite, finite.new_tensor([math.nan, math.inf, math.inf, -math.inf])])

    def listed(*tensors: Tensor) -> TritonList:
        return _list_of(
            device, dtype, [tensor.data_ptr() for tensor in tensors], [*map(len, tensors)], request
        )

    first, second = finite.to(device, copy=True), nonfinite.to(device, copy=True)
    rows = listed(first, second[1:]).launch().rows.cpu().numpy()  # the second is not aligned
    expected = [_expected_row(finite, request), _expected_row(nonfinite[1:], request)]
    if not np.allclose(rows, expected, rtol=1e-13 * request.is_plain, atol=0):
        raise ArithmeticError("the self-test gave wrong sums")
    p, kernels = request.orders[0], listed(first)
    norm = kernels.joint_norm([kernels], p)
    kernels.clip_(0.1, norm)
    if not math.isclose(norm.item(), np.linalg.norm(finite.double().numpy(), p), rel_tol=1e-13):
        raise ArithmeticError("the self-test gave a wrong norm")
    if not torch.equal(first.cpu(), torch_codec.truncated(finite.double() * 0.1 / norm.item(), torch_dtype)):
        raise ArithmeticError("the self-test gave wrong clipped values")
    if dtype.name == "BF16" and request.is_plain:
        copies = torch.zeros(2, len(first), dtype=torch_dtype, pin_memory=device.type == "cuda")
        for copy, limit in zip(copies, (0.0, math.inf), strict=True):
            kernels.copy_if_over([copy.data_ptr()], limit, norm)
        if not torch.equal(first.cpu(), copies[0]) or copies[1].any():  # `cpu` waits for the kernels
            raise ArithmeticError("the self-test gave a wrong copy")


def _expected_row(tensor: Tensor, request: Request) -> list[float]:
    """The tensor's SummaryTable row, computed with numpy."""
    values = tensor.double().numpy()[None]
    magnitudes = finite_magnitudes(np, values)
    masks = np.isnan(values), values == math.inf, values == -math.inf, values == 0
    row = [values.size, *(mask.sum() for mask in masks), magnitudes.max()]
    for p in request.orders:
        if request.is_plain:
            row += [1.0, (magnitudes**p).sum()]
        else:
            row += [column.item() for column in power_sum(np, magnitudes, magnitudes.max(1), p)]
    return row
