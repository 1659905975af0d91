"""Locates the members of a zip archive that torch.save wrote, so that tensors can be read in place.

`zipfile` parses the directory, but does not say where a member's data begins, and cannot read a truncated archive.
"""

from __future__ import annotations

import io
import itertools
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gradtool.formats import limits
from gradtool.storage.files import DumpFile

MEMBER_MAGIC = b"PK\x03\x04"
_LOCAL = struct.Struct("<4s2xHH8xI4xHH")  # mark, flags, method, size, and the lengths of the name and extra
_ZIP64_SIZE = 0xFFFF_FFFF
_TAIL_BYTES = 1 << 12
_SIZE_FOLLOWS = 8
_ALIGNMENT = 64
_FEW_MEMBERS = 8  # with this few, the offsets could be aligned by chance
_FIRST_SEARCH = 1 << 12
_CRC_BLOCK = 2 << 20


class ArchiveError(ValueError):
    """A damaged archive. The message continues "its zip archive ..."."""


class Member(NamedTuple):
    header: int  # the offset of its local header
    size: int  # as stored
    compressed: bool
    crc: int = 0  # torch records 0 under `set_crc32_options(False)` or `skip_data`


class _Window(io.RawIOBase):
    """A byte range of a file, for `zipfile`. Its end is prefetched, since `zipfile` reads that in several calls."""

    def __init__(self, file: DumpFile, start: int, stop: int) -> None:
        self._file, self._start, self._size, self._at = file, start, stop - start, 0
        self._tail_at = max(self._size - _TAIL_BYTES, 0)
        self._tail = file.read(start + self._tail_at, self._size - self._tail_at)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = min(max(offset + (0, self._at, self._size)[whence], 0), self._size)
        return self._at

    def read(self, count: int = -1) -> bytes:
        first = self._at
        count = self.seek(self._size if count < 0 else first + count) - first
        if count > limits.HEADER_BYTES:
            raise ArchiveError(f"has a directory of over {limits.HEADER_BYTES:,} bytes, which is the limit")
        if first >= self._tail_at:
            return self._tail[first - self._tail_at :][:count]
        return self._file.read(self._start + first, count)


