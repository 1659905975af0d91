"""Finds the ranks that together hold one model, as shards or as replicas."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch import nn

from gradtool.errors import UsageError
from gradtool.formats.header import Shape
from gradtool.formats.provenance import Provenance
from gradtool.names import some_of
from gradtool.training import live
from gradtool.training.gradients import as_distributed, named_parameters
from gradtool.training.ranks import rank_and_world
from gradtool.training.slices import indices_of, is_held, ranks_of


@dataclass(frozen=True)
class RankGroup:
    """The ranks that together hold one model. That is the whole job, unless it has pipeline stages."""

    rank: int | None  # this process's rank; None without a process group
    world: int  # the size of the whole job
    ranks: tuple[int, ...]  # sorted
    is_sharded: bool  # False if each rank has the whole model

    @property
    def first(self) -> int:
        """The lowest rank, which writes the journal and any data that several ranks have."""
        return self.ranks[0]

    @property
    def is_first(self) -> bool:
        return (self.rank or 0) == self.first

    @property
    def label(self) -> int | None:
        """The rank that goes in the file names of these ranks; None if they are the whole job."""
        return None if len(self.ranks) == self.world else self.first

    def spanning(self, groups: Iterable[frozenset[int]], *, is_sharded: bool) -> RankGroup:
        """A copy that also has the ranks of these process groups, each of which must contain this rank."""
        ranks = frozenset(self.ranks)
        for group in sorted(groups, key=lambda group: (-len(group), sorted(group))):
            ranks = _spanned(ranks, group, self.rank or 0, self.world)
        return replace(self, ranks=tuple(sorted(ranks)), is_sharded=is_sharded and len(ranks) > 1)

    def shard_metadata(
        self, record: Provenance, order: tuple[str, ...], shapes: Mapping[str, Shape]
    ) -> Provenance:
        """The metadata for the file that holds this rank's shards."""
        ranks = None if self.label is None else self.ranks
        return replace(record, order=order, rank=self.rank, world_size=self.world, ranks=ranks, shapes=shapes)


def ranks_in(group: Any) -> frozenset[int]:
    """The global ranks of a process group. None means the default group."""
    return frozenset(dist.get_process_group_ranks(group or dist.group.WORLD))


def rank_group_of(model: nn.Module, wrapper: nn.Module | None = None) -> RankGroup:
    """Finds a model's ranks from its meshes and DDP groups, without communication. Raises for an unsupported layout."""
    parameters = {name: as_distributed(value, value) for name, value in named_parameters(model).items()}
    rank, world = rank_and_world()
    if rank is None or world is None:
        return RankGroup(None, 1, (0,), False)
    held = {
        name: value for name, value in parameters.items() if live.is_distributed(value) and is_held(value)
    }
    for name, parameter in held.items():
        if parameter.requires_grad:
            indices_of(parameter, name)
    meshes = {ranks_of(mesh) for mesh in {value.device_mesh for value in held.values()}}
    groups = meshes | set(map(ranks_in, _ddp_groups(wrapper or model)))
    return RankGroup(rank, world, (rank,), False).spanning(
        groups, is_sharded=any(len(mesh) > 1 for mesh in meshes)
    )


def _spanned(ranks: frozenset[int], group: frozenset[int], rank: int, world: int) -> frozenset[int]:
    """Joins two sets of ranks. If they cross at this rank they are axes of a grid, so the whole grid is returned."""
    if group <= ranks:
        return ranks
    grid = frozenset(row + column - rank for row in ranks for column in group)
    if len(grid) < len(ranks) * len(group) or min(grid) < 0 or max(grid) >= world:
        raise UsageError(
            f"parts of the model are on ranks {some_of(sorted(ranks))} and on ranks {some_of(sorted(group))}, which "
            "neither nest nor form a grid; give each part its own Recorder and folder"
        )
    return grid


def _ddp_groups(model: nn.Module) -> Iterator[Any]:
    composable = sys.modules.get("torch.distributed._composable.replicate")
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            yield module.process_group
        elif composable and isinstance(module, composable.DDP):
            # `replicate` creates its DDP only in the first forward pass.
            ddp = getattr(composable.replicate.state(module), "_ddp", None)
            yield from () if ddp is None else [ddp.process_group]
