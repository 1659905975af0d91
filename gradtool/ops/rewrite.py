"""Copies a dump's files with some tensors edited, and measures the edited values as they are stored."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from gradtool.dtypes import U8
from gradtool.dumps.dump import Tensor
from gradtool.engines.base import Bytes, Engine, Request
from gradtool.engines.edits import Edit, RowScales, apply_edit
from gradtool.execution.chunks import Chunk
from gradtool.execution.measure import Fold
from gradtool.execution.runner import Runner
from gradtool.execution.stored import position_of, stored_chunks, stored_order
from gradtool.formats.header import Slice
from gradtool.storage.files import DumpFile
from gradtool.storage.writer import Output
from gradtool.strategies import Scale
from gradtool.summary import Summary, merge

if TYPE_CHECKING:
    from gradtool.engines.rows import AxisValues


class Stored(NamedTuple):
    """The measurements of an edited tensor, or of a part of it."""

    summary: Summary
    clamped: bool = False
    rows: AxisValues | None = None  # the row norms, after a RowScales edit


class Rewrite:
    """One pass over a dump. Call `copy` for each file, and then `results`."""

    def __init__(
        self, runner: Runner, tensors: Sequence[Tensor], edits: Mapping[str, Edit], request: Request
    ) -> None:
        self._runner, self._edits, self._request = runner, edits, request
        self._edited = [tensor for tensor in tensors if tensor.name in edits]
        self._fold: Fold[Stored, Stored] = Fold(self._edited, self._merge)
        self._slices = {
            file: list(slices) for file, slices in groupby(stored_order(self._edited)[0], lambda s: s.file)
        }
        self._by_rows = any(isinstance(edit.change, RowScales) for edit in edits.values())

    def touches(self, file: DumpFile) -> bool:
        """Whether the file holds an edited tensor."""
        return file in self._slices

    def copy(self, file: DumpFile, output: Output | None) -> None:
        """Writes the file with its edits, and all other bytes unchanged. With no output, it only measures."""
        engine, slices = self._runner.engine, self._slices.get(file, [])
        if output:
            slices = list(_with_gaps(file, slices))

        def work(chunk: Chunk[Slice]) -> list[Stored]:
            _, offset = position_of(chunk)
            buffer, parts = engine.buffer(chunk.nbytes), []
            file.read_into(offset, buffer)
            if chunk.dtype is not U8:
                data = engine.upload(buffer)
                parts = self._edit(engine, chunk, data)
                engine.download(data, buffer)
            if output:
                output.write_at(offset, buffer)
            return parts

        chunks = stored_chunks(slices, lambda dtype: engine.chunk_elements(dtype, small=dtype is not U8))
        nbytes = sum(piece.stop - piece.start for piece in slices)
        for chunk, parts in self._runner.map(
            work, chunks, nbytes, sequential=bool(output and output.sequential)
        ):
            if parts:
                self._fold.add((piece.name for piece in chunk.owners), chunk.spans, parts)

    def results(self) -> dict[str, Stored]:
        return {
            tensor.name: stored for tensor, stored in zip(self._edited, self._fold.results(), strict=True)
        }

    def _edit(self, engine: Engine, chunk: Chunk[Slice], data: Bytes) -> list[Stored]:
        dtype, edits = chunk.dtype, [self._edits[piece.name] for piece in chunk.owners]
        clamped: list[Any] = [False] * len(edits)
        if isinstance(edits[0].change, Scale) and edits.count(edits[0]) == len(edits):
            apply_edit(engine, data, dtype, edits[0])
        else:
            flags = {}
            for at, (edit, (piece, start, within)) in enumerate(zip(edits, chunk.places(), strict=True)):
                span = data[dtype.nbytes(within.start) : dtype.nbytes(within.stop)]
                if (flag := apply_edit(engine, span, dtype, _for_slice(edit, piece), start)) is not None:
                    flags[at] = flag
            for at, flag in zip(flags, engine.to_host(list(flags.values())), strict=True):
                clamped[at] = bool(flag)
        rows: Sequence[AxisValues | None] = [None] * len(edits)
        if self._by_rows:
            from gradtool.ops.row_norms import span_row_norms

            rows = span_row_norms(engine, chunk, engine.decode(data, dtype))
        return list(map(Stored, engine.summarize(data, dtype, chunk.spans, self._request), clamped, rows))

    def _merge(self, parts: Sequence[Stored]) -> Stored:
        rows = None
        if self._by_rows:
            from gradtool.ops.row_norms import RowNorms

            rows = RowNorms().merge([part.rows for part in parts if part.rows])
        summary = merge([part.summary for part in parts], self._request.orders)
        return Stored(summary, any(part.clamped for part in parts), rows)


def _for_slice(edit: Edit, piece: Slice) -> Edit:
    """Gives a per-row edit the row layout of this slice."""
    if not isinstance(edit.change, RowScales):
        return edit
    from gradtool.engines.rows import RowLayout

    return edit._replace(change=edit.change._replace(layout=RowLayout.of(piece.shape, piece.offsets)))


def _with_gaps(file: DumpFile, slices: list[Slice]) -> Iterator[Slice]:
    """Yields the slices, and the bytes around them as U8 slices. No edited tensor is U8, so those are just copied."""
    position = 0
    for piece in slices:
        if piece.start > position:
            yield Slice("", U8, (piece.start - position,), file, position)
        yield piece
        position = piece.stop
    if file.data_end > position:
        yield Slice("", U8, (file.data_end - position,), file, position)
