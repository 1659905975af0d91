"""Groups live tensors by device and dtype, so that one kernel call can process a whole group.

A model can have thousands of tensors, so the checks use `map` over all of them, and run no Python code per tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from gradtool.engines import torch_lists
from gradtool.engines.base import Request
from gradtool.engines.span_table import SpanTable
from gradtool.engines.torch_lists import TorchList
from gradtool.formats.torch_tensors import STORED_TYPES
from gradtool.summary import summed_orders
from gradtool.training import live

if TYPE_CHECKING:  # the C kernels and Triton may be missing
    from gradtool.engines.native_lists import NativeList
    from gradtool.engines.triton_lists import TritonList

_DTYPES = (*torch_lists.DTYPES, torch.float64)


class TensorGroup(NamedTuple):
    """Plain, contiguous, non-empty tensors of one device and dtype. For a DTensor it holds the local shard."""

    places: list[int]  # each tensor's position in the caller's list
    values: list[Tensor]
    addresses: list[int]
    sizes: list[int]

    @property
    def device(self) -> torch.device:
        return self.values[0].device

    @property
    def dtype(self) -> torch.dtype:
        return self.values[0].dtype

    def pick(self, indices: Sequence[int]) -> TensorGroup:
        return TensorGroup._make([column[at] for at in indices] for column in self)

    def native(self) -> NativeList | None:
        """These tensors as a list for the C kernels; None on a GPU, or if the kernels are not built."""
        if not (engine := live.native_engine(self.device)):
            return None
        from gradtool.engines.native_lists import NativeList

        return NativeList(engine, SpanTable.of(STORED_TYPES[self.dtype], self.addresses, self.sizes))

    def fused(self, request: Request) -> TritonList | None:
        """These tensors as a list for the Triton kernels; None if Triton cannot be used."""
        kernels = live.triton_kernels(self.device)
        dtype = STORED_TYPES[self.dtype]
        return kernels.list_of(dtype, self.addresses, self.sizes, request) if kernels else None

    def queued(self, request: Request) -> TritonList | TorchList | None:
        """These tensors as a list for Triton, or else for torch's foreach operations; None if both would sync."""
        if self.dtype not in torch_lists.DTYPES or not live.is_queued(self.device):
            return None
        # For other orders, torch's foreach norm would make a float64 copy of each tensor.
        return self.fused(request) or (TorchList(self.values, request) if request.is_plain else None)


class GroupedTensors(NamedTuple):
    alike: list[TensorGroup]
    rest: list[int]  # the positions of the tensors that are in no group


@live.without_function_modes()
def group_tensors(tensors: Sequence[Tensor]) -> GroupedTensors:
    """Sorts tensors into groups that a kernel takes in one call, and the rest, which are processed one by one."""
    places = list(range(len(tensors)))
    if not (plain := _as_plain(places, list(tensors))):
        singles = (
            _as_plain([at], [tensor]) or _as_plain([at], [_local_view(tensor)])
            for at, tensor in enumerate(tensors)
        )
        columns = zip(TensorGroup([], [], [], []), *filter(None, singles), strict=True)
        plain = TensorGroup._make(list(chain(*column)) for column in columns)
    alike = [
        group
        for group in _by_device_and_dtype(plain)
        if group.dtype in _DTYPES and group.device.type in ("cpu", "cuda")
    ]
    if sum(len(group.places) for group in alike) == len(places):
        return GroupedTensors(alike, [])
    return GroupedTensors(alike, sorted(set(places).difference(*(group.places for group in alike))))


def queued_lists(tensors: Sequence[Tensor], p: float) -> list[Any] | None:
    """The tensors as TritonLists or as TorchLists; None if their joint p-norm cannot be computed without a sync."""
    if not (tensors and p >= 1 and live.is_queued(tensors[0].device)) or live.dtensor_positions(tensors):
        return None
    alike, rest = group_tensors(tensors)
    if any(tensors[at].numel() for at in rest):
        return None
    lists = [group.queued(Request(summed_orders([p]))) for group in alike]
    return lists if all(lists) and len(set(map(type, lists))) == 1 else None


def _local_view(tensor: Tensor) -> Tensor:
    """This rank's shard, permuted into memory order."""
    values = live.local(tensor)
    return live.in_memory_order(values) if values.layout is torch.strided else values


def _as_plain(places: list[int], tensors: list[Tensor]) -> TensorGroup | None:
    """The tensors as a group, or None unless each is non-empty and its values are simply the bytes at its address."""
    if not set(map(type, tensors)).issubset(live.PLAIN_TYPES):
        return None
    try:
        if not all(map(Tensor.is_contiguous, tensors)) or any(map(Tensor.is_neg, tensors)):
            return None
        group = TensorGroup(places, tensors, [*map(Tensor.data_ptr, tensors)], [*map(Tensor.numel, tensors)])
    except RuntimeError:  # sparse tensors and torch.func wrappers have no storage
        return None
    return group if all(group.addresses) and all(group.sizes) else None


def _by_device_and_dtype(plain: TensorGroup) -> list[TensorGroup]:
    devices, dtypes = [*map(Tensor.get_device, plain.values)], [*map(attrgetter("dtype"), plain.values)]
    if len(set(devices)) == len(set(dtypes)) == 1:
        return [plain]
    indices: dict[tuple[int, torch.dtype], list[int]] = {}
    for at, kind in enumerate(zip(devices, dtypes, strict=True)):
        indices.setdefault(kind, []).append(at)
    return list(map(plain.pick, indices.values()))
