"""Cuts tensors into fixed-size pieces (spans), and packs neighbouring spans into chunks for an engine.

Span boundaries depend only on the tensor or slice, so results are bitwise identical for any packing or thread count.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from gradtool.dtypes import DType
from gradtool.summary import SPAN

_MAX_SPANS = 256  # bounds the memory for the results of a chunk of tiny tensors

# What a piece (span) is cut from: a stored slice, matching tensors of several dumps, or a live tensor.
Owner = TypeVar("Owner")


@dataclass(slots=True)
class Chunk(Generic[Owner]):
    """Consecutive pieces of tensors (spans) that an engine takes in one call. The lists have an entry for each."""

    dtypes: tuple[DType, ...]  # one for each dump that is being read
    owners: list[Owner]
    starts: list[int]  # the span's first element, within its owner
    spans: list[int]  # its number of elements

    @property
    def dtype(self) -> DType:
        return self.dtypes[0]

    @property
    def nbytes(self) -> int:
        numel = sum(self.spans)
        return sum(dtype.nbytes(numel) for dtype in self.dtypes)

    def places(self) -> Iterator[tuple[Owner, int, slice]]:
        """Yields each piece's tensor or slice, its first element there, and its range within the chunk."""
        at = 0
        for owner, start, count in zip(self.owners, self.starts, self.spans, strict=True):
            yield owner, start, slice(at, at + count)
            at += count

    def stretches(self) -> Iterator[tuple[Owner, int, slice]]:
        """Like `places`, but merges consecutive pieces of the same tensor or slice."""
        first = begin = end = 0
        for following, count in enumerate(self.spans, 1):
            end += count
            if following == len(self.spans) or not self.starts[following]:
                yield self.owners[first], self.starts[first], slice(begin, end)
                first, begin = following, end


def spans_of(numel: int) -> list[int]:
    """The lengths of the fixed-size pieces into which a tensor of `numel` elements is cut."""
    if 0 < numel <= SPAN:
        return [numel]
    whole, rest = divmod(numel, SPAN)
    return [SPAN] * whole + [rest] * bool(rest)


def plan_chunks(
    owners: Iterable[tuple[Owner, int, tuple[DType, ...], bool]], most_elements: Callable[[DType], int]
) -> Iterator[Chunk[Owner]]:
    """Cuts tensors into pieces and packs those into chunks. An item is (tensor, numel, dtypes, may share a chunk)."""
    chunk: Chunk[Owner] = Chunk((), [], [], [])
    room = 0
    for owner, numel, dtypes, joins in owners:
        start = 0
        for count in spans_of(numel):
            if (
                not (joins or start)
                or count > room
                or dtypes != chunk.dtypes
                or len(chunk.spans) == _MAX_SPANS
            ):
                if chunk.spans:
                    yield chunk
                chunk, room = Chunk(dtypes, [], [], []), most_elements(dtypes[0])
            chunk.owners.append(owner)
            chunk.starts.append(start)
            chunk.spans.append(count)
            start += count
            room -= count
    if chunk.spans:
        yield chunk
