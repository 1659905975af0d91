"""Which part of a distributed tensor this rank holds."""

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
    """Along one axis of the mesh: each of `blocks` is cut into `parts`, of which this rank keeps one."""

    parts: int
    at: int
    blocks: int


def ranks_of(mesh: Any) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())


def is_held(tensor: Any) -> bool:
    """A DTensor also exists on the ranks outside its mesh, with no values."""
    return not live.is_distributed(tensor) or tensor.device_mesh.get_coordinate() is not None


def is_in_copy_of(tensor: Any, rank: int, holder: int) -> bool:
    """Whether this rank's part and the holder's are parts of the same copy of the tensor."""
    if not live.is_distributed(tensor):
        return rank == holder
    mesh = tensor.device_mesh
    return any(
        all(
            here == there
            for here, there, placement in zip(mesh.get_coordinate(), place, tensor.placements, strict=True)
            if placement.is_replicate()
        )
        for place in (mesh.mesh == holder).nonzero().tolist()
    )


def indices_of(tensor: Any, name: str = "a DTensor") -> dict[int, Indices]:
    """For each dimension that is split, where this rank's values lie in the whole.

    torch's own offsets take every shard for one box, which a strided shard is not.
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
        raise UsageError(f"{name} has a local shape of {shape}, but its placements call for {expected}")
    return indices


def indices_within(indices: Indices, shape: Sequence[int], kept: Sequence[Indices]) -> Indices:
    """From flat indices of a whole tensor to those of the part that keeps these of each dimension. -1 if outside."""
    local, is_inside = np.zeros_like(indices), np.ones(len(indices), bool)
    for along, size, own in zip(np.unravel_index(indices, shape) if shape else (), shape, kept, strict=True):
        places = np.full(size, -1)
        places[own] = np.arange(len(own))
        local, is_inside = local * len(own) + places[along], is_inside & (places[along] >= 0)
    return np.where(is_inside, local, -1)


def _chunk(indices: Indices, parts: int, at: int) -> Indices:
    """As `torch.chunk`: the last parts may be short or empty."""
    size = -(-len(indices) // parts)
    return indices[at * size : (at + 1) * size]


def _cuts_of(tensor: Any, name: str = "a DTensor") -> dict[int, list[_Cut]]:
    mesh, cuts = tensor.device_mesh, dict[int, list[_Cut]]()
    for axis, placement in enumerate(tensor.placements):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            cut = _Cut(mesh.size(axis), mesh.get_coordinate()[axis], getattr(placement, "split_factor", 1))
            cuts.setdefault(placement.dim % tensor.ndim, []).append(cut)
        elif not (placement.is_replicate() or placement.is_partial()):
            raise UsageError(f"{name} is placed as {placement!r}, whose slices gradtool cannot locate")
    return {dim: _in_order(its_cuts) for dim, its_cuts in cuts.items()}


def _in_order(cuts: list[_Cut]) -> list[_Cut]:
    """FSDP2 strides its shards only to say that it cut after tensor parallel, whose axis comes later in the mesh."""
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
    """Of a part that is one box."""
    indices = indices_of(tensor)
    return tuple(int(indices[dim][0]) if len(indices.get(dim, ())) else 0 for dim in range(tensor.ndim))


def is_strided(tensor: Any) -> bool:
    """Whether this rank's part is more than one box of the whole."""
    cuts = _cuts_of(tensor).values() if live.is_distributed(tensor) and is_held(tensor) else ()
    return any(cut.blocks != 1 for its_cuts in cuts for cut in its_cuts)


def in_boxes(tensor: Any) -> Any:
    """The same values, with one box on each rank. Every rank of its mesh calls it: strided shards are dealt anew."""
    if not is_strided(tensor):
        return tensor
    part, indices = live.local(tensor), indices_of(tensor)
    # As bytes, of which all other ranks add zeros, so that no bit changes.
    whole = part.new_zeros((*tensor.shape, part.element_size()), dtype=torch.uint8)
    if part.numel():
        places = np.ix_(*(indices.get(dim, np.arange(size)) for dim, size in enumerate(tensor.shape)))
        data = part.contiguous().view(-1).view(torch.uint8).view(*part.shape, -1)
        whole[tuple(map(torch.from_numpy, places))] = data
    placements = list(tensor.placements)
    for axis, placement in enumerate(placements):
        if not placement.is_replicate():
            dist.all_reduce(whole, group=tensor.device_mesh.get_group(axis))
            placements[axis] = live.dtensor_package().Shard(placement.dim)
    return live.distributed_like(whole.view(tensor.dtype).squeeze(-1), tensor, placements)
