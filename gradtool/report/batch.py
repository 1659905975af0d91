"""The report of `gradtool batch`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from gradtool.batches.samples import Sample, range_of
from gradtool.batches.saved import SavedBatch
from gradtool.batches.tokenizer import Tokenizer
from gradtool.names import counted
from gradtool.report.dumps import ALARM, TOTAL
from gradtool.report.formats import Record, Report, StreamedRecord
from gradtool.report.screen import Screen
from gradtool.report.table import Row, draw_table
from gradtool.report.text import number, percent, shape_text

_SHOWN = 8  # samples in a table, unless --top says otherwise
_FIRST_TEXT, _OTHER_TEXTS = 2000, 200  # characters in a table
_LEADING = 5  # tokens
_COLUMNS: dict[str, tuple[str, Callable[[Record], str]]] = {
    "index": ("sample", lambda row: str(row["index"])),
    "share": ("share", lambda row: percent(row["share"])),
    "min": ("min", lambda row: number(row["min"])),
    "max": ("max", lambda row: number(row["max"])),
    "nonfinite": ("NaN or Inf", lambda row: f"{row['nonfinite']:,}"),
    "tokens": ("tokens", lambda row: number(row["tokens"])),
    "padding": ("padding", lambda row: number(row["padding"])),
    "distinct_tokens": ("distinct", lambda row: number(row["distinct_tokens"])),
    "commonest_token": ("commonest", lambda row: f"{row['commonest_count']} x id {row['commonest_token']}"),
    "label": ("label", lambda row: number(row["label"])),
    "ignored_labels": ("ignored labels", lambda row: f"{row['ignored_labels']} of {row['labels']}"),
    "same_as": ("same as", lambda row: number(row["same_as"])),
}


def batch_report(
    batch: SavedBatch, samples: Sequence[Sample], tokenizer: Tokenizer | None, top: int | None
) -> Report:
    inputs = [
        {
            "name": one.name,
            "micro_batch": one.micro_batch,
            "dtype": one.dtype,
            "shape": list(one.values.shape),
        }
        | range_of(one.values)._asdict()
        for one in batch.inputs
    ]
    records = map(partial(_record, tokenizer), samples[:top])
    document = StreamedRecord(
        step=batch.step,
        rank=batch.rank,
        tokenizer=tokenizer and tokenizer.path,
        inputs=inputs,
        samples=records,
    )
    return Report(document, records, partial(_draw, batch, inputs, samples, tokenizer, top or _SHOWN))


def _record(tokenizer: Tokenizer | None, sample: Sample) -> Record:
    tokens = sample.tokens
    counts = Counter(tokens or ())
    commonest, count = counts.most_common(1)[0] if counts else (None, None)
    return {
        "index": sample.number,
        "share": sample.share,
        "text": tokenizer.text_of(tokens) if tokenizer and tokens is not None else None,
        "min": sample.values.min,
        "max": sample.values.max,
        "nonfinite": sample.nonfinite,
        "tokens": None if tokens is None else len(tokens),
        "padding": sample.padding,
        "distinct_tokens": len(counts) or None,
        "commonest_token": commonest,
        "commonest_count": count,
        "label": sample.label,
        "labels": sample.labels,
        "ignored_labels": sample.ignored_labels,
        "label_text": tokenizer.text_of(sample.label_tokens) if tokenizer and sample.label_tokens else None,
        "same_as": sample.same_as,
        "positions": [
            {"position": at, "token": token, "share": share, "text": tokenizer and tokenizer.text_of([token])}
            for at, token, share in sample.leading
        ],
    }


def _draw(
    batch: SavedBatch,
    inputs: list[Record],
    samples: Sequence[Sample],
    tokenizer: Tokenizer | None,
    top: int,
    screen: Screen,
) -> None:
    rank = "" if batch.rank is None else f", rank {batch.rank}"
    screen.line(f"Step {batch.step}{rank}: {counted(len(samples), 'sample')}", TOTAL)
    draw_table(
        screen,
        ["input", "dtype", "shape", "min", "max", "NaN or Inf"],
        map(_input_row, inputs),
        left=(0, 1, 2),
    )
    if not (rows := [_record(tokenizer, sample) for sample in samples[:top]]):
        return
    hidden = {"min", "max"} if rows[0]["tokens"] is not None else set()
    hidden |= {key for key in ("nonfinite", "padding", "ignored_labels") if not any(row[key] for row in rows)}
    keys = [key for key in _COLUMNS if key not in hidden and any(row[key] is not None for row in rows)]
    screen.line()
    draw_table(
        screen,
        [_COLUMNS[key][0] for key in keys],
        (
            Row(
                ["-" if row[key] is None else _COLUMNS[key][1](row) for key in keys],
                ALARM * bool(row["nonfinite"]),
            )
            for row in rows
        ),
    )
    if len(samples) > top:
        screen.line(f"{len(samples) - top:,} more; --top {len(samples)} shows them all.", "dim")
    for row, sample in zip(rows, samples, strict=False):
        if sample.tokens is not None and (tokenizer or row is rows[0]):
            _draw_text(screen, row, " ".join(map(str, sample.tokens)), is_first=row is rows[0])
    if rows[0]["tokens"] is not None:
        screen.line()
        screen.line(
            f"The tokenizer is {tokenizer.path}." if tokenizer else "--tokenizer shows the text.", "dim"
        )


def _input_row(one: Record) -> Row:
    name = one["name"] + f"#{one['micro_batch'] + 1}" * bool(one["micro_batch"])
    cells = [
        name,
        one["dtype"],
        shape_text(one["shape"]),
        number(one["min"]),
        number(one["max"]),
        f"{one['nonfinite']:,}",
    ]
    return Row(cells, ALARM * bool(one["nonfinite"] and "mask" not in name))


def _draw_text(screen: Screen, row: Record, ids: str, *, is_first: bool) -> None:
    text, most = ids if row["text"] is None else row["text"], _FIRST_TEXT if is_first else _OTHER_TEXTS
    screen.line()
    screen.line(f"Sample {row['index']}", TOTAL)
    screen.paragraph(text[:most] + f" ... ({len(text) - most:,} more characters)" * (len(text) > most), "  ")
    if row["label_text"]:
        screen.paragraph(f"Its labels: {row['label_text'][:most]}", "  ")
    positions = [
        one for one in row["positions"][:_LEADING] if one["share"] * row["tokens"] > 2
    ]  # twice their due
    if is_first and positions:
        named = map(_position_text, positions)
        screen.paragraph(f"The positions with most of its gradient: {', '.join(named)}", "  ")


def _position_text(one: Record) -> str:
    token = f"id {one['token']}" if one["text"] is None else repr(one["text"])
    return f"{one['position']} ({token}, {percent(one['share'])})"
