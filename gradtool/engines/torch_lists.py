"""Measures and clips lists of GPU tensors with torch's foreach operations, where Triton cannot be used."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradtool.engines.base import Request
from gradtool.engines.summary_table import SummaryTable
from gradtool.engines.torch_codec import truncated

DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # their squares are exact in float64
_MAX_COUNT = 1 << 24  # float32 counts exactly up to here
_SQRT_ERROR_ULPS = 8
_SCALE_BATCH = 1 << 23  # elements; the temporaries of one batch take under 256 MB
# Scaling moves over 100 bytes per element. Above this many elements, it is cheaper to wait for the norm first.
_SYNC_ABOVE = 1 << 27


@torch.no_grad()
def _totals(tensors: Sequence[Tensor], p: float) -> Tensor:
    """For each tensor, the sum of |x| ** p for p = 1 or 2, or the largest magnitude for p = inf."""
    norms = torch.stack(torch._foreach_norm(list(tensors), p, dtype=torch.float64))
    if p != 2:
        return norms
    # Rounds off the error of torch's square root, so that a norm exactly at the limit is not clipped.
    squares = norms * norms
    rounded = (squares.view(torch.int64) + _SQRT_ERROR_ULPS // 2) & -_SQRT_ERROR_ULPS
    return torch.where(squares.isfinite(), rounded.view(torch.float64), squares)


def _pieces(tensors: Sequence[Tensor], max_elements: int) -> Iterator[Tensor]:
    """Splits any tensor with more than `max_elements` into flat views."""
    for tensor in tensors:
        yield from (tensor,) if tensor.numel() <= max_elements else tensor.view(-1).split(max_elements)


class Launch(NamedTuple):
    """Summaries that have been queued, and are still on the device."""

    rows: Tensor  # SummaryTable rows, one per piece of a tensor
    lengths: NDArray[Any]  # the number of pieces in each tensor
    orders: tuple[float, ...]

    def table(self, rows: NDArray[Any]) -> SummaryTable:
        """Merges a host copy of `rows` into one summary per tensor."""
        with np.errstate(invalid="ignore"):
            return SummaryTable(rows, self.orders).merged(self.lengths)


def plain_rows(sizes: Tensor, nonzero: Tensor, largest: Tensor, totals: Sequence[Tensor]) -> Tensor:
    """Builds SummaryTable rows that assume no NaN or Inf. A row is valid only if its `largest` is finite."""
    zeros, ones = torch.zeros_like(sizes), torch.ones_like(sizes)
    sums = (column for total in totals for column in (ones, total.nan_to_num(posinf=0.0)))
    return torch.stack([sizes, zeros, zeros, zeros, sizes - nonzero, largest.double(), *sums], 1)


class TorchList(NamedTuple):
    """Contiguous F32, F16 or BF16 tensors of one device and dtype. It has the same methods as `TritonList`."""

    tensors: list[Tensor]
    request: Request  # must be `is_plain`

    @torch.no_grad()
    def launch(self) -> Launch:
        """Queues the summaries of the tensors, without waiting for the device."""
        pieces, orders = list(_pieces(self.tensors, _MAX_COUNT)), self.request.orders
        nonzero = torch.stack(torch._foreach_norm(pieces, 0, dtype=torch.float32))
        sizes = torch.tensor([piece.numel() for piece in pieces], dtype=torch.float64, device="cpu")
        sums = [_totals(pieces, p) for p in orders]
        rows = plain_rows(
            sizes.to(nonzero.device, non_blocking=True), nonzero, _totals(pieces, torch.inf), sums
        )
        return Launch(rows, np.array([-(-tensor.numel() // _MAX_COUNT) for tensor in self.tensors]), orders)

    @staticmethod
    def joint_norm(lists: Sequence[TorchList], p: float) -> Tensor:
        """The p-norm of all the lists' tensors together, as a tensor on the first list's device."""
        totals = torch.cat([_totals(part.tensors, p).to(lists[0].tensors[0].device) for part in lists])
        return totals.max() if p == torch.inf else totals.sum().sqrt() if p == 2 else totals.sum()

    @torch.no_grad()
    def clip_(self, limit: float, norm: Tensor) -> None:
        """Scales in place by limit / norm, rounding toward zero, if `norm` is finite and over the limit.

        Otherwise no bit changes. Products of these dtypes stay within float64, so the result equals that of
        `Scale.steps`.
        """
        distinct = list({(tensor.data_ptr(), tensor.numel()): tensor for tensor in self.tensors}.values())
        norm = norm.to(distinct[0].device)
        is_over = (norm > limit) & norm.isfinite()
        may_wait = not (norm.is_cuda and torch.cuda.is_current_stream_capturing())
        if may_wait and sum(map(Tensor.numel, distinct)) > _SYNC_ABOVE and not is_over:
            return
        for batch in _batches(_pieces(distinct, _SCALE_BATCH)):
            values = torch.cat(batch) if len(batch) > 1 else batch[0]
            scaled = truncated(values.double().mul_(limit).div_(norm), values.dtype)
            torch.where(is_over, scaled, values, out=values)
            if len(batch) > 1:
                torch._foreach_copy_(batch, values.split([len(piece) for piece in batch]))


def _batches(pieces: Iterator[Tensor]) -> Iterator[list[Tensor]]:
    """Groups small tensors into batches, since a kernel launch for each would cost more than the work."""
    batch: list[Tensor] = []
    size = 0
    for piece in pieces:
        if size + piece.numel() > _SCALE_BATCH:
            yield batch
            batch, size = [], 0
        batch.append(piece.view(-1))
        size += piece.numel()
    yield batch
