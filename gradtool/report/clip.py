"""The report of `gradtool clip`."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gradtool.names import counted
from gradtool.ops.clip import Clipped, ClipReport
from gradtool.report.dumps import draw_dump_table, draw_tensor_table, dump_record
from gradtool.report.formats import Record, StreamedRecord
from gradtool.report.screen import ALARM, Screen
from gradtool.report.table import Row
from gradtool.report.text import number
from gradtool.strategies import ClipperStats


def _figures(clipped: Clipped) -> Record:
    result = clipped.result
    return {
        "original_norm": result.original_norm,
        "clipped_norm": result.clipped_norm,
        "was_clipped": result.was_clipped,
        "nonfinite": clipped.nonfinite,
        "underflowed": clipped.underflowed,
    }


def clip_record(report: ClipReport) -> StreamedRecord:
    rows = (
        {"name": tensor.result.tensor_id, **_figures(tensor), "refused": report.refused}
        for tensor in report.tensors
    )
    return dump_record(
        report.dump, **_figures(report.total), refused=report.refused, written=report.written, tensors=rows
    )


def draw_clip(
    screen: Screen, records: Iterator[StreamedRecord], *, many: bool, stats: Callable[[], ClipperStats]
) -> None:
    """Draws the table, and then the totals. `stats` is complete only once all records have been read."""
    written: list[str] = []

    def noting_files() -> Iterator[StreamedRecord]:
        for record in records:
            written.extend(record["written"])
            yield record

    headings = ["original norm", "clipped norm", "clipped", "nonfinite"]
    if many:
        draw_dump_table(screen, noting_files(), headings, _cells)
    else:
        (record,) = noting_files()
        draw_tensor_table(screen, record, headings, _cells, with_shapes=False)
    totals = stats()
    screen.line()
    screen.line(
        f"clipped {totals.total_clipped:,} of {counted(totals.total_tensors_processed, 'tensor')} "
        f"in {counted(totals.total_clip_calls, 'dump')}; mean clip ratio {number(totals.avg_clip_ratio, 4)}"
    )
    if written:
        screen.line(f"wrote {written[0] if len(written) == 1 else counted(len(written), 'file')}")
    else:
        screen.line("nothing was written")


def _cells(row: Record) -> Row:
    outcome = "yes" if row["was_clipped"] else "no"
    if row["refused"] and row["nonfinite"]:
        outcome = "refused"
    cells = [number(row["original_norm"]), number(row["clipped_norm"]), outcome, f"{row['nonfinite']:,}"]
    return Row(cells, ALARM if row["nonfinite"] else "")
