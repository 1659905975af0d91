"""The report of `gradtool combine`."""

from __future__ import annotations

from collections.abc import Iterator

from gradtool.ops.combine import Combination, Combined, merge_combined
from gradtool.report.dumps import (
    COUNT_HEADINGS,
    Orders,
    count_cells,
    draw_tensor_table,
    dumps_report,
    nonfinite_in,
)
from gradtool.report.formats import Record, Report, StreamedRecord
from gradtool.report.listing import tensor_record
from gradtool.report.screen import ALARM, Screen
from gradtool.report.table import Row
from gradtool.report.text import number


def combine_report(combination: Combination) -> Report:
    orders = Orders([2.0])

    def figures(combined: Combined) -> Record:
        return {
            **orders.record(combined.summary),
            "overflowed": combined.overflowed,
            "underflowed": combined.underflowed,
        }

    def cells(row: Record) -> Row:
        counts = [*count_cells(row), f"{row['overflowed']:,}", f"{row['underflowed']:,}"]
        return Row([number(row["norms"]["2"]), *counts], ALARM if nonfinite_in(row) else "")

    record = StreamedRecord(
        path=combination.path,
        partial=combination.partial,
        lost=combination.lost,
        total=figures(merge_combined([combined for _, combined in combination.tensors])),
        tensors=({**tensor_record(tensor), **figures(combined)} for tensor, combined in combination.tensors),
    )
    headings = ["p=2", *COUNT_HEADINGS, "overflowed", "underflowed"]

    def draw(screen: Screen, records: Iterator[StreamedRecord]) -> None:
        draw_tensor_table(screen, next(records), headings, cells)

    return dumps_report(iter([record]), [], draw)
