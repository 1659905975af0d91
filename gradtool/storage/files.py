"""The DumpFile interface, and its local kinds: files on disk, pipes, and pipes copied to a temporary file."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache

from gradtool.errors import DumpError, UnreadableError, os_cause

STDIN = "-"
OFFSETS_KEY = "DCP_SHARDING_INFO"  # torch.distributed.checkpoint's metadata key for the offsets of slices
_PIPE_BLOCK = 1 << 20


# Identifies one version of a file: its inode, size, mtime and ctime. No program can set the ctime,
# so even `touch -r` is noticed. Device numbers are left out, since they differ between a cluster's nodes.
Version = tuple[int, int, int, int]


def version_of(status: os.stat_result) -> Version:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Converts an OSError raised while reading `path` into a DumpError."""
    try:
        yield
    except OSError as error:
        raise _as_dump_error(path, error) from error


def _as_dump_error(path: str, error: OSError) -> DumpError:
    return (DumpError if isinstance(error, FileNotFoundError) else UnreadableError)(path, os_cause(error))


def cut_short_message(missing: int, expected: int) -> str:
    return (
        f"cut short: {missing:,} of {expected:,} bytes are missing; "
        "--salvage measures the tensors that are intact"
    )


def trailing_bytes_message(extra: int, file: DumpFile) -> str:
    cause = "it was appended to or damaged in transfer, so copy it again"
    if OFFSETS_KEY in file.metadata:
        cause = "several ranks may have written it at once, as they do without save_distributed=True"
    return f"has {extra:,} trailing bytes after the {file.data_end:,} that its header accounts for; {cause}"


def _length_before_zeros(block: bytes | bytearray | memoryview) -> int:
    """The length of the block without its trailing zero bytes."""
    if not block or block[-1]:
        return len(block)
    stored = bytes(block)
    return 0 if stored == bytes(len(stored)) else len(stored.rstrip(b"\0"))


class DumpFile(ABC):
    """A source of bytes that is read by offset. Callers check its attributes, never its subclass."""

    size: int | None  # unknown for a pipe
    disk_path: str | None = None  # set for a regular local file, which can be replaced in place
    version: Version | None = None  # at the time of opening; None for a pipe or a derived file
    readers = 1  # concurrent reads needed for full speed; above 1 only for remote files
    gap_bytes = 1 << 14  # reading through a gap up to this size is cheaper than a separate read

    def __init__(self, path: str) -> None:
        self.path = path  # as the user gave it
        self.location = path  # a path that other libraries can open, after `seekable`
        self.metadata: dict[str, str] = {}
        self.data_start = 0  # the header's parser sets metadata, data_start and data_end
        self.data_end = 0

    @abstractmethod
    def read_some(self, offset: int, buffer: memoryview) -> int:
        """Reads into the buffer with one system call or request. Returns the byte count, or 0 at the end."""

    @abstractmethod
    def truncation_error(self, offset: int) -> DumpError:
        """The error to raise when the data ends early, at `offset`."""

    @abstractmethod
    def verify(self) -> None:
        """Raises if the file is incomplete, or changed while it was read. Call it after reading."""

    def seekable(self, start: bytes = b"", most: int | None = None) -> DumpFile:
        """This file, or for a pipe a copy that allows random access. `start` holds the bytes already read."""
        return self

    def descriptor(self) -> Descriptor | None:
        """An open descriptor for native code to read from, or None if this is not a file on disk."""
        return None

    def locate_range(self, offset: int, count: int) -> tuple[DumpFile, int]:
        """The file and offset that store a byte range contiguously: this file, unless it joins a tensor's slices."""
        return self, offset

    def zero_tail_start(self) -> int:
        """The offset where the data's trailing zero bytes begin."""
        end, step = min(self.data_end, self.size or 0), 4096
        while end > self.data_start:
            block = bytearray(min(step, end - self.data_start))
            end -= len(block)
            self.read_into(end, memoryview(block))
            if kept := _length_before_zeros(block):
                return end + kept
            step = min(2 * step, _PIPE_BLOCK)
        return end

    def require_unchanged(self, version: Version) -> None:
        """Raises if `version` differs from the version that was opened."""
        # Ignores the ctime, which also changes on a chmod or a new hard link.
        if self.version and version[:-1] != self.version[:-1]:
            raise DumpError(
                self.path,
                "changed or was replaced while it was being read; try again once its writer has finished",
            )

    def read(self, offset: int, count: int) -> bytes:
        """Reads `count` bytes, or fewer at the end of the file. Meant for headers, so it never reads ahead."""
        block = bytearray(count)
        filled = self.read_up_to(offset, memoryview(block)) if count else 0
        del block[filled:]
        return bytes(block)

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Reads several (offset, count) ranges."""
        return [self.read(offset, count) for offset, count in ranges]

    def read_up_to(self, offset: int, buffer: memoryview) -> int:
        """Reads until the buffer is full or the file ends. Returns the byte count."""
        try:
            done = got = self.read_some(offset, buffer)
            while got and done < len(buffer):
                got = self.read_some(offset + done, buffer[done:])
                done += got
        except OSError as error:
            raise _as_dump_error(self.path, error) from error
        return done

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills the whole buffer, or raises if the file ends first."""
        done = self.read_up_to(offset, buffer)
        if done < len(buffer):
            raise self.truncation_error(offset + done)


