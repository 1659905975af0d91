"""The report of `gradtool norm`."""

from __future__ import annotations

from collections.abc import Iterator

from gradtool.execution.scan import Scan
from gradtool.report.dumps import (
    ALARM,
    COUNT_HEADINGS,
    Orders,
    count_cells,
    draw_figures,
    dump_record,
    nonfinite_in,
)
from gradtool.report.formats import Record, StreamedRecord
from gradtool.report.listing import DESCRIBED, Listing
from gradtool.report.screen import Screen
from gradtool.report.table import Row
from gradtool.report.text import exact, norm_text, percent
from gradtool.summary import Summary, merge


def norm_record(scan: Scan[Summary], loss_scale: float, orders: Orders, listing: Listing) -> StreamedRecord:
    summed, p = orders.summed, orders.first
    whole = merge(scan.results, summed)

    def rows() -> Iterator[Record]:
        for row, summary in listing.rows(
            scan.tensors, scan.results, lambda parts: merge(parts, summed), lambda summary: summary, p
        ):
            yield {**row, **orders.record(summary.unscaled(loss_scale)), "share": summary.share_of(whole, p)}

    return dump_record(
        scan.dump, loss_scale=loss_scale, total=orders.record(whole.unscaled(loss_scale)), tensors=rows()
    )


def draw_norms(screen: Screen, records: Iterator[StreamedRecord], *, many: bool, orders: Orders) -> None:
    def figures(row: Record) -> Row:
        cells = [norm_text(value, key) for key, value in row["norms"].items()]
        if not many:
            cells.append(percent(row["share"]) if "share" in row else "")
        return Row([*cells, *count_cells(row)], ALARM if nonfinite_in(row) else "")

    headings = [*(f"p={key}" for key in orders.by_key), *([] if many else ["share"]), *COUNT_HEADINGS]
    draw_figures(screen, records, many, headings, figures, described=DESCRIBED)


def draw_totals(screen: Screen, records: Iterator[StreamedRecord]) -> None:
    for record in records:
        screen.line(" ".join(map(exact, record["total"]["norms"].values())))
