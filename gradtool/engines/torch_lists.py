"""Lists of contiguous F32, F16 or BF16 tensors, in torch operations that a GPU can queue. For use without Triton."""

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

DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # whose squares are exact in float64
_COUNTED = 1 << 24  # float32 counts exactly up to here
_LOST_TO_ROOTS = 8  # ulps
_SCALED = 1 << 23  # elements at once: their temporaries take under 256 MB
# Scaling moves over 100 bytes for each element. For more than this, waiting to learn if it is needed costs less.
_UNASKED = 1 << 27


@torch.no_grad()
def _totals(tensors: Sequence[Tensor], p: float) -> Tensor:
    """Each one's sum of |x| ** p, or its largest magnitude."""
    norms = torch.stack(torch._foreach_norm(list(tensors), p, dtype=torch.float64))
    if p != 2:
        return norms
    # torch gives roots. Rounding off what they cost restores an exact sum, so a norm at its limit is not over it.
    squares = norms * norms
    rounded = (squares.view(torch.int64) + _LOST_TO_ROOTS // 2) & -_LOST_TO_ROOTS
    return torch.where(squares.isfinite(), rounded.view(torch.float64), squares)


def _pieces(tensors: Sequence[Tensor], most: int) -> Iterator[Tensor]:
    for tensor in tensors:
        yield from (tensor,) if tensor.numel() <= most else tensor.view(-1).split(most)


class Launch(NamedTuple):
    """Summaries that are still on the device."""

    rows: Tensor  # of a SummaryTable, for pieces of the tensors
    lengths: NDArray[Any]  # how many pieces each tensor has
    orders: tuple[float, ...]

    def table(self, rows: NDArray[Any]) -> SummaryTable:
        """A row for each tensor, from a copy of `rows` on the host."""
        with np.errstate(invalid="ignore"):
            return SummaryTable(rows, self.orders).merged(self.lengths)


def plain_rows(sizes: Tensor, nonzero: Tensor, largest: Tensor, totals: Sequence[Tensor]) -> Tensor:
    """Rows of a SummaryTable with no NaN or Inf counted. Only those with a finite largest magnitude hold."""
    none, one = torch.zeros_like(sizes), torch.ones_like(sizes)
    sums = (column for total in totals for column in (one, total.nan_to_num(posinf=0.0)))
    return torch.stack([sizes, none, none, none, sizes - nonzero, largest.double(), *sums], 1)


class TorchList(NamedTuple):
    tensors: list[Tensor]  # of one device and dtype
    request: Request  # a plain one

    @torch.no_grad()
    def launch(self) -> Launch:
        pieces, orders = list(_pieces(self.tensors, _COUNTED)), self.request.orders
        nonzero = torch.stack(torch._foreach_norm(pieces, 0, dtype=torch.float32))
        sizes = torch.tensor([piece.numel() for piece in pieces], dtype=torch.float64, device="cpu")
        sums = [_totals(pieces, p) for p in orders]
        rows = plain_rows(
            sizes.to(nonzero.device, non_blocking=True), nonzero, _totals(pieces, torch.inf), sums
        )
        return Launch(rows, np.array([-(-tensor.numel() // _COUNTED) for tensor in self.tensors]), orders)

    @staticmethod
    def joint_norm(lists: Sequence[TorchList], p: float) -> Tensor:
        """On the first one's device."""
        totals = torch.cat([_totals(one.tensors, p).to(lists[0].tensors[0].device) for one in lists])
        return totals.max() if p == torch.inf else totals.sum().sqrt() if p == 2 else totals.sum()

    @torch.no_grad()
    def clip_(self, limit: float, norm: Tensor) -> None:
        """Scales by limit / norm toward zero, if the norm is finite and over the limit. Otherwise every bit stays.

        These dtypes cannot take float64 out of its range, so this rounds as `Scale.steps` does.
        """
        distinct = list({(one.data_ptr(), one.numel()): one for one in self.tensors}.values())
        norm = norm.to(distinct[0].device)
        is_over = (norm > limit) & norm.isfinite()
        may_wait = not (norm.is_cuda and torch.cuda.is_current_stream_capturing())
        if may_wait and sum(map(Tensor.numel, distinct)) > _UNASKED and not is_over:
            return
        for batch in _batches(_pieces(distinct, _SCALED)):
            values = torch.cat(batch) if len(batch) > 1 else batch[0]
            scaled = truncated(values.double().mul_(limit).div_(norm), values.dtype)
            torch.where(is_over, scaled, values, out=values)
            if len(batch) > 1:
                torch._foreach_copy_(batch, values.split([len(piece) for piece in batch]))


def _batches(pieces: Iterator[Tensor]) -> Iterator[list[Tensor]]:
    """Small tensors go together, since launching an operation would take longer than running it."""
    batch: list[Tensor] = []
    size = 0
    for piece in pieces:
        if size + piece.numel() > _SCALED:
            yield batch
            batch, size = [], 0
        batch.append(piece.view(-1))
        size += piece.numel()
    yield batch
