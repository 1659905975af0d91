"""The report of `gradtool clip`."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gradtool.names import counted
from gradtool.ops.clip import Clipped, ClipReport
from gradtool.report.dumps import ALARM, draw_figures, dump_record
from gradtool.report.formats import Record, StreamedRecord
from gradtool.report.screen import Screen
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
    written: list[str] = []

    def total(record: StreamedRecord) -> Record:
        written.extend(record["written"])
        return record

    def figures(row: Record) -> Row:
        verdict = "yes" if row["was_clipped"] else "no"
        if row["refused"] and row["nonfinite"]:
            verdict = "refused"
        cells = [number(row["original_norm"]), number(row["clipped_norm"]), verdict, f"{row['nonfinite']:,}"]
        return Row(cells, ALARM if row["nonfinite"] else "")

    draw_figures(
        screen, records, many, ["original norm", "clipped norm", "clipped", "nonfinite"], figures, total=total
    )
    done = stats()
    screen.line()
    screen.line(
        f"clipped {done.total_clipped:,} of {counted(done.total_tensors_processed, 'tensor')} "
        f"in {counted(done.total_clip_calls, 'dump')}; mean clip ratio {number(done.avg_clip_ratio, 4)}"
    )
    if written:
        screen.line(f"wrote {written[0] if len(written) == 1 else counted(len(written), 'file')}")
    else:
        screen.line("nothing was written")
