"""The joint norm of live tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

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
    """Each tensor's summary, and the joint one."""
    # The faster powers of other orders are a little off, which would clip a norm that is just at its limit.
    table = summarize(tensors, Request(summed_orders([p]), portable=p not in (1, 2, math.inf)))
    return table, table.total()


def norm_on_device(lists: Sequence[Any], p: float) -> Tensor:
    """Of what `queued_lists` gives. It stays on the first one's device, and nothing waits for it."""
    norm: Tensor = lists[0].joint_norm(lists, p)
    return norm


def as_scalar(value: float, tensors: Sequence[Tensor]) -> Tensor:
    """On the first tensor's GPU, if it is on one. A fill, unlike a copy, does not wait for the device."""
    device = tensors[0].device if tensors and tensors[0].is_cuda else "cpu"
    return torch.full((), value, dtype=torch.float64, device="meta" if has_meta(tensors) else device)


def require_finite(norm: float, p: float) -> None:
    if not math.isfinite(norm):
        raise RuntimeError(
            f"the total norm of order {p:g} is non-finite ({norm}); error_if_nonfinite=False allows that"
        )


@eager
def get_total_norm(
    tensors: TensorOrTensors,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of all the tensors' elements as one vector, as a 0-d float64 tensor.

    It measures the tensors given, not their `.grad`. None is skipped, and no tensors give 0. `foreach` is
    accepted for torch's signature and changes nothing.

    >>> get_total_norm([torch.tensor([60000.0], dtype=torch.float16)] * 4).item()
    120000.0
    """
    found, p = listed(tensors), float(norm_type)
    if not error_if_nonfinite:
        if lists := queued_lists(found, p):
            return norm_on_device(lists, p)
        if has_meta(found):
            return as_scalar(math.nan, found)
    norm = measure(found, p)[1].norm(p)
    if error_if_nonfinite:
        require_finite(norm, p)
    return as_scalar(norm, found)
