"""Splits a saved batch into its samples, and describes each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from gradtool.batches.saved import Array, Input, SavedBatch

_IGNORED_LABEL = -100  # torch's default `ignore_index`
_MASK, _LABELS = "attention_mask", ("label", "target")


class Range(NamedTuple):
    """The range of the finite entries, and the number of the others."""

    min: float | None
    max: float | None
    nonfinite: int


class Sample(NamedTuple):
    number: int  # its index, counted across micro-batches
    share: float | None
    values: Range  # of the main input
    nonfinite: int  # NaN and Inf entries, in all inputs but masks
    tokens: Sequence[int] | None  # without padding
    padding: int | None
    label: float | None  # the label, if there is exactly one
    labels: int | None
    ignored_labels: int | None
    label_tokens: Sequence[int] | None  # the labels, if they are a separate text, as in translation
    same_as: int | None  # an earlier sample with the same main input
    leading: Sequence[tuple[int, int, float]]  # (position, token, share) of the top positions


def range_of(values: Array) -> Range:
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values.astype(np.int64)
    least, greatest = (finite.min().item(), finite.max().item()) if finite.size else (None, None)
    return Range(least, greatest, values.size - finite.size)


def main_input(inputs: Sequence[Input]) -> Input | None:
    """The input that defines the samples: the token ids, or else the first that is neither a mask nor labels."""

    def precedence(candidate: Input) -> tuple[bool, bool]:
        return "input_ids" not in candidate.name or "decoder" in candidate.name, any(
            word in candidate.name for word in ("mask", *_LABELS)
        )

    return min(
        (candidate for candidate in inputs if candidate.values.ndim and candidate.values.size),
        key=precedence,
        default=None,
    )


def samples_of(batch: SavedBatch) -> list[Sample]:
    """The samples, with the most to blame first: those with a NaN or an Inf, and then by share."""
    if (main := main_input(batch.inputs)) is None:
        return []
    rows = list(_rows_of(batch, main.name))
    if len(rows) > len(batch.shares):  # the shares cannot be matched to the samples
        batch = batch._replace(shares=(), positions={})
    # The recorder keeps only the last micro-batches of a very large step.
    first = max(len(batch.shares) - len(rows), 0)
    seen: dict[bytes, int] = {}
    samples = []
    for number, inputs in enumerate(rows, first):
        values = inputs[main.name]
        has_tokens = values.ndim == 1 and values.dtype.kind in "iu"
        mask = next(
            (array for name, array in inputs.items() if _MASK in name and array.shape == values.shape), None
        )
        unpadded = values[mask != 0] if has_tokens and mask is not None else values
        labels = next(
            (array for name, array in inputs.items() if any(word in name for word in _LABELS)), None
        )
        earlier = seen.setdefault(blake2b(unpadded.tobytes()).digest(), number)
        leading = batch.positions.get(number, ()) if has_tokens else ()
        samples.append(
            Sample(
                number,
                batch.shares[number] if number < len(batch.shares) else None,
                range_of(unpadded),
                sum(range_of(array).nonfinite for name, array in inputs.items() if "mask" not in name),
                unpadded.tolist() if has_tokens else None,
                values.size - unpadded.size if has_tokens and mask is not None else None,
                labels.item() if labels is not None and labels.size == 1 else None,
                None if labels is None else labels.size,
                None if labels is None else int((labels == _IGNORED_LABEL).sum()),
                _label_tokens(values, labels) if has_tokens and labels is not None else None,
                None if earlier == number else earlier,
                [(at, int(values[at]), share) for at, share in leading if 0 <= at < len(values)],
            )
        )
    return sorted(samples, key=lambda sample: (not sample.nonfinite, -(sample.share or 0)))


def _label_tokens(tokens: Array, labels: Array) -> list[int] | None:
    """The labels as token ids. None for class labels, and for labels that repeat the input, shifted or not."""
    used = labels[labels != _IGNORED_LABEL]
    if labels.ndim != 1 or labels.dtype.kind not in "iu" or len(used) < 2 or used.max() < np.median(tokens):
        return None
    same = (
        max((labels == tokens).sum(), (labels[:-1] == tokens[1:]).sum())
        if labels.shape == tokens.shape
        else 0
    )
    return None if 2 * same >= len(used) else used.tolist()


def _rows_of(batch: SavedBatch, main: str) -> Iterator[Mapping[str, Array]]:
    """Each sample's row of each input. If the model is called twice per backward pass, the first call counts."""
    dim, by_name = batch.sample_dim, dict[str, list[Array]]()
    for item in sorted(batch.inputs, key=lambda item: item.micro_batch):
        by_name.setdefault(item.name, []).extend([item.values] * bool(item.values.ndim))
    passes = min(batch.micro_batches or len(by_name[main]), len(by_name[main]))
    for at in range(passes):
        inputs = {
            name: calls[at * (len(calls) // passes)]
            for name, calls in by_name.items()
            if len(calls) >= passes
        }
        count = inputs[main].shape[min(dim, inputs[main].ndim - 1)]
        split = {
            name: rows
            for name, values in inputs.items()
            if (rows := _by_sample(values, count, dim)) is not None
        }
        yield from ({name: rows[row, ...] for name, rows in split.items()} for row in range(count))


def _by_sample(values: Array, count: int, dim: int) -> Array | None:
    """Moves the samples to the first dimension, also for flattened labels. None if the shape does not fit."""
    if values.ndim > 1:
        return np.moveaxis(values, dim, 0) if values.shape[dim] == count else None
    if not count or len(values) % count:
        return None
    return values if len(values) == count else values.reshape(count, -1, order="F" if dim else "C")
