"""TensorBoard's event files: length-prefixed records, each an `Event` in protobuf's wire format."""

from __future__ import annotations

import re
import struct
from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from gradtool.logs.columns import STEP, is_needed
from gradtool.logs.errors import NotALog
from gradtool.logs.formats.source import Request, decoded
from gradtool.logs.table import Column, Kind, Table, TableBuilder

_HEAD = struct.Struct("<QI")  # the record's length, and that length's checksum
_TAIL_BYTES = 4  # the record's checksum
# Field numbers, from event.proto, summary.proto and tensor.proto.
_TIME_AND_STEP = re.compile(rb"(?:\x09(.{8}))?(?:\x10([\x80-\xff]*[\x00-\x7f]))?", re.DOTALL)  # 1 and 2
_SUMMARY, _SUMMARY_VALUE = 5, 1
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _CONTENT, _FLOATS, _DOUBLES = 1, 4, 5, 6
_FLOAT, _DOUBLE = struct.Struct("<f"), struct.Struct("<d")
_DTYPES = {1: _FLOAT, 2: _DOUBLE}
_MOST_PLACES = 8
_WALL_TIME_NAME = "wall_time"
_FIXED_BYTES = {1: 8, 5: 4}


def is_events(start: bytes) -> bool:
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


def read_events(request: Request, chunks: Iterable[bytes]) -> Table:
    builder = TableBuilder(request.path)
    builder.table.row_label = "event {}"
    decoder = _Decoder()
    numbers, steps, times = array("q"), array("d"), array("d")
    series: dict[bytes, tuple[array[int], array[float]] | None] = {}
    for number, record in enumerate(_records(request, chunks), 1):
        try:
            wall_time, step, scalars = decoder.event_in(record)
        except (IndexError, ValueError, struct.error):
            if number == 1:
                raise NotALog(
                    request.path, "it holds TFRecords, but the first is not a TensorBoard event"
                ) from None
            request.tell(f"event {number} cannot be decoded; the events before it were read")
            break
        for tag, value in scalars:
            if tag not in series:
                builder.add_name(name := decoded(tag))
                is_wanted = is_needed(name, request.names) and name not in (STEP, _WALL_TIME_NAME)
                series[tag] = (array("q"), array("d")) if is_wanted else None
            if of_tag := series[tag]:
                of_tag[0].append(number)
                of_tag[1].append(value)
                numbers.append(number)
                steps.append(step)
                times.append(wall_time)
    columns = {decoded(tag): of_tag for tag, of_tag in series.items() if of_tag}
    for name, (rows, values) in (
        columns | {STEP: (numbers, steps), _WALL_TIME_NAME: (numbers, times)}
    ).items():
        if rows:
            builder.add(name, Column(np.array(rows), np.array(values)))
    return builder.finished(Kind.EVENTS)


def _records(request: Request, chunks: Iterable[bytes]) -> Iterator[bytes]:
    lengths: dict[bytes, int] = {}  # by the heads that were checked: scalars come in few lengths
    buffer, count, at = b"", 0, 0
    for chunk in chunks:
        buffer, at = buffer[at:] + chunk, 0
        while len(head := buffer[at : at + _HEAD.size]) == _HEAD.size:
            if head not in lengths:
                if not is_events(head):
                    request.tell(f"it is damaged after event {count}; the events up to there were read")
                    return
                lengths[head] = _HEAD.size + _HEAD.unpack(head)[0]
            end = at + lengths[head]
            if end + _TAIL_BYTES > len(buffer):
                break
            yield buffer[at + _HEAD.size : end]
            at, count = end + _TAIL_BYTES, count + 1
    if buffer[at:]:
        request.tell(f"event {count + 1} is cut short and was left out")


class _Decoder:
    """The events of one scalar differ only in time, step and value, so the rest is decoded once."""

    def __init__(self) -> None:
        self._places: list[
            tuple[int, struct.Struct]
        ] = []  # of a value: its distance from the end, and its type
        self._tags: dict[tuple[bytes, bytes], bytes] = {}  # by the bytes before and after the value

    def event_in(self, record: bytes) -> tuple[float, int, list[tuple[bytes, float]]]:
        """Its time, its step, and its scalars with their tags."""
        if not (start := _TIME_AND_STEP.match(record)) or record.startswith(b"\n"):
            raise ValueError("a data set's `Example` has a message where an event has its time")
        (wall_time,) = _DOUBLE.unpack(start[1] or bytes(8))
        step, summary = _integer(start[2] or b""), record[start.end() :]
        for distance, number in self._places:
            at = len(summary) - distance
            if at > 0 and (tag := self._tags.get((summary[:at], summary[at + number.size :]))):
                return wall_time, step, [(tag, number.unpack_from(summary, at)[0])]
        scalars = list(_scalars_in(summary))
        for tag, number, data in scalars if len(scalars) == 1 else ():
            if (at := summary.find(data)) == summary.rfind(data) and len(self._places) < _MOST_PLACES:
                self._tags[summary[:at], summary[at + number.size :]] = tag
                self._places = list(dict.fromkeys([*self._places, (len(summary) - at, number)]))
        return wall_time, step, [(tag, number.unpack(data)[0]) for tag, number, data in scalars]


def _scalars_in(event: bytes) -> Iterator[tuple[bytes, struct.Struct, bytes]]:
    """Each one's tag, type and bytes. The newer style stores a scalar as a tensor."""
    for field, content in _fields(dict(_fields(event)).get(_SUMMARY, b"")):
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
            yield value.get(_TAG, b""), number, data


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field's number and bytes."""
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
