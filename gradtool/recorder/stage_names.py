"""Tells copies of a tensor from different tensors that ranks give the same name, as pipeline stages do."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradtool.recorder.stacks.plain import PlainStack
from gradtool.training import live
from gradtool.training.figures import Figures

_SAMPLE = 64  # of each weight's first values: enough to tell a copy from another tensor


class RankChecksums(NamedTuple):
    """Of one rank's part of the model."""

    weights: Mapping[str, tuple[int, int]]  # checksums of where this rank's slice lies, and of its values
    gradients: int


def rank_checksums(stack: PlainStack, figures: Figures) -> RankChecksums:
    checksums = {
        name: (zlib.crc32(repr(place).encode()), zlib.crc32(_first_values(values)))
        for name, values in stack.values(figures.layout.names).items()
        if (place := stack.place_of(name))
    }
    return RankChecksums(checksums, zlib.crc32(figures.table.rows.tobytes()))


def _first_values(weight: Tensor) -> bytes:
    """Nothing of a subclass, such as a float8 wrapper, which may not have them as plain memory."""
    part = live.local(weight)
    if type(part) is not Tensor or part.layout != torch.strided:
        return b""
    return repr(next(live.blocks(part, _SAMPLE)).tolist()).encode()


def false_copy(members: Sequence[RankChecksums]) -> str | None:
    """A weight that differs between ranks that should have copies of it."""
    seen: dict[tuple[str, int], int] = {}
    for member in members:
        for name, (place, values) in member.weights.items():
            if seen.setdefault((name, place), values) != values:
                return name
    return None


def prefixes(teams: Mapping[int, Sequence[RankChecksums]]) -> dict[int, str]:
    """By team, what goes before its names. Stages often number their layers from 0 each."""
    firsts = {team: members[0] for team, members in teams.items()}
    weights = {team: tuple(first.weights.items()) for team, first in firsts.items()}
    # Lone ranks with the same weights are data parallel by hand, whether or not they have reduced their gradients.
    if len(set(weights.values())) == 1 and all(len(members) == 1 for members in teams.values()):
        return {}
    parts: dict[object, int] = {}
    part_of = {
        team: parts.setdefault((weights[team], first.gradients), team) for team, first in firsts.items()
    }
    names = [name for team in parts.values() for name in firsts[team].weights]
    return {} if len(set(names)) == len(names) else {team: f"rank{part}." for team, part in part_of.items()}
