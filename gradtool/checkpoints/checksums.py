"""Verifies the CRC-32s that torch.save records, which show a flipped bit that leaves the values plausible.

It takes a second pass over the files. safetensors and torch's legacy format have no checksums.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradtool.errors import FileError, UnreadableError
from gradtool.execution.runner import Runner
from gradtool.formats.archive import MEMBER_MAGIC, Archive
from gradtool.formats.distcp import read_metadata
from gradtool.formats.torch_save import reporting_damage
from gradtool.inventory.file_names import DISTCP_METADATA
from gradtool.storage.files import DumpFile
from gradtool.storage.freshness import Fingerprint, fingerprint_as_opened
from gradtool.storage.stores import open_file

_SHARE_BYTES = 64 << 20
_MOST_SHARES = 64  # each thread's task parses the archive's directory again


class _Share(NamedTuple):
    """One thread's part of the checksum work: every Nth member of one zip archive."""

    file: DumpFile
    start: int
    stop: int
    number: int
    shares: int

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) // self.shares

    def verify(self) -> None:
        if self.file.read(self.start, len(MEMBER_MAGIC)) == MEMBER_MAGIC:
            with reporting_damage(self.file.path):
                archive = Archive(self.file, self.start, self.stop)
                archive.verify(list(archive.members)[self.number :: self.shares])


def checksum_damage(runner: Runner, paths: Sequence[str]) -> tuple[str | None, Fingerprint | None]:
    """Describes the file that fails its checksum, or gives None. Also returns the fingerprint of files that passed."""
    try:
        files = {path: open_file(path) for path in paths}
        shares = list(_shares(files))
        list(runner.map(_Share.verify, shares, sum(share.nbytes for share in shares)))
        for file in files.values():
            file.verify()
    except UnreadableError:  # a disk or network error does not show that the checkpoint is damaged
        raise
    except FileError as error:
        return f"{os.path.basename(error.path)}: {error.cause}", None
    return None, fingerprint_as_opened(list(files.values()))


def _shares(files: dict[str, DumpFile]) -> Iterator[_Share]:
    # A distributed checkpoint's data file holds an archive for each slice.
    extents = {
        path: [(item.start, item.stop) for item in items]
        for metadata in files.values()
        if metadata.path.endswith(DISTCP_METADATA)
        for path, items in read_metadata(metadata).items.items()
    }
    for path, file in files.items():
        for start, stop in extents.get(path, [(0, file.size or 0)]):
            shares = min((stop - start) // _SHARE_BYTES + 1, _MOST_SHARES)
            yield from (_Share(file, start, stop, number, shares) for number in range(shares))
