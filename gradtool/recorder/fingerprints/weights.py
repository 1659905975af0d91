"""Samples 256 fixed entries of each weight at each step, to estimate its norm, a fingerprint and its update's norm."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradtool.engines.base import Request
from gradtool.engines.summary_table import NUMEL
from gradtool.recorder.hooks.private import local_part
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.trace.operands import is_freed
from gradtool.runs.fingerprints import WEIGHT_ENTRIES
from gradtool.signals import Floats
from gradtool.training import live
from gradtool.training.summaries import summarize

_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# An aperiodic sequence of signs, so that no pattern in a weight's rows or columns lines up with it.
_SIGNS = np.where(np.arange(WEIGHT_ENTRIES) ** 2 * math.sqrt(2) % 1 < 0.5, 1.0, -1.0)


class WeightSums(NamedTuple):
    """Sums over this rank's sampled entries. Only their means are used, so replicated entries count once."""

    names: tuple[str, ...]
    numel: Floats  # of each whole weight
    sums: Floats  # a row each for the entries' squares, the entries times _SIGNS, and their changes' squares
    counts: Floats  # of each sum's terms

    @np.errstate(all="ignore")
    def figures(self) -> Floats:
        """Rows of the weights' L2 norms, fingerprints and update norms. NaN means unknown, and Inf nonfinite."""
        squares, signed, changes = self.sums / self.counts * self.numel
        # With this scale, two fingerprints differ by about the norm of the two weights' difference.
        fingerprint = signed * np.sqrt(np.minimum(self.numel, WEIGHT_ENTRIES) / self.numel)
        return np.stack([np.sqrt(squares), fingerprint, np.sqrt(changes)])


def merge_weight_sums(parts: Sequence[WeightSums]) -> WeightSums:
    """Adds up the sums of the ranks that share a model."""
    matching = [part for part in parts if part.names == parts[0].names]
    sums, counts = np.sum([(part.sums, part.counts) for part in matching], axis=0)
    return parts[0]._replace(sums=sums, counts=counts)


@live.without_function_modes()
def local_weights(stack: PlainStack, *, with_frozen: bool) -> dict[str, Tensor]:
    """This rank's part of each weight that has plain floating-point values."""
    names = None if with_frozen else [name for name, weight in stack.weights.items() if weight.requires_grad]
    parts = (
        (name, tensor if type(tensor) in live.PLAIN_TYPES else local_part(tensor))
        for name, tensor in stack.values(names).items()
    )
    return {
        name: part
        for name, part in parts
        if type(part) in live.PLAIN_TYPES
        and part.dtype in _DTYPES
        and part.layout is torch.strided
        and not is_freed(part)
    }


@live.without_function_modes()
def _signature(parts: Mapping[str, Tensor]) -> list[object]:
    return [(name, part.numel(), part.ndim, part.device, part.dtype) for name, part in parts.items()]


class WeightSampler:
    """Knows which entries of each weight this rank holds. It keeps no weight, so that the script can free them."""

    def __init__(self, stack: PlainStack, parts: Mapping[str, Tensor]) -> None:
        self._signature_seen, shapes = _signature(parts), stack.whole_shapes()
        kinds = {name: str((part.device, part.dtype)) for name, part in parts.items()}
        self._names = tuple(sorted(parts, key=kinds.__getitem__))
        self._group_sizes = [len(list(run)) for _, run in groupby(map(kinds.__getitem__, self._names))]
        self._numel = np.array([math.prod(shapes[name]) for name in self._names], float)
        self._positions: list[Tensor | None] = []  # None to take a short vector whole
        held = []  # for each weight, which of the 256 entries this rank has
        for name in self._names:
            part, numel = parts[name], math.prod(shapes[name])
            if part.numel() == numel:
                positions = live.sample_positions(numel, WEIGHT_ENTRIES, part.device)
                held.append(np.arange(len(positions)))
                self._positions.append(None if part.shape == positions.shape else positions)
            else:
                local = stack.local_indices(name, live.sample_indices(numel, WEIGHT_ENTRIES))
                held.append(np.flatnonzero((local >= 0) & (local < part.numel())))
                self._positions.append(torch.from_numpy(local[held[-1]]).to(part.device))
        self._counts = np.array(list(map(len, held)), int)
        self._signs = _SIGNS[np.concatenate([np.zeros(0, int), *held])]
        self.earlier: Floats | None = None  # the entries at the step before

    def fits(self, parts: Mapping[str, Tensor]) -> bool:
        """Whether the weights still have the sizes, devices and dtypes that this sampler was made for."""
        return _signature(parts) == self._signature_seen

    @live.without_function_modes()
    @torch.no_grad()
    def launch(self, parts: Mapping[str, Tensor]) -> Callable[[], Floats]:
        """Starts copying all weights' sampled entries to the host, concatenated."""
        picked = [
            parts[name] if positions is None else parts[name].take(positions)
            for name, positions in zip(self._names, self._positions, strict=True)
        ]
        copies, start = [], 0
        for count in self._group_sizes:
            copies.append(live.host_copy(torch.cat(picked[start : start + count])))
            start += count
        return lambda: np.concatenate([np.zeros(0), *(copy().double().numpy() for copy in copies)])

    @np.errstate(all="ignore")
    def sums(self, entries: Floats) -> WeightSums:
        sums, is_held = np.zeros((3, len(self._names))), self._counts > 0
        starts = (self._counts.cumsum() - self._counts)[is_held]
        entries = np.where(np.isnan(entries), np.inf, entries)
        changes = entries - (np.nan if self.earlier is None else self.earlier)
        for row, terms in enumerate((entries * entries, entries * self._signs, changes * changes)):
            sums[row, is_held] = np.add.reduceat(terms, starts)
        return WeightSums(self._names, self._numel, sums, np.tile(self._counts.astype(float), (3, 1)))

    def exact_sums(self, parts: Mapping[str, Tensor]) -> WeightSums:
        """Like `sums`, but each weight's sum of squares covers all its entries, since a sample can miss a few rows."""
        found = self.sums(self.launch(parts)())
        table = summarize([parts[name].detach() for name in self._names], Request((2.0,)))
        found.sums[0], found.counts[0] = table.norms(2) ** 2, table.rows[:, NUMEL]
        return found