class Archive:
    """The zip archive at bytes `start` to `stop` of a file. Member names omit the top-level folder."""

    def __init__(self, file: DumpFile, start: int, stop: int) -> None:
        self._file, self._start, self._stop = file, start, stop
        try:
            listed = zipfile.ZipFile(_Window(file, start, stop)).infolist()
        except (zipfile.BadZipFile, NotImplementedError, UnicodeError):
            listed = []
        # A truncated file may happen to end with the directory of another archive that it contains.
        self.is_cut = min((info.header_offset for info in listed), default=None) != 0
        self.members: dict[str, Member] = {}
        for info in () if self.is_cut else listed:
            is_compressed = info.compress_type != zipfile.ZIP_STORED
            member = Member(start + info.header_offset, info.compress_size, is_compressed, info.CRC)
            if member.header + member.size > stop:
                raise ArchiveError("is damaged: a member extends past the archive's end")
            self.members[_inner_name(info.filename)] = member

    def data_offsets(self, members: list[Member]) -> list[int]:
        """The offset of each member's data. Only the local header gives the length of the padding before it."""
        if (
            self._file.readers > 1
            and len(members) > _FEW_MEMBERS
            and (aligned := self._aligned_starts(members))
        ):
            return aligned
        starts = []
        headers = self._file.read_many([(member.header, _LOCAL.size) for member in members])
        for member, header in zip(members, headers, strict=True):
            if len(header) < _LOCAL.size or not header.startswith(MEMBER_MAGIC):
                raise ArchiveError("is damaged: a member is not where its directory says")
            starts.append(member.header + _LOCAL.size + sum(_LOCAL.unpack(header)[-2:]))
            if starts[-1] + member.size > self._stop:
                raise ArchiveError("is damaged: a member extends past the archive's end")
        return starts

    def _aligned_starts(self, members: list[Member]) -> list[int] | None:
        """Infers the data offsets without a request for each member. None if the layout is not torch's.

        torch aligns the data to 64 bytes, and puts 16 or 24 bytes between it and the next header.
        """
        following = dict(itertools.pairwise(sorted(member.header for member in self.members.values())))
        starts = []
        for member in members:
            end = following.get(member.header, 0) - member.size
            fitting = [end - gap for gap in (16, 24) if (end - gap - self._start) % _ALIGNMENT == 0]
            if not fitting or not 0 < fitting[0] - member.header - _LOCAL.size < 4 * _ALIGNMENT:
                return None
            starts += fitting
        return starts

    def read(self, name: str) -> bytes:
        """Reads a small member, and decompresses it if needed."""
        member = self.members[name]
        data = b""
        if member.size <= limits.PICKLE_BYTES:
            data = self._file.read(self.data_offsets([member])[0], member.size)
        if member.compressed:
            try:
                data = zlib.decompressobj(-15).decompress(data, limits.PICKLE_BYTES + 1)
            except zlib.error:
                raise ArchiveError(f"has a {name} that cannot be unpacked") from None
        if len(data) > _FIRST_SEARCH + limits.EXPANSION * member.size:
            raise ArchiveError(f"has a {name} that expands over {limits.EXPANSION} times, which is the limit")
        if max(member.size, len(data)) > limits.PICKLE_BYTES:
            raise ArchiveError(f"has a {name} of over {limits.PICKLE_BYTES:,} bytes, which is the limit")
        return data

    def verify(self, names: list[str]) -> None:
        """Raises unless the named members match their CRC-32s. Skips those that are compressed or have none."""
        names = [name for name in names if self.members[name].crc and not self.members[name].compressed]
        members = [self.members[name] for name in names]
        buffer = memoryview(bytearray(min(_CRC_BLOCK, self._stop - self._start)))
        for name, member, start in zip(names, members, self.data_offsets(members), strict=True):
            crc = 0
            for at in range(0, member.size, _CRC_BLOCK):
                block = buffer[: member.size - at]
                self._file.read_into(start + at, block)
                crc = zlib.crc32(block, crc)
            if crc != member.crc:
                raise ArchiveError(
                    f"fails the checksum of {name}, so its bytes are not those that were saved"
                )

    def recover(self, known_size: Callable[[str], int | None]) -> Iterator[str]:
        """Scans a truncated archive header by header. Adds each complete member, then yields its name.

        torch writes a member's size after its data, so `known_size` supplies the sizes of the large members.
        """
        at = self._start
        while len(header := self._file.read(at, _LOCAL.size)) == _LOCAL.size and header.startswith(
            MEMBER_MAGIC
        ):
            _, flags, method, size, name_length, extra = _LOCAL.unpack(header)
            name = _inner_name(self._file.read(at + _LOCAL.size, name_length).decode(errors="replace"))
            data = at + _LOCAL.size + name_length + extra
            if flags & _SIZE_FOLLOWS or size == _ZIP64_SIZE:
                size = self._size_from_descriptor(data) if (known := known_size(name)) is None else known
            after = (
                self._file.read(data + size, 24 + len(MEMBER_MAGIC)) if data + size <= self._stop else None
            )
            # A preallocated file ends in zeros, so a member is complete only if a zip record follows it.
            if size < 0 or after is None or not b"PK".startswith(after[:2]):
                return
            self.members[name] = Member(at, size, method == zipfile.ZIP_DEFLATED)
            yield name
            following = next((skip for skip in (0, 16, 24) if after.startswith(MEMBER_MAGIC, skip)), 24)
            at = data + size + following

    def _size_from_descriptor(self, data: int) -> int:
        """Finds a member's size in the data descriptor that follows its data. -1 if there is none."""
        length = _FIRST_SEARCH
        while True:
            block = self._file.read(data, min(length, limits.PICKLE_BYTES))
            for found in re.finditer(rb"PK\x07\x08(?=....(....))", block, re.DOTALL):
                if int.from_bytes(found[1], "little") == found.start():
                    return found.start()
            if len(block) < length:
                return -1
            length *= 16


def _inner_name(name: str) -> str:
    return name.partition("/")[2]
