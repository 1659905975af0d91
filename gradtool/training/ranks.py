"""Collectives that merge the statistics of sharded tensors. They never send gradients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from gradtool.engines.summary_table import SummaryTable
from gradtool.training.live import is_distributed


def rank_and_world() -> tuple[int | None, int | None]:
    """This process's rank and the world size, or (None, None) without a process group."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None, None


def all_gather(values: NDArray[Any], mesh: Any, axis: int) -> NDArray[Any]:
    """Stacks every rank's array along one mesh axis. It all-reduces zero-padded rows, which is exact."""
    row = torch.tensor(values, dtype=torch.float64, device=mesh.device_type)
    table = row.new_zeros((mesh.size(axis), *row.shape))
    table[mesh.get_local_rank(axis)] = row
    dist.all_reduce(table, group=mesh.get_group(axis))
    return np.array(table.tolist())


def sharded_axes(tensors: Sequence[Any]) -> Iterator[tuple[Any, int, list[int]]]:
    """Yields each (mesh, axis) along which some DTensors are not replicated, with the positions of those tensors."""
    groups: dict[tuple[Any, int], list[int]] = {}
    for at, tensor in enumerate(tensors):
        if is_distributed(tensor) and tensor.device_mesh.get_coordinate() is not None:
            for axis, placement in enumerate(tensor.placements):
                if not placement.is_replicate():
                    groups.setdefault((tensor.device_mesh, axis), []).append(at)
    return ((mesh, axis, indices) for (mesh, axis), indices in groups.items())


def merge_over_mesh(tensors: Sequence[Tensor], table: SummaryTable) -> None:
    """Replaces each DTensor's local summary in `table` with that of the whole tensor, bit-identical on every rank."""
    for mesh, axis, indices in sharded_axes(tensors):
        by_rank = all_gather(table.rows[indices], mesh, axis)
        shards = SummaryTable(np.concatenate(by_rank.swapaxes(0, 1)), table.orders)
        table.rows[indices] = shards.merged(np.full(len(indices), len(by_rank))).rows
