"""Computes the joint norm of live tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from gradtool.engines.base import Request
from gradtool.engines.summary_table import SummaryTable
from gradtool.summary import Summary, summed_orders
from gradtool.training.eager import eager
from gradtool.training.lists import queued_lists
from gradtool.training.live import TensorOrTensors, has_meta, listed
from gradtool.training.summaries import summarize


def measure(tensors: Sequence[Tensor], p: float) -> tuple[SummaryTable, Summary]:
    """Returns each tensor's summary for the order p, and the summary of all of them together."""
    # For other orders the fast path has a tiny error, which would clip a norm that is exactly at the limit.
    table = summarize(tensors, Request(summed_orders([p]), portable=p not in (1, 2, math.inf)))
    return table, table.total()


def as_scalar(value: float, tensors: Sequence[Tensor]) -> Tensor:
    """A 0-d float64 tensor on the first tensor's GPU, or else the CPU. It is filled, since a copy would sync."""
    device = tensors[0].device if tensors and tensors[0].is_cuda else "cpu"
    return torch.full((), value, dtype=torch.float64, device="meta" if has_meta(tensors) else device)


def require_finite(norm: float, p: float) -> None:
    if not math.isfinite(norm):
        raise RuntimeError(
            f"the total norm of order {p:g} is non-finite ({norm}); pass error_if_nonfinite=False to allow it"
        )


@eager
def get_total_norm(
    tensors: TensorOrTensors,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Returns the norm of all the tensors' elements as one vector, as a 0-d float64 tensor.

    A drop-in replacement for `torch.nn.utils.get_total_norm` that does not overflow or underflow. Its relative error
    is at most 1e-12 for p = 1 and 2, and 1e-9 for other p. Devices, dtypes, sparse tensors and DTensors may be
    mixed. With DTensors, every rank of their mesh must call it, and the result is a plain tensor.

    Args:
        tensors: The tensors to measure; pass gradients, not parameters. None is skipped, and no tensors give 0.
        norm_type: The order p: any number, 0 for the count of nonzeros, inf or -inf.
        error_if_nonfinite: Raises RuntimeError if the norm is NaN or Inf. This waits for the device.
        foreach: Ignored; accepted for compatibility with torch.

    >>> get_total_norm([torch.tensor([60000.0], dtype=torch.float16)] * 4).item()
    120000.0
    """
    present, p = listed(tensors), float(norm_type)
    if not error_if_nonfinite:
        if lists := queued_lists(present, p):
            return cast(Tensor, lists[0].joint_norm(lists, p))
        if has_meta(present):
            return as_scalar(math.nan, present)
    norm = measure(present, p)[1].norm(p)
    if error_if_nonfinite:
        require_finite(norm, p)
    return as_scalar(norm, present)
