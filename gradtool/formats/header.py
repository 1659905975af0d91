"""Parses, validates and builds the safetensors header: a little-endian u64 N, then N bytes of JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

from gradtool.dtypes import DTYPES, DType
from gradtool.errors import DumpError
from gradtool.formats import limits, strict_json
from gradtool.formats.fast_header import METADATA_KEY, Header, TensorSpec, parse_fast
from gradtool.formats.sniff import SNIFF_BYTES, explain_wrong_format
from gradtool.formats.strict_json import JsonError, Members
from gradtool.names import shortened
from gradtool.storage.files import DumpFile, cut_short_message, trailing_bytes_message
from gradtool.storage.stores import open_file

Shape = tuple[int, ...]
_FIELDS = ("dtype", "shape", "data_offsets")
_U64 = 1 << 64
_SMALL_HEADER = 1 << 18


class Slice(NamedTuple):
    """A tensor, or a rectangular part (a "box") of one, stored in row-major order in one file."""

    name: str
    dtype: DType
    shape: Shape
    file: DumpFile
    start: int  # its first byte in the file
    offsets: Shape | None = None  # of the box within the whole tensor, if they are known

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(math.prod(self.shape))

    @property
    def stop(self) -> int:
        return self.start + self.nbytes

    @property
    def slices(self) -> tuple[Slice, ...]:
        """This slice alone, so that a Slice can be used wherever a SlicedTensor can."""
        return (self,)


def read_header(path: str, *, seekable: bool = False, salvage: bool = False) -> tuple[DumpFile, list[Slice]]:
    """Opens a safetensors file and lists its tensors in data order.

    With `salvage`, a truncated file is accepted, and some tensors may extend past its end.
    """
    file = open_file(path)
    return read_open_header(file, file.read(0, 8), seekable=seekable, salvage=salvage)


def read_open_header(
    file: DumpFile, prefix: bytes, *, seekable: bool, salvage: bool
) -> tuple[DumpFile, list[Slice]]:
    """Like `read_header`, for an open file whose first 8 bytes have already been read into `prefix`."""
    path = file.path
    length = int.from_bytes(prefix, "little")
    fits = length <= limits.HEADER_BYTES and (file.size is None or 8 + length <= file.size)
    raw = file.read(8, length) if fits and len(prefix) == 8 else b""
    try:
        if len(raw) < length or len(prefix) < 8:
            raise JsonError(_length_problem(prefix, length, file.size or len(prefix) + len(raw)))
        header = _parse_cached(raw) if length < _SMALL_HEADER else parse_header(raw)
    except JsonError as error:
        start = prefix + raw[:SNIFF_BYTES]
        start += file.read(len(start), SNIFF_BYTES - len(start)) if len(start) < SNIFF_BYTES else b""
        if not start:
            raise DumpError(path, "is empty; its writer may have died before the first byte") from None
        raise DumpError(path, explain_wrong_format(start, path) or f"its header {error}") from None
    data_start, data_end = 8 + length, 8 + length + header.data_bytes
    if seekable or salvage:
        file = file.seekable(prefix + raw, data_end)
    file.metadata, file.data_start, file.data_end = header.metadata, data_start, data_end
    if file.size is not None and file.size > data_end:
        raise DumpError(path, trailing_bytes_message(file.size - data_end, file))
    if file.size is not None and file.size < data_end and not salvage:
        raise DumpError(path, cut_short_message(data_end - file.size, data_end))
    del raw  # frees memory before the slices are built
    return file, slices_at(file, header, data_start)


def slices_at(file: DumpFile, header: Header, data_start: int) -> list[Slice]:
    """The header's tensors, given the offset in the file where their data begins."""
    starts = accumulate((spec.nbytes for spec in header.specs), initial=data_start)
    return [
        Slice(name, dtype, shape, file, start)
        for name, (dtype, shape, _), start in zip(header.names, header.specs, starts, strict=False)
    ]


def _length_problem(prefix: bytes, length: int, size: int) -> str:
    if len(prefix) < 8:
        return f"is cut short: the file has only {len(prefix)} bytes, so there is nothing to salvage"
    if length > limits.HEADER_BYTES:
        return (
            f"would be {length:,} bytes long, over the limit of {limits.HEADER_BYTES:,}; "
            "this is probably not a safetensors file"
        )
    return f"is cut short: {8 + length - size:,} bytes of it are missing, so there is nothing to salvage"


