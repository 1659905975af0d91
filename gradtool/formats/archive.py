"""Where the members of a zip archive lie, as torch.save writes one.

`zipfile` reads the directory. It does not tell where a member's data begins, and cannot read a cut archive.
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

MEMBER_MARK = b"PK\x03\x04"
_LOCAL = struct.Struct("<4s2xHH8xI4xHH")  # mark, flags, method, size, and the lengths of the name and extra
_TOO_LARGE = 0xFFFF_FFFF
_TAIL_BYTES = 1 << 12
_SIZE_FOLLOWS = 8
_ALIGNMENT = 64
_FEW_MEMBERS = 8  # could be aligned by chance
_FIRST_SEARCH = 1 << 12


class ArchiveError(ValueError):
    """Its text completes `the archive ...`."""


class Member(NamedTuple):
    header: int  # where its local header is in the file
    size: int  # as stored
    compressed: bool


class _Window(io.RawIOBase):
    """A stretch of a file. `zipfile` reads its end in several steps, which here take one request."""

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
    """It lies in the file from `start` to `stop`. Members are named without the folder that holds them all."""

    def __init__(self, file: DumpFile, start: int, stop: int) -> None:
        self._file, self._start, self._stop = file, start, stop
        try:
            listed = zipfile.ZipFile(_Window(file, start, stop)).infolist()
        except (zipfile.BadZipFile, NotImplementedError, UnicodeError):
            listed = []
        # A cut file may end just after another archive that it holds as data.
        self.is_cut = min((info.header_offset for info in listed), default=None) != 0
        self.members: dict[str, Member] = {}
        for info in () if self.is_cut else listed:
            member = Member(
                start + info.header_offset, info.compress_size, info.compress_type != zipfile.ZIP_STORED
            )
            if member.header + member.size > stop:
                raise ArchiveError("has a member that lies outside it")
            self.members[_inner_name(info.filename)] = member

    def starts_of(self, members: list[Member]) -> list[int]:
        """Where the data of each begins. Only the local header says how much padding comes first."""
        if (
            self._file.readers > 1
            and len(members) > _FEW_MEMBERS
            and (aligned := self._aligned_starts(members))
        ):
            return aligned
        starts = []
        headers = self._file.read_many([(member.header, _LOCAL.size) for member in members])
        for member, header in zip(members, headers, strict=True):
            if len(header) < _LOCAL.size or not header.startswith(MEMBER_MARK):
                raise ArchiveError("is damaged: a member is not where its directory says")
            starts.append(member.header + _LOCAL.size + sum(_LOCAL.unpack(header)[-2:]))
            if starts[-1] + member.size > self._stop:
                raise ArchiveError("has a member that lies outside it")
        return starts

    def _aligned_starts(self, members: list[Member]) -> list[int] | None:
        """Spares a request for each. torch aligns the data, and puts 16 or 24 bytes between it and the next header."""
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
        """A small member's bytes."""
        member = self.members[name]
        data = b""
        if member.size <= limits.PICKLE_BYTES:
            data = self._file.read(self.starts_of([member])[0], member.size)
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

    def recover(self, known_size: Callable[[str], int | None]) -> Iterator[str]:
        """Of a cut archive: goes from header to header, and adds each whole member before it yields its name.

        torch writes a member's size after its data, so a large one's must be known in another way.
        """
        at = self._start
        while len(header := self._file.read(at, _LOCAL.size)) == _LOCAL.size and header.startswith(
            MEMBER_MARK
        ):
            _, flags, method, size, named, extra = _LOCAL.unpack(header)
            name = _inner_name(self._file.read(at + _LOCAL.size, named).decode(errors="replace"))
            data = at + _LOCAL.size + named + extra
            if flags & _SIZE_FOLLOWS or size == _TOO_LARGE:
                size = self._sought_size(data) if (known := known_size(name)) is None else known
            after = self._file.read(data + size, 24 + len(MEMBER_MARK)) if data + size <= self._stop else None
            # A file that was given its size beforehand ends in zeros, and then so do the members there.
            if size < 0 or after is None or not b"PK".startswith(after[:2]):
                return
            self.members[name] = Member(at, size, method == zipfile.ZIP_DEFLATED)
            yield name
            following = next((skip for skip in (0, 16, 24) if after.startswith(MEMBER_MARK, skip)), 24)
            at = data + size + following

    def _sought_size(self, data: int) -> int:
        """By the record after the data, which repeats its size. -1 if there is none."""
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
