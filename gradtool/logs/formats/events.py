"""Parses TensorBoard's event files: length-prefixed records, each an `Event` in protobuf's wire format."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from typing import BinaryIO

from gradtool.logs.columns import STEP
from gradtool.logs.errors import NotALog
from gradtool.logs.formats.cells import TableBuilder
from gradtool.logs.table import Format, Table

_HEAD = struct.Struct("<QI")  # the record's length, and that length's checksum
_TAIL_BYTES = 4  # the record's checksum
# Field numbers, from event.proto, summary.proto and tensor.proto.
_WALL_TIME, _STEP, _SUMMARY = 1, 2, 5
_SUMMARY_VALUE = 1
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _CONTENT, _FLOATS, _DOUBLES = 1, 4, 5, 6
_FLOAT, _DOUBLE = struct.Struct("<f"), struct.Struct("<d")
_DTYPES = {1: _FLOAT, 2: _DOUBLE}
_BATCH_EVENTS, _LONGEST_RECORD = 20_000, 1 << 31
_FIXED_BYTES = {1: 8, 5: 4}


def is_events(start: bytes) -> bool:
    """Whether the bytes begin with a TFRecord header."""
    return len(start) >= _HEAD.size and _masked_crc(start[:8]) == _HEAD.unpack_from(start)[1]


def _masked_crc(data: bytes) -> int:
    """CRC-32C, rotated and offset as TFRecord stores it."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_events(builder: TableBuilder, file: BinaryIO) -> None:
    """Adds the file's scalars. Consecutive scalars of one step make a row."""
    table = builder.table
    table.format, table.row_label = Format.EVENTS, "event {}"
    row: dict[str, float] = {}
    first = 0
    for number, record in enumerate(_records(table, file), 1):
        try:
            event = dict(_fields(record))
            (wall_time,) = _DOUBLE.unpack(event.get(_WALL_TIME, bytes(8)))
            step, values = _integer(event.get(_STEP, b"")), dict(_scalars_in(event.get(_SUMMARY, b"")))
        except (IndexError, ValueError, struct.error):
            if number == 1:
                cause = "is a TFRecord file, but its first record is not a TensorBoard event"
                raise NotALog(table.paths[0], cause) from None
            table.add_notice(f"event {number} cannot be decoded; the events before it were read")
            break
        if values and (step != row.get(STEP) or not row.keys().isdisjoint(values)):
            builder.add(first, tuple(row), row.values())
            row, first = {}, number
        row |= values and values | {STEP: step, "wall_time": wall_time}
        if number % _BATCH_EVENTS == 0:
            builder.flush()
    builder.add(first, tuple(row), row.values())


def _records(table: Table, file: BinaryIO) -> Iterator[bytes]:
    lengths: dict[bytes, int] = {}  # caches the checked headers, since scalars come in few lengths
    count = 0
    with contextlib.suppress(EOFError):
        while head := file.read(_HEAD.size):
            if head not in lengths and is_events(head) and _HEAD.unpack(head)[0] < _LONGEST_RECORD:
                lengths[head] = _HEAD.unpack(head)[0] + _TAIL_BYTES
            if head not in lengths or len(record := file.read(lengths[head])) < lengths[head]:
                break
            count += 1
            yield record[:-_TAIL_BYTES]
        else:
            return
    table.add_notice(
        f"the file is cut short or damaged after event {count}; the events up to there were read"
    )


def _scalars_in(summary: bytes) -> Iterator[tuple[str, float]]:
    """The tag and value of each scalar in a Summary message. Newer writers store a scalar as a tensor."""
    for field, content in _fields(summary):
        value = dict(_fields(content)) if field == _SUMMARY_VALUE else {}
        tensor = dict(_fields(value.get(_TENSOR, b"")))
        number = _FLOAT if _SIMPLE_VALUE in value else _DTYPES.get(_integer(tensor.get(_DTYPE, b"")))
        data = (
            value.get(_SIMPLE_VALUE)
            or tensor.get(_CONTENT)
            or tensor.get(_FLOATS)
            or tensor.get(_DOUBLES, b"")
        )
        if number and len(data) == number.size:
            yield value.get(_TAG, b"").decode(errors="replace"), number.unpack(data)[0]


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The number and bytes of each field of a protobuf message."""
    at = 0
    while at < len(message):
        start = _varint_end(message, at)
        key = _integer(message[at:start])
        wire_type = key & 7
        if wire_type in _FIXED_BYTES:
            at = start + _FIXED_BYTES[wire_type]
        elif wire_type == 0:
            at = _varint_end(message, start)
        elif wire_type == 2:
            length_start, start = start, _varint_end(message, start)
            at = start + _integer(message[length_start:start])
        else:
            raise ValueError(wire_type)
        if not start <= at <= len(message):
            raise ValueError(at)
        yield key >> 3, message[start:at]


def _varint_end(message: bytes, at: int) -> int:
    while message[at] & 0x80:
        at += 1
    return at + 1


def _integer(varint: bytes) -> int:
    value = 0
    for byte in reversed(varint[:10]):
        value = value << 7 | byte & 0x7F
    return value - (1 << 64) if value >> 63 else value
