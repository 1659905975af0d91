"""Measures this rank's part of each gradient, and combines the parts of several ranks. It starts no collective."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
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
class Figures:
    layout: Layout  # with the whole shapes
    table: SummaryTable
    holders: tuple[int, ...]  # for each tensor, the first rank of the copy that was measured
    # Of a Partial DTensor, whose norm needs the sum: the first rank that has a term of it, and this rank's term.
    terms: Mapping[str, tuple[int, Tensor]] = field(default_factory=dict)

    @cached_property
    def total(self) -> Summary:
        return self.table.total()

    @property
    def nonfinite(self) -> NDArray[Any]:
        return np.asarray(self.table.rows[:, NAN:ZEROS].sum(axis=1))

    def pick(self, rows: Sequence[int]) -> Figures:
        table = SummaryTable(self.table.rows[list(rows)], self.table.orders)
        return Figures(self.layout.subset(rows), table, tuple(self.holders[row] for row in rows))


def layout_of(tensors: Mapping[str, Tensor]) -> Layout:
    dtypes = map(_dtype_name, map(attrgetter("dtype"), tensors.values()))
    return Layout(
        tuple(tensors), tuple(dtypes), tuple(map(attrgetter("shape"), tensors.values())), ordered=True
    )


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    return STORED_TYPES[dtype].name if dtype in STORED_TYPES else str(dtype)


def local_figures(gradients: Mapping[str, Tensor], rank: int, table: SummaryTable | None = None) -> Figures:
    """With a `table`, they have been measured, and only say how they are laid out."""
    layout, parts = layout_of(gradients), list[Any](gradients.values())
    holders, terms = [rank] * len(parts), {}
    for at in live.distributed_among(parts):
        tensor, parts[at] = parts[at], live.local(parts[at])
        holders[at] = _first_rank(tensor, [not one.is_replicate() for one in tensor.placements])
        if live.is_partial(tensor):
            sizes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
            count = int(np.prod([size for one, size in sizes if getattr(one, "reduce_op", None) == "avg"]))
            first = _first_rank(tensor, [one.is_partial() for one in tensor.placements])
            terms[layout.names[at]] = first, parts[at].cpu() / count
    return Figures(layout, table or summarize(parts, REQUEST), tuple(holders), terms)


def _first_rank(tensor: Any, axes: Sequence[bool]) -> int:
    """Of those that differ from this rank only along these axes of the tensor's mesh."""
    place = tensor.device_mesh.get_coordinate() or [0] * len(axes)
    return int(
        _ranks(tensor.device_mesh)[tuple(0 if axis else at for axis, at in zip(axes, place, strict=True))]
    )


@cache
def _ranks(mesh: Any) -> NDArray[Any]:
    return np.array(mesh.mesh.tolist())


def combined(parts: Sequence[Figures]) -> Figures:
    """The figures of the whole tensors. Where copies differ, the one with the most nonfinite entries counts."""
    kinds: dict[str, tuple[str, tuple[int, ...]]] = {}
    for layout in dict.fromkeys(part.layout for part in parts):
        kinds |= zip(layout.names, zip(layout.dtypes, layout.shapes, strict=True), strict=True)
    places = {name: at for at, name in enumerate(kinds)}
    keys = np.array(
        [
            [places[name] for part in parts for name in part.layout.names],
            [h for p in parts for h in p.holders],
        ]
    ).T
    table = SummaryTable(np.concatenate([part.table.rows for part in parts]), REQUEST.orders)
    _sum_terms(parts, table)
    keys, members, lengths = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    copies = SummaryTable(table.rows[np.argsort(members.ravel(), kind="stable")], table.orders).merged(
        lengths
    )
    ranked = np.lexsort((-copies.rows[:, NAN:ZEROS].sum(axis=1), keys[:, 0]))
    chosen = ranked[np.unique(keys[ranked, 0], return_index=True)[1]]
    dtypes, shapes = zip(*kinds.values(), strict=True)
    layout = Layout(tuple(kinds), dtypes, shapes, ordered=True)
    return Figures(layout, SummaryTable(copies.rows[chosen], table.orders), tuple(keys[chosen, 1].tolist()))


def _sum_terms(parts: Sequence[Figures], table: SummaryTable) -> None:
    """Replaces the rows of a sum's terms by one row of the sum."""
    sums: dict[tuple[str, int], list[tuple[int, Tensor]]] = {}
    start = 0
    for part in parts:
        for name, (first, term) in part.terms.items():
            sums.setdefault((name, first), []).append((start + part.layout.names.index(name), term))
        start += len(part.layout.names)
    for members in sums.values():
        rows, terms = zip(*members, strict=True)
        table.rows[list(rows)] = SummaryTable.of_nothing(1, table.orders).rows
        table.rows[rows[0]] = summarize([torch.stack(terms).sum(0)], REQUEST).rows[0]
