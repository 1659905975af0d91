"""Tells replicas of a tensor from different tensors with the same name on several ranks, as in a pipeline."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradtool.recorder.stacks.plain import PlainStack
from gradtool.training import live
from gradtool.training.gradient_stats import GradientStats

_SAMPLE = 64  # values from the start of each weight, enough to tell a replica from another tensor


class RankChecksums(NamedTuple):
    """Checksums of one rank's part of the model, at the first step."""

    weights: Mapping[str, tuple[int, int]]  # by name: of the shard's position, and of its values
    gradients: int


def rank_checksums(stack: PlainStack, figures: GradientStats) -> RankChecksums:
    checksums = {
        name: (zlib.crc32(repr(place).encode()), zlib.crc32(_first_values(values)))
        for name, values in stack.values(figures.layout.names).items()
        if (place := stack.place_of(name))
    }
    return RankChecksums(checksums, zlib.crc32(figures.table.rows.tobytes()))


def _first_values(weight: Tensor) -> bytes:
    """The first values as bytes. Empty for a subclass such as a float8 wrapper, which may have no plain memory."""
    part = live.local(weight)
    if type(part) is not Tensor or part.layout != torch.strided:
        return b""
    return repr(next(live.blocks(part, _SAMPLE)).tolist()).encode()


def mismatched_replica(members: Sequence[RankChecksums]) -> str | None:
    """The name of a weight that differs between ranks that should hold replicas of it, or None."""
    seen: dict[tuple[str, int], int] = {}
    for member in members:
        for name, (place, values) in member.weights.items():
            if seen.setdefault((name, place), values) != values:
                return name
    return None


def prefixes(rank_groups: Mapping[int, Sequence[RankChecksums]]) -> dict[int, str]:
    """A prefix for each rank group's tensor names, if they clash, as when pipeline stages count layers from 0."""
    firsts = {rank_group: members[0] for rank_group, members in rank_groups.items()}
    weights = {rank_group: tuple(first.weights.items()) for rank_group, first in firsts.items()}
    # Single ranks with equal weights are hand-written data parallelism, so their names mean the same tensors.
    if len(set(weights.values())) == 1 and all(len(members) == 1 for members in rank_groups.values()):
        return {}
    parts: dict[object, int] = {}
    part_of = {
        rank_group: parts.setdefault((weights[rank_group], first.gradients), rank_group)
        for rank_group, first in firsts.items()
    }
    names = [name for rank_group in parts.values() for name in firsts[rank_group].weights]
    return (
        {}
        if len(set(names)) == len(names)
        else {rank_group: f"rank{part}." for rank_group, part in part_of.items()}
    )
