"""Works out which elements of a DTensor this rank holds. A "box" is a shard that is one rectangle of the tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from gradtool.errors import UsageError
from gradtool.training import live

Indices = NDArray[np.int64]


class _Cut(NamedTuple):
    """The sharding along one mesh axis: each of `blocks` blocks is cut into `parts`, and this rank keeps part `at`."""

    parts: int
    at: int
    blocks: int


def ranks_of(mesh: Any) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())


def is_held(tensor: Any) -> bool:
    """Whether this rank holds any of the tensor. A DTensor also exists on ranks outside its mesh, with no values."""
    return not live.is_distributed(tensor) or tensor.device_mesh.get_coordinate() is not None


def is_same_replica(tensor: Any, rank: int, holder: int) -> bool:
    """Whether this rank's shard belongs to the same replica of the tensor as the shard of rank `holder`."""
    if not live.is_distributed(tensor):
        return rank == holder
    mesh = tensor.device_mesh
    return any(
        all(
            here == there
            for here, there, placement in zip(
                mesh.get_coordinate(), coordinate, tensor.placements, strict=True
            )
            if placement.is_replicate()
        )
        for coordinate in (mesh.mesh == holder).nonzero().tolist()
    )


def indices_of(tensor: Any, name: str = "a DTensor") -> dict[int, Indices]:
    """For each sharded dimension, the global indices that this rank holds. Empty for a plain tensor.

    torch's own offsets assume that every shard is a box, which is wrong for strided shards.
    """
    if not live.is_distributed(tensor):
        return {}
    indices = {}
    for dim, cuts in _cuts_of(tensor, name).items():
        kept = np.arange(tensor.shape[dim])
        for parts, at, blocks in cuts:
            kept = np.concatenate([_chunk(_chunk(kept, blocks, block), parts, at) for block in range(blocks)])
        indices[dim] = kept
    expected = [len(indices[dim]) if dim in indices else size for dim, size in enumerate(tensor.shape)]
    shape = list(live.local(tensor).shape)
    if shape != expected and (all(shape) or all(expected)):
        raise UsageError(f"{name} has a local shape of {shape}, but its placements imply {expected}")
    return indices


def indices_within(indices: Indices, shape: Sequence[int], kept: Sequence[Indices]) -> Indices:
    """Converts flat indices of a whole tensor to flat indices of a shard; -1 for those outside the shard.

    `kept` lists the global indices that the shard holds in each dimension.
    """
    local, is_inside = np.zeros_like(indices), np.ones(len(indices), bool)
    for along, size, held in zip(np.unravel_index(indices, shape) if shape else (), shape, kept, strict=True):
        positions = np.full(size, -1)
        positions[held] = np.arange(len(held))
        local, is_inside = local * len(held) + positions[along], is_inside & (positions[along] >= 0)
    return np.where(is_inside, local, -1)


def _chunk(indices: Indices, parts: int, at: int) -> Indices:
    """Part `at` of the indices when split as by `torch.chunk`, whose last parts may be short or empty."""
    size = -(-len(indices) // parts)
    return indices[at * size : (at + 1) * size]


def _cuts_of(tensor: Any, name: str = "a DTensor") -> dict[int, list[_Cut]]:
    """For each sharded dimension, its cuts in the order in which they apply."""
    mesh, cuts = tensor.device_mesh, dict[int, list[_Cut]]()
    for axis, placement in enumerate(tensor.placements):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            cut = _Cut(mesh.size(axis), mesh.get_coordinate()[axis], getattr(placement, "split_factor", 1))
            cuts.setdefault(placement.dim % tensor.ndim, []).append(cut)
        elif not (placement.is_replicate() or placement.is_partial()):
            raise UsageError(f"{name} has the placement {placement!r}, which gradtool does not support")
    return {dim: _in_order(dim_cuts) for dim, dim_cuts in cuts.items()}


def _in_order(cuts: list[_Cut]) -> list[_Cut]:
    """Reorders strided cuts into plain cuts, where that is possible.

    FSDP2 uses a strided shard only to record that it cut after tensor parallel, whose mesh axis comes later.
    """
    ordered: list[_Cut] = []
    for cut in reversed(cuts):
        pieces = [
            math.prod(earlier.parts for earlier in ordered[:count]) for count in range(len(ordered) + 1)
        ]
        if cut.blocks not in pieces:
            return cuts
        ordered.insert(pieces.index(cut.blocks), cut._replace(blocks=1))
    return ordered


def offsets_of(tensor: Any) -> tuple[int, ...]:
    """Where this rank's shard starts in the whole tensor. The shard must be a box."""
    indices = indices_of(tensor)
    return tuple(int(indices[dim][0]) if len(indices.get(dim, ())) else 0 for dim in range(tensor.ndim))


def is_strided(tensor: Any) -> bool:
    """Whether this rank's shard consists of several boxes."""
    cuts = _cuts_of(tensor).values() if live.is_distributed(tensor) and is_held(tensor) else ()
    return any(cut.blocks != 1 for dim_cuts in cuts for cut in dim_cuts)


def unstrided(tensor: Any) -> Any:
    """Redistributes strided shards so that each rank holds one box. For those, it is a collective over the mesh."""
    if not is_strided(tensor):
        return tensor
    part, indices = live.local(tensor), indices_of(tensor)
    # All-reduces bytes, to which the other ranks contribute zeros, so that no bit changes.
    whole = part.new_zeros((*tensor.shape, part.element_size()), dtype=torch.uint8)
    if part.numel():
        positions = np.ix_(*(indices.get(dim, np.arange(size)) for dim, size in enumerate(tensor.shape)))
        data = part.contiguous().view(-1).view(torch.uint8).view(*part.shape, -1)
        whole[tuple(map(torch.from_numpy, positions))] = data
    placements = list(tensor.placements)
    for axis, placement in enumerate(placements):
        if not placement.is_replicate():
            dist.all_reduce(whole, group=tensor.device_mesh.get_group(axis))
            placements[axis] = live.dtensor_package().Shard(placement.dim)
    return live.distributed_like(whole.view(tensor.dtype).squeeze(-1), tensor, placements)
