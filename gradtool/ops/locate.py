"""Finds where a tensor's NaN and Inf entries are, as indices in the whole tensor, for `gradtool check`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gradtool.dtypes import DType
from gradtool.dumps.dump import Tensor
from gradtool.engines.base import Engine, Request
from gradtool.execution.chunks import Chunk
from gradtool.execution.measure import summarize_chunk
from gradtool.execution.stored import load
from gradtool.formats.header import Shape, Slice
from gradtool.summary import Summary, merge

if TYPE_CHECKING:
    from gradtool.engines.places import Places

_MAX_LISTED = 100  # whole rows or columns


class Located(NamedTuple):
    """Where a tensor's nonfinite entries are. A full row (axis 0) or column (axis 1) is nonfinite throughout."""

    summary: Summary
    indices: tuple[Shape, ...] = ()  # the first few, in row-major order
    pattern: str | None = None  # all, rows, columns, rows and columns, or scattered
    full_rows: tuple[int, ...] = ()
    full_row_count: int = 0
    full_columns: tuple[int, ...] = ()
    full_column_count: int = 0


class _Part(NamedTuple):
    summary: Summary
    places: Places | None


class Locate(NamedTuple):
    """The `Measure` that gives a `Located` per tensor. On finite data it costs only the norms, with no numpy."""

    request: Request
    most_indices: int = 5

    def chunk_elements(self, engine: Engine, dtype: DType) -> int:
        return engine.chunk_elements(dtype, small=False)

    def spans(self, engine: Engine, chunk: Chunk[Slice]) -> list[_Part]:
        summaries, data = summarize_chunk(engine, chunk, self.request)
        dtype, parts = chunk.dtype, []
        for summary, (piece, start, within) in zip(summaries, chunk.places(), strict=True):
            places = None
            if summary.nonfinite:
                from gradtool.engines.places import find_places, nonfinite_mask

                data = load(engine, chunk) if data is None else data
                mask = nonfinite_mask(
                    engine, data[dtype.nbytes(within.start) : dtype.nbytes(within.stop)], dtype, summary
                )
                places = find_places(mask, start, piece.shape, piece.offsets, self.most_indices)
            parts.append(_Part(summary, places))
        return parts

    def merge(self, parts: Sequence[_Part]) -> _Part:
        found = [part.places for part in parts if part.places]
        places = found[0].merged(found[1:], self.most_indices) if found else None
        return _Part(merge([part.summary for part in parts], self.request.orders), places)

    def finish(self, tensor: Tensor, whole: _Part) -> Located:
        summary, places = whole
        if places is None:
            return Located(summary)
        rows, columns = places.full(tensor.shape)
        in_rows = len(rows) * tensor.numel // tensor.shape[0] if rows else 0
        in_columns = len(columns) * tensor.numel // tensor.shape[1] if columns else 0
        pattern_by_count = {
            in_rows + in_columns - in_rows * in_columns // tensor.numel: "rows and columns",
            in_columns: "columns",
            in_rows: "rows",
            tensor.numel: "all",
        }
        pattern = pattern_by_count.get(summary.nonfinite, "scattered")
        listed_rows, listed_columns = tuple(rows[:_MAX_LISTED]), tuple(columns[:_MAX_LISTED])
        return Located(summary, places.indices, pattern, listed_rows, len(rows), listed_columns, len(columns))
