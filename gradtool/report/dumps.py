"""What the per-dump reports share: a record for each dump, with a row for each tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from gradtool.dumps.dump import Dump
from gradtool.errors import FileError
from gradtool.names import counted, some_of
from gradtool.report.formats import Record, Report, StreamedRecord
from gradtool.report.screen import Screen
from gradtool.report.table import Row, draw_table
from gradtool.report.text import order_key
from gradtool.summary import Summary, summed_orders

ALARM = "red"
TOTAL = "bold"


class Orders:
    """The norms to report."""

    def __init__(self, orders: Sequence[float]) -> None:
        self.by_key = {order_key(p): p for p in orders}
        self.first = orders[0]
        self.summed = summed_orders(orders)

    def record(self, summary: Summary) -> Record:
        """The contract's S."""
        finite = {key: summary.finite_norm(p) for key, p in self.by_key.items()}
        norms = {key: summary.norm(p) for key, p in self.by_key.items()} if summary.nonfinite else finite
        return {
            "numel": summary.numel,
            "nan": summary.nan,
            "posinf": summary.posinf,
            "neginf": summary.neginf,
            "norms": norms,
            "finite_norms": finite,
        }


def nonfinite_in(record: Record) -> int:
    return int(record["nan"] + record["posinf"] + record["neginf"])


def count_cells(record: Record) -> list[str]:
    if not (record["nan"] or record["posinf"] or record["neginf"]):
        return ["0", "0", "0"]
    return [f"{record['nan']:,}", f"{record['posinf']:,}", f"{record['neginf']:,}"]


COUNT_HEADINGS = ("NaN", "+Inf", "-Inf")


def dump_record(dump: Dump, **fields: Any) -> StreamedRecord:
    return StreamedRecord(
        path=dump.path,
        partial=dump.partial,
        lost=list(dump.lost),
        role=dump.role and dump.role.value,
        **fields,
    )


def error_records(errors: Sequence[FileError]) -> Callable[[], list[Record]]:
    return lambda: [{"path": error.path, "error": error.cause} for error in errors]


def title_of(record: Record) -> str:
    role = f" ({record['role']})" if record.get("role") else ""
    return str(record["path"]) + role + (" (PARTIAL)" if record["partial"] else "")


def draw_title(screen: Screen, record: Record, detail: str = "") -> None:
    screen.line(title_of(record) + (f": {detail}" if detail else ""), TOTAL)
    if record["lost"]:
        screen.line(f"lost {counted(len(record['lost']), 'tensor')}: {some_of(record['lost'], 20)}", ALARM)


def dumps_report(
    records: Iterator[StreamedRecord],
    errors: Sequence[FileError],
    draw: Callable[[Screen, Iterator[StreamedRecord]], None],
    **fields: Any,
) -> Report:
    """`errors` fills as the records are drawn. Nothing is drawn if every dump fails."""

    def draw_any(screen: Screen) -> None:
        if (first := next(records, None)) is not None:
            draw(screen, chain([first], records))

    rows = (
        {"path": record["path"], **row, "partial": record["partial"]}
        | ({"role": record["role"]} if "role" in record else {})
        for record in records
        for row in record["tensors"]
    )
    return Report(StreamedRecord(dumps=records, **fields, errors=error_records(errors)), rows, draw_any)


def each_apart(
    draw: Callable[[Screen, Iterator[StreamedRecord]], None], *, many: bool
) -> Callable[[Screen, Iterator[StreamedRecord]], None]:
    """One file gives a record for each of its roles, and each is drawn as a single dump is."""

    def draw_each(screen: Screen, records: Iterator[StreamedRecord]) -> None:
        for at, record in enumerate(records):
            if at:
                screen.line()
            draw(screen, iter([record]))

    return draw if many else draw_each


def draw_figures(
    screen: Screen,
    records: Iterable[StreamedRecord],
    many: bool,
    headings: Sequence[str],
    figures: Callable[[Record], Row],
    *,
    total: Callable[[StreamedRecord], Record] = lambda record: record["total"],
    described: Sequence[tuple[str, Callable[[Record], str]]] = (),
    ends_in_text: bool = False,
) -> StreamedRecord:
    """One dump gets a row for each tensor, and a total; many get a row each. Returns the last record.

    `described` gives the columns that only a tensor has, between its name and its figures.
    """
    last: list[StreamedRecord] = []

    def dump_rows() -> Iterator[Row]:
        for record in records:
            last[:] = [record]
            cells, style = figures(total(record))
            yield Row([title_of(record), *cells], style)

    def tensor_rows(record: StreamedRecord) -> Iterator[Row]:
        for row in record["tensors"]:
            cells, style = figures(row)
            yield Row([row["name"], *[cell(row) for _, cell in described], *cells], style)
        cells, style = figures(total(record))
        yield Row(
            ["total (PARTIAL)" if record["partial"] else "total", *[""] * len(described), *cells],
            f"{TOTAL} {style}".strip(),
        )

    if many:
        names = (0, len(headings)) if ends_in_text else (0,)
        draw_table(screen, ["dump", *headings], dump_rows(), left=names, names=names)
        return last[0]
    (record,) = records
    draw_title(screen, record)
    draw_table(
        screen,
        ["name", *(heading for heading, _ in described), *headings],
        tensor_rows(record),
        left=range(len(described) + 1),
    )
    return record
