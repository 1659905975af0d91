"""The report of `gradtool info`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from gradtool.dumps.dump import Dump, Tensor
from gradtool.names import counted, shortened
from gradtool.report.dumps import draw_dump_table, draw_tensor_table, dump_record
from gradtool.report.formats import Record, StreamedRecord
from gradtool.report.listing import tensor_record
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
            {
                **tensor_record(tensor),
                "numel": tensor.numel,
                "bytes": tensor.nbytes,
                "slices": len(tensor.slices),
            }
            for tensor in tensors
        ),
    )


def draw_info(screen: Screen, records: Iterator[StreamedRecord], *, many: bool) -> None:
    if many:
        draw_dump_table(screen, records, ["tensors", "dtypes", "elements", "size"], _dump_cells)
        return
    (record,) = records
    draw_tensor_table(screen, record, ["elements", "size"], _size_cells)
    facts = [f"{counted(record['total']['tensors'], 'tensor')} in {counted(len(record['files']), 'file')}"]
    for key in ("step", "rank", "loss_scale"):
        if record[key] is not None:
            facts.append(f"{key.replace('_', ' ')} {record[key]:.12g}")
    screen.line()
    screen.line(", ".join(facts))
    for key, text in sorted(record["metadata"].items()):
        screen.line(f"  {key}: {shortened(text)}")


def _size_cells(row: Record) -> Row:
    return Row([f"{row['numel']:,}", size_text(row["bytes"])])


def _dump_cells(total: Record) -> Row:
    return Row([f"{total['tensors']:,}", " ".join(total["dtypes"]), *_size_cells(total).cells])