class _Entry(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    begin: int
    end: int


def parse_header(raw: bytes) -> Header:
    return parse_fast(raw, parse_full) or parse_full(raw)


def parse_full(raw: bytes) -> Header:
    """Parses any valid header, and raises a JsonError that names the fault in an invalid one."""
    shapes: dict[Shape, Shape] = {}

    def compact(pairs: strict_json.Pairs) -> Any:
        """Turns a standard entry into a tuple, which takes a third of the memory of the parsed object."""
        match pairs:
            case [("dtype", str(name)), ("shape", list(dims)), ("data_offsets", [begin, end])] if (
                name in DTYPES and len(dims) <= limits.RANK and _are_sizes((*dims, begin, end))
            ):
                shape = tuple(dims)
                return DTYPES[name], shapes.setdefault(shape, shape), begin, end
        return Members(pairs)

    document = strict_json.parse(raw, compact)
    if type(document) is not Members:
        raise JsonError("is not a JSON object of tensors")
    if (name := document.repeated_key()) is not None:
        raise JsonError(f"names '{shortened(name)}' twice, so it is unclear which entry is right")
    metadata: dict[str, str] = {}
    entries = []
    for name, value in document:
        if name == METADATA_KEY:
            metadata = _metadata(value)
        else:
            entries.append(_Entry(name, *(value if type(value) is tuple else _unusual_entry(name, value))))
    if len(entries) > limits.TENSORS:
        raise JsonError(f"holds more than {limits.TENSORS:,} tensors, which is the limit")
    entries.sort(key=attrgetter("begin", "end"))
    data_bytes = _check_layout(entries)
    del document
    specs = [TensorSpec(dtype, shape, end - begin) for _, dtype, shape, begin, end in entries]
    return Header(metadata, [entry.name for entry in entries], specs, data_bytes)


# The steps of a run often have the same header, byte for byte.
_parse_cached = lru_cache(maxsize=16)(parse_header)


def _are_sizes(values: Iterable[object]) -> bool:
    return all(type(value) is int and 0 <= value < _U64 for value in values)


def _metadata(value: object) -> dict[str, str]:
    if value is None:
        return {}
    if type(value) is not Members or not all(isinstance(text, str) for _, text in value):
        raise JsonError("has metadata that is not a map of strings")
    return dict(value)


def _unusual_entry(name: str, value: Any) -> tuple[DType, Shape, int, int]:
    """Validates an entry that has extra fields, another order or form, or an error."""
    fields = value
    if type(value) is Members:
        found = [[field for key, field in value if key == wanted] for wanted in _FIELDS]
        fields = [matches[0] for matches in found if len(matches) == 1]
    if not isinstance(fields, list) or len(fields) != 3:
        raise _entry_error(name, "without exactly one each of dtype, shape and data_offsets")
    dtype, shape, offsets = fields
    if isinstance(shape, list) and len(shape) > limits.RANK:
        raise _entry_error(name, f"{len(shape):,} dimensions, over the limit of {limits.RANK}")
    strict_json.check_value(value, depth=1)
    if type(dtype) is Members and len(dtype) == 1 and dtype[0][1] is None:
        dtype = dtype[0][0]  # serde's long spelling of an enum
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise _entry_error(name, f"the unknown dtype {shortened(repr(dtype), 40)}")
    if not isinstance(shape, list) or not _are_sizes(shape):
        raise _entry_error(name, "a shape that is not a list of whole numbers")
    if not isinstance(offsets, list) or len(offsets) != 2 or not _are_sizes(offsets):
        raise _entry_error(name, "data_offsets that are not two whole numbers")
    return DTYPES[dtype], tuple(shape), offsets[0], offsets[1]


def _check_layout(entries: list[_Entry]) -> int:
    """Checks that the tensors fit their byte ranges, with no gap or overlap. Returns the total size."""
    position = 0
    for name, dtype, shape, begin, end in entries:
        bits = math.prod(shape) * dtype.bits
        if bits >= _U64 or (not bits and math.prod(shape[: shape.index(0)]) >= _U64):
            raise _entry_error(name, "a shape too large to count")
        if bits != 8 * (end - begin):
            raise _entry_error(
                name, f"{end - begin:,} bytes, but {dtype.name} {list(shape)} takes {bits / 8:,.15g}"
            )
        if begin != position:
            raise _entry_error(
                name, "data that " + ("follows a hole" if begin > position else "overlaps another's")
            )
        position = end
    return position


def _entry_error(name: str, problem: str) -> JsonError:
    verb = "has" if problem.startswith("without") else "gives"
    return JsonError(f"is damaged: it {verb} '{shortened(name)}' {problem}")


def build_header(
    tensors: Iterable[tuple[str, DType, Shape]], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, int]]:
    """Returns a new file's header bytes, and each tensor's offset in the file, in data order.

    The widest dtypes come first, so that every tensor is aligned. Otherwise the given order is kept.
    """
    # huggingface_hub refuses metadata with no `format`.
    document: dict[str, object] = {METADATA_KEY: {"format": "pt", **metadata}} if metadata else {}
    begins, position = {}, 0
    for name, dtype, shape in sorted(tensors, key=lambda tensor: -tensor[1].bits):
        if name == METADATA_KEY or name in begins:
            raise ValueError(f"a safetensors file cannot hold a second '{name}'")
        begins[name], position = position, position + dtype.nbytes(math.prod(shape))
        document[name] = dict(zip(_FIELDS, (dtype.name, shape, (begins[name], position)), strict=True))
    raw = json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()
    raw += b" " * (-len(raw) % 8)
    if len(raw) > limits.HEADER_BYTES:
        raise ValueError(f"the header would be over the limit of {limits.HEADER_BYTES:,} bytes")
    return len(raw).to_bytes(8, "little") + raw, {name: 8 + len(raw) + at for name, at in begins.items()}
