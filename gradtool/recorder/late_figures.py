"""Measures a step on a GPU without waiting for the device.

The statistics are read back late, after the update has freed the gradients and changed the weights. So a kernel
decides on the device: if the loss or the norm is not finite, or the norm spikes, it first copies the gradients and
the weights to pinned host memory.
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
from gradtool.training.gradient_stats import REQUEST
from gradtool.training.lists import group_tensors

MOST_BYTES = 1 << 30  # for a larger model, the wait is small compared with the step
_ALIGNMENT = 16


class LateFigures(NamedTuple):
    table: SummaryTable
    gradients: Mapping[str, Tensor]  # this and `weights` are empty unless the device copied them
    weights: dict[int, tuple[Tensor, Tensor]]  # by id, each weight and its copy from before the update


def _are_plain(tensors: Sequence[Tensor], losses: Sequence[Tensor]) -> bool:
    """Whether all are dense tensors of no subclass on one device, which a kernel can copy byte for byte."""
    is_of_no_subclass = set(map(type, (*tensors, *losses))).issubset(live.PLAIN_TYPES)
    return (
        is_of_no_subclass
        and len(set(map(Tensor.get_device, (*tensors, *losses)))) == 1
        and not group_tensors(tensors).rest
    )


class LateReader:
    """Owns the pinned buffer, which is reused from step to step."""

    def __init__(self) -> None:
        self._pinned = torch.empty(0, dtype=torch.uint8)
        self._can_pin = True

    def _pin(self, size: int, device: torch.device) -> bool:
        """Grows the pinned buffer to `size` bytes. Returns False if memory cannot be pinned."""
        if self._can_pin and len(self._pinned) < size:
            try:
                self._pinned = torch.empty(
                    size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda"
                )
            except RuntimeError:
                self._can_pin = False
        return self._can_pin

    @live.without_function_modes()
    def launch(
        self,
        gradients: Mapping[str, Tensor],
        weights: Sequence[Tensor],
        losses: Sequence[Tensor],
        limit: float,
    ) -> Callable[[], LateFigures] | None:
        """Queues the measurement, and the copy if the norm exceeds `limit`. None if this step cannot be read late.

        Read the result before the next launch, which may overwrite the copies.
        """
        tensors, device = [*gradients.values(), *weights], weights[0].device
        sizes = [tensor.numel() * tensor.element_size() for tensor in tensors]
        starts = [*accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)]
        kernels = live.triton_kernels(device)
        if not (
            kernels
            and starts[-1] <= MOST_BYTES
            and _are_plain(tensors, losses)
            and self._pin(starts[-1], device)
        ):
            return None
        alike = group_tensors(tensors[: len(gradients)]).alike
        lists = [members.fused(REQUEST) for members in alike]
        addresses, halves = [*map(Tensor.data_ptr, tensors)], [size // 2 for size in sizes]
        if not ((copier := kernels.list_of(DTYPES["BF16"], addresses, halves, REQUEST)) and all(lists)):
            return None
        launches = [kernel_list.launch() for kernel_list in filter(None, lists)]
        norm = copier.norm_of([launch.rows for launch in launches], 2.0)
        for loss in losses:
            norm = norm + 0 * loss.sum()  # NaN unless the loss is finite
        limit, pinned = min(limit, sys.float_info.max), self._pinned
        copier.copy_if_over([pinned.data_ptr() + start for start in starts[:-1]], limit, norm)
        rows, read_norm = [live.host_copy(launch.rows) for launch in launches], live.host_copy(norm)
        # Keep no reference to a gradient, since the script frees them.
        places = [members.places for members in alike]
        forms = [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]
        names = list(gradients)

        def read() -> LateFigures:
            table = SummaryTable.empty(len(names), REQUEST.orders)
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
