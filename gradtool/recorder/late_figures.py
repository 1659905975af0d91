"""Measures a step on a GPU without waiting for it.

By the time that its figures are read, the update has used the gradients and changed the weights. So the device decides
by itself: if the loss or the norm is not finite, or the norm spikes, it copies both to pinned host memory first.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from gradtool.dtypes import DTYPES
from gradtool.engines.summary_table import SummaryTable
from gradtool.training import live
from gradtool.training.figures import REQUEST
from gradtool.training.lists import lists_of

MOST_BYTES = 1 << 30  # beside a larger model's step, the wait is short
_ALIGNMENT = 16


class LateFigures(NamedTuple):
    table: SummaryTable
    gradients: Mapping[str, Tensor]  # these two are empty unless the device copied them
    weights: dict[
        int, tuple[Tensor, Tensor]
    ]  # by id, each trained weight and its copy from before the update


class LateReader:
    def __init__(self) -> None:
        self._pinned = torch.empty(0, dtype=torch.uint8)

    @live.unwatched()
    def launch(
        self,
        gradients: Mapping[str, Tensor],
        weights: Sequence[Tensor],
        losses: Sequence[Tensor],
        limit: float,
    ) -> Callable[[], LateFigures] | None:
        """None if it cannot. Read the result before the next launch, which may overwrite the copies."""
        tensors, device = [*gradients.values(), *weights], weights[0].device
        kernels, (alike, rest) = live.triton_kernels(device), lists_of(tensors)
        sizes = [tensor.numel() * tensor.element_size() for tensor in tensors]
        starts = [*accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)]
        if (
            not kernels
            or rest
            or starts[-1] > MOST_BYTES
            or {one.device for one in (*(members.values[0] for members in alike), *losses)} != {device}
        ):
            return None
        alike = lists_of(tensors[: len(gradients)]).alike
        lists = [members.fused(REQUEST) for members in alike]
        copier = kernels.list_of(
            DTYPES["BF16"], [*map(Tensor.data_ptr, tensors)], [size // 2 for size in sizes], REQUEST
        )
        if not (copier and all(lists)):
            return None
        if len(self._pinned) < starts[-1]:
            with torch.inference_mode(False):
                self._pinned = torch.empty(
                    starts[-1], dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda"
                )
        launches = [one.launch() for one in filter(None, lists)]
        norm = copier.norm_of([launch.rows for launch in launches], 2.0)
        for loss in losses:
            norm = norm + 0 * loss.sum()  # NaN unless the loss is finite
        limit, pinned = min(limit, sys.float_info.max), self._pinned
        copier.copy_if_over([pinned.data_ptr() + start for start in starts[:-1]], limit, norm)
        rows, read_norm = [live.host_copy(launch.rows) for launch in launches], live.host_copy(norm)
        # No tensor is kept, since the script frees its gradients.
        places, forms = (
            [members.places for members in alike],
            [(one.dtype, one.shape, one.stride()) for one in tensors],
        )
        names = list(gradients)

        def read() -> LateFigures:
            table = SummaryTable.of_nothing(len(names), REQUEST.orders)
            for where, launch, copy in zip(places, launches, rows, strict=True):
                table.rows[where] = launch.table(copy().numpy()).rows
            if read_norm().item() <= limit:
                return LateFigures(table, {}, {})
            copies = [
                pinned[start : start + size].view(dtype).as_strided(shape, stride)
                for start, size, (dtype, shape, stride) in zip(starts, sizes, forms, strict=False)
            ]
            earlier = {
                id(weight): (weight, copy) for weight, copy in zip(weights, copies[len(names) :], strict=True)
            }
            if not math.isfinite(read_norm().item()):  # a replay may keep the copies until the script ends
                self._pinned = pinned.new_empty(0)
            return LateFigures(table, dict(zip(names, copies, strict=False)), earlier)

        return read
