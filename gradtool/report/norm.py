"""The report of `gradtool norm`."""

from __future__ import annotations

from collections.abc import Iterator

from gradtool.execution.scan import Scan
from gradtool.report.dumps import (
    COUNT_HEADINGS,
    Orders,
    count_cells,
    draw_dump_table,
    draw_tensor_table,
    dump_record,
    nonfinite_in,
    spaced,
)
from gradtool.report.formats import Record, StreamedRecord
from gradtool.report.listing import Listing
from gradtool.report.screen import ALARM, Screen
from gradtool.report.table import Row
from gradtool.report.text import exact, norm_text, percent
from gradtool.summary import Summary, merge


def norm_record(scan: Scan[Summary], loss_scale: float, orders: Orders, listing: Listing) -> StreamedRecord:
    """Returns a dump's total and per-tensor norms, with the loss scale divided out."""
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
    def cells_of(row: Record) -> Row:
        cells = [norm_text(value, key) for key, value in row["norms"].items()]
        if not many:
            cells.append(percent(row["share"]) if "share" in row else "")
        return Row([*cells, *count_cells(row)], ALARM if nonfinite_in(row) else "")

    norms = [f"p={key}" for key in orders.by_key]
    if many:
        draw_dump_table(screen, records, [*norms, *COUNT_HEADINGS], cells_of)
        return
    for record in spaced(screen, records):
        draw_tensor_table(screen, record, [*norms, "share", *COUNT_HEADINGS], cells_of)


def draw_totals(screen: Screen, records: Iterator[StreamedRecord]) -> None:
    """Draws `--total`: a line of bare numbers for each dump."""
    for record in records:
        screen.line(" ".join(map(exact, record["total"]["norms"].values())))
