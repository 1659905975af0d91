"""Measures this rank's shard of each gradient, and merges the results of several ranks. It starts no collective."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradtool.engines.base import Request
from gradtool.engines.summary_table import NAN, ZEROS, SummaryTable
from gradtool.formats.torch_tensors import STORED_TYPES
from gradtool.runs.snapshot import SNAPSHOT_ORDERS, Layout
from gradtool.summary import Summary
from gradtool.training import live
from gradtool.training.summaries import summarize

REQUEST = Request(SNAPSHOT_ORDERS)


@dataclass(frozen=True)
class GradientStats:
    """One summary per named gradient: of this rank's shards, or of the whole tensors once merged across ranks."""

    layout: Layout  # names, dtypes and global shapes
    table: SummaryTable
    holders: tuple[int, ...]  # for each tensor, the first rank of the replica that was measured
    # For each Partial DTensor, whose norm needs the sum over ranks: the first of those ranks, and this rank's term.
    terms: Mapping[str, tuple[int, Tensor]] = field(default_factory=dict)

    @cached_property
    def total(self) -> Summary:
        return self.table.total()

    @property
    def nonfinite(self) -> NDArray[Any]:
        """The number of NaN and Inf entries in each tensor."""
        return np.asarray(self.table.rows[:, NAN:ZEROS].sum(axis=1))

    def pick(self, rows: Sequence[int]) -> GradientStats:
        """The subset with only the tensors at these positions."""
        table = SummaryTable(self.table.rows[list(rows)], self.table.orders)
        return GradientStats(self.layout.subset(rows), table, tuple(self.holders[row] for row in rows))


def layout_of(tensors: Mapping[str, Tensor]) -> Layout:
    """The tensors' names, dtypes and shapes, in order."""
    dtypes = map(_dtype_name, map(attrgetter("dtype"), tensors.values()))
    return Layout(
        tuple(tensors), tuple(dtypes), tuple(map(attrgetter("shape"), tensors.values())), ordered=True
    )


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    return STORED_TYPES[dtype].name if dtype in STORED_TYPES else str(dtype)


def local_figures(
    gradients: Mapping[str, Tensor], rank: int, table: SummaryTable | None = None
) -> GradientStats:
    """Measures this rank's shard of each gradient. Pass their summaries as `table` if they are already known."""
    layout, parts = layout_of(gradients), list[Any](gradients.values())
    holders, terms = [rank] * len(parts), {}
    for at in live.dtensor_positions(parts):
        tensor, parts[at] = parts[at], live.local(parts[at])
        placements = tensor.placements
        holders[at] = _first_rank(tensor, [not placement.is_replicate() for placement in placements])
        if live.is_partial(tensor):
            averaged = [getattr(placement, "reduce_op", None) == "avg" for placement in placements]
            count = math.prod(compress(tensor.device_mesh.shape, averaged))
            first = _first_rank(tensor, [placement.is_partial() for placement in placements])
            terms[layout.names[at]] = first, parts[at].cpu() / count
    return GradientStats(layout, table or summarize(parts, REQUEST), tuple(holders), terms)


def _first_rank(tensor: Any, axes: Sequence[bool]) -> int:
    """The first of the ranks whose mesh coordinates differ from this rank's only along the marked axes."""
    coordinate = tensor.device_mesh.get_coordinate() or [0] * len(axes)
    first = tuple(0 if axis else at for axis, at in zip(axes, coordinate, strict=True))
    return int(_mesh_ranks(tensor.device_mesh)[first])


@cache
def _mesh_ranks(mesh: Any) -> NDArray[Any]:
    return np.array(mesh.mesh.tolist())


def combined(parts: Sequence[GradientStats]) -> GradientStats:
    """Merges the ranks' statistics into those of whole tensors. Of replicas, the one with most NaN and Inf is kept."""
    dtype_and_shape: dict[str, tuple[str, tuple[int, ...]]] = {}
    for layout in dict.fromkeys(part.layout for part in parts):
        dtype_and_shape |= zip(layout.names, zip(layout.dtypes, layout.shapes, strict=True), strict=True)
    positions = {name: at for at, name in enumerate(dtype_and_shape)}
    tensor_of_row = [positions[name] for part in parts for name in part.layout.names]
    holder_of_row = [holder for part in parts for holder in part.holders]
    table = SummaryTable(np.concatenate([part.table.rows for part in parts]), REQUEST.orders)
    _sum_terms(parts, table)
    # Rows with the same tensor and holder are shards of one replica.
    keys = np.array([tensor_of_row, holder_of_row]).T
    keys, replica_of_row, lengths = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    by_replica = table.rows[np.argsort(replica_of_row.ravel(), kind="stable")]
    replicas = SummaryTable(by_replica, table.orders).merged(lengths)
    ranked = np.lexsort((-replicas.rows[:, NAN:ZEROS].sum(axis=1), keys[:, 0]))
    chosen = ranked[np.unique(keys[ranked, 0], return_index=True)[1]]
    dtypes, shapes = zip(*dtype_and_shape.values(), strict=True)
    layout = Layout(tuple(dtype_and_shape), dtypes, shapes, ordered=True)
    return GradientStats(
        layout, SummaryTable(replicas.rows[chosen], table.orders), tuple(keys[chosen, 1].tolist())
    )


def _sum_terms(parts: Sequence[GradientStats], table: SummaryTable) -> None:
    """For each Partial DTensor, replaces the summaries of its terms with one summary of their sum."""
    sums: dict[tuple[str, int], list[tuple[int, Tensor]]] = {}
    start = 0
    for part in parts:
        for name, (first, term) in part.terms.items():
            sums.setdefault((name, first), []).append((start + part.layout.names.index(name), term))
        start += len(part.layout.names)
    for summands in sums.values():
        rows, terms = zip(*summands, strict=True)
        table.rows[list(rows)] = SummaryTable.empty(1, table.orders).rows
        table.rows[rows[0]] = summarize([torch.stack(terms).sum(0)], REQUEST).rows[0]