class Descriptor:
    """A file descriptor that closes when unreferenced, so the cache may evict it while a thread still reads."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self) -> None:
        os.close(self.number)


class DiskFile(DumpFile):
    """A regular file, read with pread. A memory map would raise SIGBUS if a running job truncated the file."""

    size: int
    version: Version

    def __init__(self, path: str, status: os.stat_result) -> None:
        super().__init__(path)
        self.disk_path, self.location = path, os.path.realpath(path)
        self.version, self.size = version_of(status), status.st_size

    def read_some(self, offset: int, buffer: memoryview) -> int:
        descriptor = _cached_descriptor(self)
        return os.preadv(descriptor.number, [buffer], offset)

    def descriptor(self) -> Descriptor:
        with reading(self.path):
            return _cached_descriptor(self)

    def truncation_error(self, offset: int) -> DumpError:
        return DumpError(self.path, "shrank while it was being read; try again once its writer has finished")

    def verify(self) -> None:
        _cached_descriptor.cache_clear()
        try:
            self.require_unchanged(version_of(os.stat(self.location)))
        except OSError as error:
            raise DumpError(
                self.path, f"was removed or became unreadable while it was being read ({os_cause(error)})"
            ) from error


@lru_cache(maxsize=32)  # a dump can have more shards than a process may open
def _cached_descriptor(file: DiskFile) -> Descriptor:
    descriptor = Descriptor(os.open(file.location, os.O_RDONLY | os.O_NONBLOCK))
    file.require_unchanged(version_of(os.fstat(descriptor.number)))
    return descriptor


class Pipe(DumpFile):
    """Standard input or a named pipe. It can be read once, in order, by one thread."""

    size = None

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._descriptor = Descriptor(os.dup(0) if path == STDIN else os.open(path, os.O_RDONLY))
        self._position = self._zero_tail_start = 0
        if os.isatty(self._descriptor.number):
            raise DumpError(path, "is a terminal; pipe a dump in, or name a file")
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):  # only for speed, and not every stream is a pipe
                fcntl.fcntl(self._descriptor.number, fcntl.F_SETPIPE_SZ, _PIPE_BLOCK)

    def read_some(self, offset: int, buffer: memoryview) -> int:
        if offset < self._position:
            raise DumpError(self.path, "a pipe cannot be read twice; save it to a file")
        self._skip_to(offset)
        got = os.readv(self._descriptor.number, [buffer]) if self._position == offset else 0
        self._advance(buffer[:got])
        return got

    def seekable(self, start: bytes = b"", most: int | None = None) -> Spool:
        return Spool(self, start, most)

    def _advance(self, block: bytes | memoryview) -> None:
        if kept := _length_before_zeros(block):
            self._zero_tail_start = self._position + kept
        self._position += len(block)

    def zero_tail_start(self) -> int:
        """Where the trailing zero bytes begin. Valid only after the pipe has been read."""
        return self._zero_tail_start

    def _skip_to(self, offset: int) -> None:
        while self._position < offset:
            skipped = os.read(self._descriptor.number, min(offset - self._position, _PIPE_BLOCK))
            if not skipped:
                return
            self._advance(skipped)

    def truncation_error(self, offset: int) -> DumpError:
        return DumpError(self.path, cut_short_message(self.data_end - self._position, self.data_end))

    def verify(self) -> None:
        with reading(self.path):
            self._skip_to(self.data_end + (1 << 30))  # bounded, since the pipe may never end
        if self._position < self.data_end:
            raise self.truncation_error(self._position)
        if self._position > self.data_end:
            raise DumpError(self.path, trailing_bytes_message(self._position - self.data_end, self))


class Spool(DumpFile):
    """A pipe's bytes, copied to an unnamed temporary file that disappears with the process."""

    size: int

    def __init__(self, pipe: Pipe, start: bytes, most: int | None) -> None:
        import tempfile

        super().__init__(pipe.path)
        block, self.size = memoryview(bytearray(_PIPE_BLOCK)), len(start)
        try:
            with tempfile.TemporaryFile() as spool:
                spool.write(start)
                while (most is None or self.size <= most) and (got := pipe.read_up_to(self.size, block)):
                    self.size += spool.write(block[:got])
                self._descriptor = Descriptor(os.dup(spool.fileno()))
        except OSError as error:
            raise DumpError(
                pipe.path,
                f"could not be copied to a temporary file in {tempfile.gettempdir()} ({os_cause(error)}); "
                "set TMPDIR to a folder with free space",
            ) from error
        self.location = f"/dev/fd/{self._descriptor.number}"

    def read_some(self, offset: int, buffer: memoryview) -> int:
        return os.preadv(self._descriptor.number, [buffer], offset)

    def truncation_error(self, offset: int) -> DumpError:
        return DumpError(self.path, cut_short_message(self.data_end - offset, self.data_end))

    def verify(self) -> None:
        """Does nothing: no other process can change an unnamed file."""


def copy_into(buffer: memoryview, data: bytes | memoryview, offset: int) -> int:
    """Copies as much of `data` from `offset` on as fits in the buffer. Returns the byte count."""
    part = data[offset : offset + len(buffer)]
    buffer[: len(part)] = part
    return len(part)


class DerivedFile(DumpFile):
    """A virtual file whose bytes are computed from a real file's as they are read."""

    size: int

    def __init__(self, base: DumpFile, size: int) -> None:
        super().__init__(base.path)
        self.base, self.size, self.data_end, self.readers = base, size, size, base.readers

    def truncation_error(self, offset: int) -> DumpError:
        return self.base.truncation_error(offset)

    def verify(self) -> None:
        self.base.verify()
