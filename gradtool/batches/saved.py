"""Reads a batch that the recorder saved. docs/formats.md has the keys of its metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradtool.dtypes import code_values
from gradtool.errors import DumpError
from gradtool.formats.header import Slice, read_header

BATCH_KEY, BATCH_VERSION = "gradtool_batch", 1
Array = NDArray[Any]


class Input(NamedTuple):
    """One tensor that the step was given."""

    name: str  # without the `#2` of a later micro-batch
    micro_batch: int  # from 0
    dtype: str
    values: Array


class SavedBatch(NamedTuple):
    path: str
    step: int
    rank: int | None
    inputs: Sequence[Input]
    shares: Sequence[float]  # of each sample, if they are known
    micro_batches: int  # how many the shares cover; 0 if unknown
    sample_dim: int
    positions: Mapping[int, Sequence[tuple[int, float]]]  # by sample, its top (position, share) pairs
    tokenizer_places: Sequence[str]  # folders or Hub names where the tokenizer may be
    vocabulary: int  # the rows of the model's largest embedding, or 0


def read_batch(path: str) -> SavedBatch:
    file, tensors = read_header(path, seekable=True)
    if BATCH_KEY not in file.metadata:
        raise DumpError(
            path, "is not a batch that gradtool saved; those are in a run's gradtool-batches folder"
        )
    try:
        record = json.loads(file.metadata[BATCH_KEY])
        if record["version"] > BATCH_VERSION:
            raise DumpError(path, f"is a batch of version {record['version']}; upgrade gradtool")
        order = {name: at for at, name in enumerate(record.get("order", ()))}
        tensors = sorted(tensors, key=lambda tensor: order.get(tensor.name, len(order)))
        return SavedBatch(
            path,
            int(record["step"]),
            None if record["rank"] is None else int(record["rank"]),
            [_input_of(tensor) for tensor in tensors if not tensor.name.startswith("rng.")],
            list(map(float, record.get("shares", ()))),
            int(record.get("micro_batches", 0)),
            int(record.get("sample_dim") == 1),
            {
                int(sample): [(int(at), float(share)) for at, share in pairs]
                for sample, pairs in record.get("positions", {}).items()
            },
            list(map(str, record.get("tokenizer_places", ()))),
            int(record.get("vocabulary", 0)),
        )
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DumpError(path, f"has damaged metadata under {BATCH_KEY}") from error


def _input_of(tensor: Slice) -> Input:
    name, _, count = tensor.name.rpartition("#")
    name, micro_batch = (name, int(count) - 1) if name and count.isdigit() else (tensor.name, 0)
    return Input(name, micro_batch, tensor.dtype.name, _values_of(tensor))


def _values_of(tensor: Slice) -> Array:
    data, dtype = tensor.file.read(tensor.start, tensor.nbytes), tensor.dtype
    if dtype.name == "BF16":
        values: Array = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    elif dtype.kind == "float" and dtype.bits == 8:
        values = np.array(code_values(dtype), np.float32)[np.frombuffer(data, np.uint8)]
    elif dtype.bits < 8:
        raise DumpError(tensor.file.path, f"holds {tensor.name} as {dtype.name}, which cannot be shown")
    else:
        values = np.frombuffer(data, dtype.torch_name)
    return (np.abs(values) if dtype.kind == "complex" else values).reshape(tensor.shape)
