"""Reads and writes a dump's safetensors metadata: gradtool's record of its origin, and torch's slice offsets."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from gradtool.errors import DumpError
from gradtool.formats.header import Shape, Slice
from gradtool.names import shortened
from gradtool.storage.files import OFFSETS_KEY, DumpFile

RECORD_KEY = "gradtool"
RECORD_VERSION = 1


@dataclass(frozen=True)
class Provenance:
    """The JSON record under the `gradtool` metadata key. Its fields are described in docs/formats.md."""

    order: tuple[str, ...] | None = None  # the model's parameter order
    step: int | None = None
    rank: int | None = None
    world_size: int | None = None
    loss_scale: float | None = None  # the stored values are still multiplied by this
    shapes: Mapping[str, Shape] | None = None  # of the whole tensors, when the file holds slices
    trigger: str | None = None  # why the recorder wrote it
    ranks: tuple[int, ...] | None = None  # set if only these ranks hold the model, as in a pipeline stage
    # For flat shards, as in ZeRO: the (offsets, shape) of each box of the whole tensor, in the order stored.
    boxes: Mapping[str, tuple[tuple[Shape, Shape], ...]] | None = None

    def as_metadata(self) -> dict[str, str]:
        known = {key: value for key, value in asdict(self).items() if value is not None}
        return {RECORD_KEY: json.dumps({"version": RECORD_VERSION, **known}, separators=(",", ":"))}


def offsets_metadata(offsets: Mapping[str, Shape]) -> dict[str, str]:
    return {OFFSETS_KEY: json.dumps({name: {"saved_offsets": at} for name, at in offsets.items()})}


def read_provenance(file: DumpFile) -> Provenance:
    if RECORD_KEY not in file.metadata:
        return Provenance()
    try:
        record = json.loads(file.metadata[RECORD_KEY])
        if _integer(record["version"]) > RECORD_VERSION:
            raise DumpError(
                file.path, f"has metadata of version {record['version']}; upgrade gradtool to read it"
            )
        readers: dict[str, Any] = {
            "order": lambda names: tuple(map(str, names)),
            "trigger": str,
            "step": _integer,
            "rank": _integer,
            "world_size": _integer,
            "ranks": _sizes,
            "loss_scale": _positive,
            "shapes": lambda shapes: {name: _sizes(shape) for name, shape in shapes.items()},
            "boxes": lambda boxes: {name: tuple(map(_box, parts)) for name, parts in boxes.items()},
        }
        return Provenance(
            **{key: read(record[key]) for key, read in readers.items() if record.get(key) is not None}
        )
    except _MALFORMED as error:
        raise DumpError(file.path, f"its '{RECORD_KEY}' metadata is damaged") from error


def read_offsets(file: DumpFile) -> dict[str, Shape] | None:
    """Each slice's offsets within its whole tensor, or None if the file does not hold slices."""
    if OFFSETS_KEY not in file.metadata:
        return None
    try:
        return {
            name: _sizes(at["saved_offsets"]) for name, at in json.loads(file.metadata[OFFSETS_KEY]).items()
        }
    except _MALFORMED as error:
        raise DumpError(
            file.path, f"its {OFFSETS_KEY} metadata is damaged, so its slices cannot be placed"
        ) from error


def split_into_boxes(stored: Slice, record: Provenance) -> list[Slice]:
    """Splits a flat shard, as ZeRO saves it, into the rectangular slices that its metadata lists."""
    boxes, whole = (record.boxes or {}).get(stored.name), (record.shapes or {}).get(stored.name)

    def damaged(cause: str) -> DumpError:
        what = f"its '{RECORD_KEY}' metadata is damaged: '{shortened(stored.name)}'"
        return DumpError(stored.file.path, f"{what} {cause}")

    if boxes is None or whole is None:
        raise damaged("has no boxes or no whole shape, so it cannot be placed")
    if stored.shape != (held := sum(math.prod(shape) for _, shape in boxes),):
        raise damaged(f"has boxes of {held:,} elements, but is stored with shape {list(stored.shape)}")
    slices, start = [], stored.start
    # An empty tensor needs no box, but is still listed.
    for offsets, shape in boxes or [((0,) * len(whole), whole)] * (0 in whole):
        if len(shape) != len(whole) or (
            all(shape) and any(at + size > end for at, size, end in zip(offsets, shape, whole, strict=True))
        ):
            raise damaged(f"has a slice that lies outside the full tensor's shape {list(whole)}")
        if math.prod(shape) * stored.dtype.bits % 8:
            raise damaged("has a box that ends within a byte")
        slices.append(stored._replace(shape=shape, start=start, offsets=offsets))
        start = slices[-1].stop
    return slices


_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError)


def _integer(value: object) -> int:
    if type(value) is not int or abs(value) >= 1 << 63:
        raise ValueError(value)
    return value


def _positive(value: Any) -> float:
    if not 0 < value < math.inf:
        raise ValueError(value)
    return float(value)


def _box(box: list[list[object]]) -> tuple[Shape, Shape]:
    offsets, shape = map(_sizes, box)
    if len(offsets) != len(shape):
        raise ValueError(box)
    return offsets, shape


def _sizes(values: list[object]) -> Shape:
    sizes = tuple(map(_integer, values))
    if min(sizes, default=0) < 0:
        raise ValueError(sizes)
    return sizes
