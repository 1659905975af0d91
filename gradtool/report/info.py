"""The report of `gradtool info`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from gradtool.dumps.dump import Dump, Tensor
from gradtool.names import counted, shortened
from gradtool.report.dumps import draw_figures, dump_record
from gradtool.report.formats import Record, StreamedRecord
from gradtool.report.listing import DESCRIBED, identity
from gradtool.report.screen import Screen
from gradtool.report.table import Row
from gradtool.report.text import size_text


def info_record(dump: Dump, tensors: list[Tensor]) -> StreamedRecord:
    total = {
        "tensors": len(tensors),
        "numel": sum(tensor.numel for tensor in tensors),
        "bytes": sum(tensor.nbytes for tensor in tensors),
        "dtypes": dict(Counter(tensor.dtype.name for tensor in tensors)),
    }
    return dump_record(
        dump,
        files=[file.path for file in dump.files],
        step=dump.step,
        rank=dump.rank,
        loss_scale=dump.loss_scale,
        metadata=dump.metadata,
        total=total,
        tensors=(
            {**identity(tensor), "numel": tensor.numel, "bytes": tensor.nbytes, "slices": len(tensor.slices)}
            for tensor in tensors
        ),
    )


def draw_info(screen: Screen, records: Iterator[StreamedRecord], *, many: bool) -> None:
    def figures(row: Record) -> Row:
        counts = [f"{row['tensors']:,}", " ".join(row["dtypes"])] if many else []
        return Row([*counts, f"{row['numel']:,}", size_text(row["bytes"])])

    headings = [*(["tensors", "dtypes"] if many else []), "elements", "size"]
    record = draw_figures(screen, records, many, headings, figures, described=DESCRIBED)
    if many:
        return
    known = [
        f"{key.replace('_', ' ')} {record[key]:.12g}"
        for key in ("step", "rank", "loss_scale")
        if record[key] is not None
    ]
    screen.line()
    screen.line(
        ", ".join(
            [
                f"{counted(record['total']['tensors'], 'tensor')} in {counted(len(record['files']), 'file')}",
                *known,
            ]
        )
    )
    for key, text in sorted(record["metadata"].items()):
        screen.line(f"  {key}: {shortened(text)}")
