"""The ranks that hold one model between them, as slices or as copies. Each stage of a pipeline has its own team."""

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
class Team:
    rank: int | None  # this one; None outside a process group
    world: int
    ranks: tuple[int, ...]  # in order
    is_sharded: bool  # else each rank has the whole model

    @property
    def first(self) -> int:
        """It writes the journal, and whatever several ranks have copies of."""
        return self.ranks[0]

    @property
    def is_first(self) -> bool:
        return (self.rank or 0) == self.first

    @property
    def label(self) -> int | None:
        """The rank that its files are named after, if the job has other teams."""
        return None if len(self.ranks) == self.world else self.first

    def spanning(self, groups: Iterable[frozenset[int]], *, is_sharded: bool) -> Team:
        """With the ranks of these groups, each of which has this rank."""
        ranks = frozenset(self.ranks)
        for group in sorted(groups, key=lambda group: (-len(group), sorted(group))):
            ranks = _spanned(ranks, group, self.rank or 0, self.world)
        return replace(self, ranks=tuple(sorted(ranks)), is_sharded=is_sharded and len(ranks) > 1)

    def slices_record(
        self, record: Provenance, order: tuple[str, ...], shapes: Mapping[str, Shape]
    ) -> Provenance:
        """For the file of this rank's slices."""
        ranks = None if self.label is None else self.ranks
        return replace(record, order=order, rank=self.rank, world_size=self.world, ranks=ranks, shapes=shapes)


def ranks_in(group: Any) -> frozenset[int]:
    return frozenset(dist.get_process_group_ranks(group or dist.group.WORLD))


def team_of(model: nn.Module, wrapper: nn.Module | None = None) -> Team:
    """Asks no other rank. It refuses a model whose slices it cannot place."""
    parameters = {name: as_distributed(value, value) for name, value in named_parameters(model).items()}
    rank, world = rank_and_world()
    if rank is None or world is None:
        return Team(None, 1, (0,), False)
    held = {
        name: value for name, value in parameters.items() if live.is_distributed(value) and is_held(value)
    }
    for name, parameter in held.items():
        if parameter.requires_grad:
            indices_of(parameter, name)
    meshes = {ranks_of(mesh) for mesh in {value.device_mesh for value in held.values()}}
    groups = meshes | set(map(ranks_in, _ddp_groups(wrapper or model)))
    return Team(rank, world, (rank,), False).spanning(
        groups, is_sharded=any(len(mesh) > 1 for mesh in meshes)
    )


def _spanned(ranks: frozenset[int], group: frozenset[int], rank: int, world: int) -> frozenset[int]:
    """Groups that cross at this rank are two axes of a grid, as under tensor parallel with DDP."""
    if group <= ranks:
        return ranks
    grid = frozenset(one + other - rank for one in ranks for other in group)
    if len(grid) < len(ranks) * len(group) or min(grid) < 0 or max(grid) >= world:
        raise UsageError(
            f"the model lies on ranks {some_of(sorted(ranks))} and on ranks {some_of(sorted(group))}, which neither "
            "nest nor form a grid; record its parts in folders of their own"
        )
    return grid


def _ddp_groups(model: nn.Module) -> Iterator[Any]:
    composable = sys.modules.get("torch.distributed._composable.replicate")
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            yield module.process_group
        elif composable and isinstance(module, composable.DDP):
            # It makes its DDP in the first forward pass.
            ddp = getattr(composable.replicate.state(module), "_ddp", None)
            yield from () if ddp is None else [ddp.process_group]
