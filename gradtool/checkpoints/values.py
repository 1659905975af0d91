"""Measures each tensor in a checkpoint's file."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from gradtool.dtypes import DType
from gradtool.dumps.dump import Dump, SlicedTensor, Tensor
from gradtool.dumps.gather import read_elements, saved_slices
from gradtool.dumps.source import Source
from gradtool.engines.base import Engine, Request
from gradtool.errors import FileError
from gradtool.execution.chunks import Chunk
from gradtool.execution.context import Context
from gradtool.execution.dispatch import scan_sources
from gradtool.execution.measure import Norms, measure_tensors
from gradtool.formats.header import Slice
from gradtool.ops.describe import Describe
from gradtool.summary import Summary, merge

SECOND_MOMENT = re.compile(r"(exp_avg_sq(_row|_col)?|square_avg)$")
_MEGATRON_BUCKET = re.compile(r"optimizer\.distributed\..*\.bucket_idx_[0-9]+\.")
_MEGATRON_ALIGNMENT = 64  # entries: each parameter starts at a multiple of this
_SHORTEST_TAIL = 8  # entries; fewer zeros may be the end of a pruned tensor
_BLOCK = 1 << 20  # entries


class Values(NamedTuple):
    """A tensor with its measured statistics."""

    tensor: Tensor
    summary: Summary
    negative: int  # the number of negative entries, counted for second moments only

    @property
    def name(self) -> str:
        return self.tensor.name


_Signed = tuple[Summary, int]


class _NormsAndSigns(NamedTuple):
    """A scan that measures norms, and counts negative entries only in chunks with a second moment, as that is slow."""

    request: Request = Request((1.0, 2.0))

    def chunk_elements(self, engine: Engine, dtype: DType) -> int:
        return engine.pass_elements(dtype)

    def spans(self, engine: Engine, chunk: Chunk[Slice]) -> list[_Signed]:
        if not any(SECOND_MOMENT.search(piece.name) for piece in chunk.owners):
            return [(summary, 0) for summary in Norms(self.request).spans(engine, chunk)]
        parts = Describe(self.request, 1.0, most_rows=0).spans(engine, chunk)
        return [(part.described.summary, part.described.distribution.negative) for part in parts]

    def merge(self, parts: Sequence[_Signed]) -> _Signed:
        return merge([summary for summary, _ in parts], self.request.orders), sum(count for _, count in parts)

    def finish(self, tensor: Tensor, whole: _Signed) -> _Signed:
        return whole


def values_of(context: Context, source: Source) -> tuple[Dump, list[Values]]:
    """Opens a file of a checkpoint and measures each tensor. Raises FileError if it cannot be read."""
    (scan,) = scan_sources(context, [source], lambda _: _NormsAndSigns())
    if isinstance(scan, FileError):
        raise scan
    dump = context.open_named(source) if context.cluster else scan.dump  # a cluster's scan keeps no files
    tensors, found = {tensor.name: tensor for tensor in dump.tensors}, []
    for scanned, result in zip(scan.tensors, scan.results, strict=True):
        if unpadded := without_padding(tensors[scanned.name]):
            found.append(
                Values(unpadded, *measure_tensors(context.local_runner, [unpadded], _NormsAndSigns())[0])
            )
        else:
            found.append(Values(tensors[scanned.name], *result))
    return dump, found


def without_padding(tensor: Tensor) -> Tensor | None:
    """A Megatron bucket without its padding, or None for a tensor that has none.

    Megatron saves the gaps between a bucket's parameters as uninitialised memory, and never loads them.
    """
    slices = saved_slices(tensor) if _MEGATRON_BUCKET.search(tensor.name) else ()
    kept, length = list[Slice](), 0
    for piece in sorted(slices, key=lambda piece: piece.offsets or ()):
        if piece.numel > -(piece.offsets or (0,))[0] % _MEGATRON_ALIGNMENT:
            kept.append(piece._replace(offsets=(length,)))
            length += piece.numel
    return (
        SlicedTensor(tensor.name, tensor.dtype, (length,), tuple(kept)) if len(kept) < len(slices) else None
    )


def zero_tail(measured: Values) -> int:
    """The number of zeros at a tensor's end. 0 if most of its zeros lie elsewhere, as in a pruned tensor."""
    tensor, zeros = measured.tensor, measured.summary.zeros
    if zeros == tensor.numel:
        return zeros
    tail = 0
    while zeros >= _SHORTEST_TAIL and tensor.dtype.bits >= 8 and tail < zeros:
        count = min(zeros - tail, _BLOCK)
        block = bytearray(tensor.dtype.nbytes(count))
        read_elements(tensor, tensor.numel - tail - count, memoryview(block))
        kept = len(block.rstrip(b"\0"))
        tail += (len(block) - kept) // tensor.dtype.nbytes(1)
        if kept:
            break
    return tail if tail >= max(_SHORTEST_TAIL, 0.9 * zeros) else 0
