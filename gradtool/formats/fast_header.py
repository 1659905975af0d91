"""A fast parser for headers in the exact layout that the safetensors library writes.

It is several times faster than the full parser in header.py, and needs less memory. It reports no errors: it returns
None for anything else, and must accept only headers that the full parser would read the same way.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from gradtool.dtypes import DTYPES, DType
from gradtool.formats import limits

METADATA_KEY = "__metadata__"
_ENTRY = re.compile(
    r'"([^"\\\x00-\x1f]*)":\{"dtype":"([A-Z0-9_]+","shape":\[[0-9,]*)\],"data_offsets":\[([0-9]+),([0-9]+)\]\},'
)
_DIMENSIONS = re.compile(r"(?:0|[1-9][0-9]{0,17})(?:,(?:0|[1-9][0-9]{0,17}))*")
_BLOCK = 1 << 16


class TensorSpec(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    nbytes: int


class Header(NamedTuple):
    """A parsed header. The tensors' data is contiguous, in the order of `names`."""

    metadata: dict[str, str]
    names: list[str]
    specs: list[TensorSpec]
    data_bytes: int


def parse_fast(raw: bytes, parse_full: Callable[[bytes], Header]) -> Header | None:
    """Parses a header in the standard layout, or returns None. `parse_full` is used for the metadata only."""
    start, end = raw.rfind(b'"', 0, max(raw.find(b'":{"dtype":"'), 0)), raw.rfind(b"}")
    opening = raw[: max(start, 0)]
    if opening != b"{" and not (
        opening.startswith(b'{"%s":' % METADATA_KEY.encode()) and opening[-1:] == b","
    ):
        return None
    if end < start or raw[end + 1 :].strip(b" ") or not _within_limits(raw):
        return None
    names: list[str] = []
    specs: list[TensorSpec] = []
    spec_of, position = cache(_parse_spec), 0
    try:
        metadata, others, *_ = parse_full(b"{}" if opening == b"{" else opening[:-1] + b"}")
        while start < end:
            cut = raw.find(b']},"', start + _BLOCK, end)
            stop = cut + 2 if cut >= 0 else end
            if stop - start > 2 * _BLOCK:
                return None
            pieces = _ENTRY.split(raw[start:stop].decode() + ",")
            if any(pieces[0::5]):  # text between the entries
                return None
            found = list(map(spec_of, pieces[2::5]))
            offsets = list(map(str, accumulate(map(itemgetter(2), found), initial=position)))
            if offsets[:-1] != pieces[3::5] or offsets[1:] != pieces[4::5]:
                return None
            names += pieces[1::5]
            specs += found
            start, position = stop + 1, int(offsets[-1])
    except ValueError:
        return None
    if others or position >= 1 << 64 or len({METADATA_KEY, *names}) <= len(names):
        return None
    return Header(metadata, names, specs, position)


def _within_limits(raw: bytes) -> bool:
    return len(raw) <= limits.TENSORS or (
        raw.count(b"{") <= limits.TENSORS and raw.count(b",") <= limits.JSON_VALUES
    )


def _parse_spec(text: str) -> TensorSpec:
    name, _, dimensions = text.partition('","shape":[')
    if (
        name not in DTYPES
        or dimensions.count(",") >= limits.RANK
        or (dimensions and not _DIMENSIONS.fullmatch(dimensions))
    ):
        raise ValueError(text)
    dtype, shape = DTYPES[name], tuple(map(int, dimensions.split(","))) if dimensions else ()
    bits = math.prod(shape) * dtype.bits
    if bits % 8 or math.prod(filter(None, shape)) * dtype.bits >= 1 << 64:
        raise ValueError(text)
    return TensorSpec(dtype, shape, bits // 8)
