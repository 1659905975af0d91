"""The report of `gradtool batch`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from gradtool.batches.samples import Sample, range_of
from gradtool.batches.saved import SavedBatch
from gradtool.batches.tokenizer import Tokenizer
from gradtool.names import counted
from gradtool.report.formats import Record, Report, StreamedRecord
from gradtool.report.screen import ALARM, BOLD, Screen
from gradtool.report.table import Row, draw_table
from gradtool.report.text import number, percent, shape_text

_DEFAULT_SAMPLES = 8  # samples in a table, unless --top says otherwise
_FIRST_TEXT_LENGTH, _OTHER_TEXT_LENGTH = 2000, 200  # characters shown of the first sample, and of the others
_TOP_POSITIONS = 5  # token positions
_COLUMNS: dict[str, tuple[str, Callable[[Record], str]]] = {
    "index": ("sample", lambda row: str(row["index"])),
    "share": ("gradient share", lambda row: percent(row["share"])),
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
            "name": tensor.name,
            "micro_batch": tensor.micro_batch,
            "dtype": tensor.dtype,
            "shape": list(tensor.values.shape),
        }
        | range_of(tensor.values)._asdict()
        for tensor in batch.inputs
    ]
    records = map(partial(_record, tokenizer), samples[:top])
    document = StreamedRecord(
        step=batch.step,
        rank=batch.rank,
        tokenizer=tokenizer and tokenizer.path,
        inputs=inputs,
        samples=records,
    )
    return Report(
        document, records, partial(_draw, batch, inputs, samples, tokenizer, top or _DEFAULT_SAMPLES)
    )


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
    screen.line(f"Step {batch.step}{rank}: {counted(len(samples), 'sample')}", BOLD)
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
            f"The tokenizer is {tokenizer.path}."
            if tokenizer
            else "Pass --tokenizer to see the text instead of token ids.",
            "dim",
        )


def _input_row(tensor: Record) -> Row:
    name = tensor["name"] + f"#{tensor['micro_batch'] + 1}" * bool(tensor["micro_batch"])
    cells = [
        name,
        tensor["dtype"],
        shape_text(tensor["shape"]),
        number(tensor["min"]),
        number(tensor["max"]),
        f"{tensor['nonfinite']:,}",
    ]
    return Row(cells, ALARM * bool(tensor["nonfinite"] and "mask" not in name))


def _draw_text(screen: Screen, row: Record, ids: str, *, is_first: bool) -> None:
    text, most = (
        ids if row["text"] is None else row["text"],
        _FIRST_TEXT_LENGTH if is_first else _OTHER_TEXT_LENGTH,
    )
    screen.line()
    screen.line(f"Sample {row['index']}", BOLD)
    screen.paragraph(text[:most] + f" ... ({len(text) - most:,} more characters)" * (len(text) > most), "  ")
    if row["label_text"]:
        screen.paragraph(f"Labels: {row['label_text'][:most]}", "  ")
    # Positions with more than twice an even share of the gradient.
    positions = [top for top in row["positions"][:_TOP_POSITIONS] if top["share"] * row["tokens"] > 2]
    if is_first and positions:
        named = map(_position_text, positions)
        screen.paragraph(f"Token positions with the largest share of the gradient: {', '.join(named)}", "  ")


def _position_text(position: Record) -> str:
    token = f"id {position['token']}" if position["text"] is None else repr(position["text"])
    return f"{position['position']} ({token}, {percent(position['share'])})"
