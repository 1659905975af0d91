"""Sorts live tensors into lists that an engine takes in one call, and the rest, which go one by one.

There may be thousands, so it asks each question of all of them at once, with no Python code for each.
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
from gradtool.engines.native_lists import Memory
from gradtool.engines.span_table import SpanTable
from gradtool.engines.torch_lists import TorchList
from gradtool.formats.torch_tensors import STORED_TYPES
from gradtool.summary import summed_orders
from gradtool.training import live

if TYPE_CHECKING:
    from gradtool.engines.triton_lists import TritonList

_DTYPES = (*torch_lists.DTYPES, torch.float64)


class Alike(NamedTuple):
    """The local values of tensors of one device and dtype: contiguous, not empty, and in their own memory."""

    places: list[int]
    values: list[Tensor]
    addresses: list[int]
    sizes: list[int]

    @property
    def device(self) -> torch.device:
        return self.values[0].device

    @property
    def dtype(self) -> torch.dtype:
        return self.values[0].dtype

    def pick(self, members: Sequence[int]) -> Alike:
        return Alike._make([column[at] for at in members] for column in self)

    def memory(self) -> Memory | None:
        """If the native engine takes them."""
        if not (engine := live.native_engine(self.device)):
            return None
        return Memory(engine, SpanTable.of(STORED_TYPES[self.dtype], self.addresses, self.sizes))

    def fused(self, request: Request) -> TritonList | None:
        kernels = live.triton_kernels(self.device)
        dtype = STORED_TYPES[self.dtype]
        return kernels.list_of(dtype, self.addresses, self.sizes, request) if kernels else None

    def queued(self, request: Request) -> TritonList | TorchList | None:
        """If their device takes them in one go, with no wait."""
        if self.dtype not in torch_lists.DTYPES or not live.is_queued(self.device):
            return None
        # For other orders, torch's CUDA kernel gives way to a float64 copy.
        return self.fused(request) or (TorchList(self.values, request) if request.is_plain else None)


class Lists(NamedTuple):
    alike: list[Alike]
    rest: list[int]


@live.unwatched()
def lists_of(tensors: Sequence[Tensor]) -> Lists:
    places = list(range(len(tensors)))
    if not (plain := _as_plain(places, list(tensors))):
        found = (
            _as_plain([at], [tensor]) or _as_plain([at], [_unwrapped(tensor)])
            for at, tensor in enumerate(tensors)
        )
        columns = zip(Alike([], [], [], []), *filter(None, found), strict=True)
        plain = Alike._make(list(chain(*column)) for column in columns)
    alike = [
        members
        for members in _by_kind(plain)
        if members.dtype in _DTYPES and members.device.type in ("cpu", "cuda")
    ]
    if sum(len(members.places) for members in alike) == len(places):
        return Lists(alike, [])
    return Lists(alike, sorted(set(places).difference(*(members.places for members in alike))))


def queued_lists(tensors: Sequence[Tensor], p: float) -> list[Any] | None:
    """TritonLists or TorchLists, if the joint norm of these tensors can be found without the host."""
    if not (tensors and p >= 1 and live.is_queued(tensors[0].device)) or live.distributed_among(tensors):
        return None
    alike, rest = lists_of(tensors)
    if any(tensors[at].numel() for at in rest):
        return None
    lists = [members.queued(Request(summed_orders([p]))) for members in alike]
    return lists if all(lists) and len(set(map(type, lists))) == 1 else None


def _unwrapped(tensor: Tensor) -> Tensor:
    values = live.local(tensor)
    return live.in_memory_order(values) if values.layout is torch.strided else values


def _as_plain(places: list[int], tensors: list[Tensor]) -> Alike | None:
    """If the values of each are the bytes at its address, and there are some."""
    if not set(map(type, tensors)).issubset(live.PLAIN_TYPES):
        return None
    try:
        if not all(map(Tensor.is_contiguous, tensors)) or any(map(Tensor.is_neg, tensors)):
            return None
        found = Alike(places, tensors, [*map(Tensor.data_ptr, tensors)], [*map(Tensor.numel, tensors)])
    except RuntimeError:  # a sparse tensor has no storage, nor has a wrapper of torch.func
        return None
    return found if all(found.addresses) and all(found.sizes) else None


def _by_kind(plain: Alike) -> list[Alike]:
    devices, dtypes = [*map(Tensor.get_device, plain.values)], [*map(attrgetter("dtype"), plain.values)]
    if len(set(devices)) == len(set(dtypes)) == 1:
        return [plain]
    kinds: dict[tuple[int, torch.dtype], list[int]] = {}
    for at, kind in enumerate(zip(devices, dtypes, strict=True)):
        kinds.setdefault(kind, []).append(at)
    return list(map(plain.pick, kinds.values()))
