"""A log's bytes, from a file or a pipe, compressed or not, and its text as blocks of whole lines."""

from __future__ import annotations

import codecs
import contextlib
import itertools
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from gradtool.errors import DumpError, os_cause
from gradtool.logs.errors import NotALog
from gradtool.storage.stores import open_stream

BLOCK_BYTES = 1 << 20  # numpy's passes over a block stay in the processor's cache
SNIFFED_BYTES = 4096
_GZIP_MAGIC = b"\x1f\x8b"
_ARCHIVE_MAGICS = (b"PK\x03\x04", b"\x80")  # zip and pickle
_LONGEST_LINE = 256 * BLOCK_BYTES  # a whole JSON document may be one
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark begins it
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_MOST_STRAY_CONTROLS = 3


@dataclass(frozen=True)
class Request:
    path: str
    notify: Callable[[str], None]
    names: frozenset[str]  # columns that the user asked for, whatever they are called
    is_glance: bool = False  # only its first block is read

    def tell(self, text: str) -> None:
        self.notify(f"{self.path}: {text}")

    def error(self, cause: str) -> DumpError:
        return DumpError(self.path, cause)


def chunks_of(request: Request, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    try:
        with _opened(request.path) as file:
            first = file.read(size)
            chunks = itertools.chain([first], iter(lambda: file.read(size), b""))
            yield from _inflated(request, chunks) if first.startswith(_GZIP_MAGIC) else chunks
    except OSError as error:
        raise request.error(f"cannot read the log: {os_cause(error)}") from error


def _opened(path: str) -> contextlib.AbstractContextManager[BinaryIO]:
    return contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open_stream(path)


def _inflated(request: Request, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Unlike `gzip.open`, this keeps everything before the cut in a file that is still being written."""
    inflater = zlib.decompressobj(wbits=31)
    try:
        for chunk in chunks:
            while chunk:
                if inflater.eof:  # a resumed run appends another member
                    inflater = zlib.decompressobj(wbits=31)
                if inflated := inflater.decompress(chunk, BLOCK_BYTES):
                    yield inflated
                chunk = inflater.unused_data.lstrip(b"\0") if inflater.eof else inflater.unconsumed_tail
        yield inflater.flush()
    except zlib.error as error:
        raise request.error(f"its gzip data cannot be unpacked ({error})") from error
    if not inflater.eof:
        request.tell("its gzip data is cut short; what came before the cut was read")


def is_text(start: bytes) -> bool:
    text = start[:SNIFFED_BYTES].decode(_encoding_of(start), "replace")
    # A crash can leave a block of zeros. Bells and backspaces are text: Keras redraws its bar with them.
    controls = re.findall(r"[\x00-\x06]", re.sub(r"\0{64,}", "", text.rstrip("\0")))
    return len(controls) <= _MOST_STRAY_CONTROLS and not start.startswith(_ARCHIVE_MAGICS)


def _encoding_of(start: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    if re.match(rb"([^\0]\0){4}", start):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(\0[^\0]){4}", start) else "utf-8"


def decoded(text: bytes) -> str:
    """Only names and numbers matter, and they are ASCII in nearly any code page."""
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text.decode("cp1252", "replace")


class Text:
    """Blocks of lines that end in a line feed, in UTF-8 or a code page. It can be iterated once.

    A last line that had no end comes as a block of its own, once `is_open_ended` is set.
    """

    def __init__(self, path: str, start: bytes, rest: Iterator[bytes]) -> None:
        chunks: Iterator[bytes] = itertools.chain([start], rest)
        if (encoding := _encoding_of(start)) != "utf-8":
            chunks = map(str.encode, codecs.iterdecode(chunks, encoding, "ignore"))
        # Once it has freed one large array, glibc reuses the blocks' memory instead of mapping it afresh for each.
        np.empty(24 * BLOCK_BYTES, np.uint8)
        self.is_open_ended = False
        self._blocks = self._whole_lines(path, chunks)
        self._first = next(self._blocks, (b"", False))
        # With no other block to show it, the unended line belongs to the opening too.
        self._second = next(self._blocks, (b"", False))
        self.opening = self._first[0] + (self._second[0] if self._second[1] else b"")

    def __iter__(self) -> Iterator[bytes]:
        for block, is_open_ended in itertools.chain([self._first, self._second], self._blocks):
            if block:
                self.is_open_ended = is_open_ended
                yield block

    @staticmethod
    def _whole_lines(path: str, chunks: Iterator[bytes]) -> Iterator[tuple[bytes, bool]]:
        pending: list[bytes] = []
        for chunk in chunks:
            # A carriage return at the very end may be half of a line end.
            end = max(chunk.rfind(b"\n"), chunk.rstrip(b"\r").rfind(b"\r")) + 1
            if end:
                yield _tidied(b"".join([*pending, chunk[:end]])), False
                pending.clear()
            pending.append(chunk[end:])
            if sum(map(len, pending)) > _LONGEST_LINE:
                raise NotALog(
                    path, f"it has a line of over {_LONGEST_LINE >> 20} MB, which is more than can be read"
                )
        last = _tidied(b"".join(pending).rstrip(b"\0\x1a"))  # DOS ends text with Ctrl-Z
        if last.strip():
            yield last.removesuffix(b"\n") + b"\n", not last.endswith(b"\n")


def _tidied(block: bytes) -> bytes:
    if b"\r" in block:
        block = _with_line_feeds(block)
    if b"\0" in block:
        block = re.sub(rb"(?m)^\0+", b"", block).replace(b"\0", b"?")
    if not block.isascii():
        block = block.replace(codecs.BOM_UTF8, b"").removeprefix(codecs.BOM_UTF8.decode("cp1252").encode())
    return block


def _with_line_feeds(block: bytes) -> bytes:
    """A carriage return is part of a line's end on Windows, and elsewhere begins a bar's next drawing."""
    text = np.frombuffer(block + b" ", np.uint8)
    following = text[np.flatnonzero(text == ord("\r")) + 1]
    if (following == ord("\n")).all():
        return block.translate(None, b"\r")
    return block.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
