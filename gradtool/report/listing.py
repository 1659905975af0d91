"""Chooses the rows of a table of tensors: grouped, sorted and cut to the top few."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from gradtool.dumps.dump import Tensor
from gradtool.layers.grouping import Grouping, grouped
from gradtool.names import natural_key
from gradtool.report.formats import Record
from gradtool.summary import Summary

Result = TypeVar("Result")


class Listing(NamedTuple):
    """The choices of --sort, --top and --group-by or --group-depth."""

    sort: str | None = None  # by default `norm` if `top` is set, and else `order`
    top: int | None = None
    grouping: Grouping | None = None

    def rows(
        self,
        tensors: Sequence[Tensor],
        results: Sequence[Result],
        merge: Callable[[list[Result]], Result],
        summary_of: Callable[[Result], Summary],
        p: float,
    ) -> Iterable[tuple[Record, Result]]:
        """Returns the rows to show, each as its name, dtype and shape, and its result. `merge` adds up a group."""
        rows: Iterable[tuple[Record, Result]] = zip(map(tensor_record, tensors), results, strict=True)
        if self.grouping:
            rows = _group_rows(tensors, results, merge, self.grouping)
        sort = self.sort or ("norm" if self.top else "order")
        if sort != "order":
            rows = sorted(rows, key=lambda row: _sort_key(sort, row[0]["name"], summary_of(row[1]), p))
        return list(rows)[: self.top] if self.top else rows


def _sort_key(sort: str, name: str, summary: Summary, p: float) -> Any:
    if sort == "name":
        return natural_key(name)
    if sort == "norm":
        norm = summary.norm(p)
        return (0, 0.0) if math.isnan(norm) else (1, -norm)  # NaN first
    return -summary.numel if sort == "numel" else -summary.nonfinite


def _group_rows(
    tensors: Sequence[Tensor],
    results: Sequence[Result],
    merge: Callable[[list[Result]], Result],
    by: Grouping,
) -> Iterator[tuple[Record, Result]]:
    for name, indices in grouped((tensor.name for tensor in tensors), by).items():
        dtypes = {tensors[at].dtype.name for at in indices}
        row = {
            "name": name,
            "dtype": dtypes.pop() if len(dtypes) == 1 else "mixed",
            "shape": tensors[indices[0]].shape if len(indices) == 1 else None,
            "tensors": len(indices),
        }
        yield row, merge([results[at] for at in indices])


def tensor_record(tensor: Tensor) -> Record:
    return {"name": tensor.name, "dtype": tensor.dtype.name, "shape": tensor.shape}
