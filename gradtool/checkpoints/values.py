"""Measures each tensor of a checkpoint's file."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from gradtool.dumps.dump import Dump, SlicedTensor, Tensor
from gradtool.dumps.gather import read_elements, saved_slices
from gradtool.dumps.source import Source
from gradtool.engines.base import Request
from gradtool.errors import FileError
from gradtool.execution.context import Context
from gradtool.execution.dispatch import scan_sources
from gradtool.execution.measure import Measure, Norms, measure_tensors
from gradtool.formats.header import Slice
from gradtool.summary import Summary

SECOND_MOMENT = re.compile(r"(exp_avg_sq(_row|_col)?|square_avg)$")
_MEGATRON_BUCKET = re.compile(r"optimizer\.distributed\..*\.bucket_idx_[0-9]+\.")
_MEGATRON_ALIGNMENT = 64  # entries: each parameter starts at a multiple of it
_SHORTEST_TAIL = 8  # entries; fewer zeros may be the end of a pruned tensor
_BLOCK = 1 << 20  # entries


class Values(NamedTuple):
    tensor: Tensor
    summary: Summary
    negative: int = 0  # counted only in a file with second moments

    @property
    def name(self) -> str:
        return self.tensor.name


def values_of(context: Context, source: Source) -> tuple[Dump, list[Values]]:
    (scan,) = scan_sources(context, [source], _measure_for)
    if isinstance(scan, FileError):
        raise scan
    dump = context.open_named(source) if context.cluster else scan.dump  # a cluster's scan keeps no files
    tensors, found = {tensor.name: tensor for tensor in dump.tensors}, []
    for scanned, result in zip(scan.tensors, scan.results, strict=True):
        tensor = tensors[scanned.name]
        if unpadded := without_padding(tensor):
            tensor, (result,) = (
                unpadded,
                measure_tensors(context.local_runner, [unpadded], _measure_for(dump)),
            )
        is_plain = isinstance(result, Summary)
        found.append(
            Values(tensor, result)
            if is_plain
            else Values(tensor, result.summary, result.distribution.negative)
        )
    return dump, found


def _measure_for(dump: Dump) -> Measure[Any, Any]:
    """Norms are the quicker, but show no signs."""
    from gradtool.ops.describe import Describe

    request = Request((1.0, 2.0))
    has_moments = any(SECOND_MOMENT.search(tensor.name) for tensor in dump.tensors)
    return Describe(request, 1.0, most_rows=0) if has_moments else Norms(request)


def without_padding(tensor: Tensor) -> Tensor | None:
    """Megatron saves the gaps between a bucket's parameters as slices of unwritten memory, and never loads them."""
    slices = saved_slices(tensor) if _MEGATRON_BUCKET.search(tensor.name) else ()
    kept, length = list[Slice](), 0
    for piece in sorted(slices, key=lambda piece: piece.offsets or ()):
        if piece.numel > -(piece.offsets or (0,))[0] % _MEGATRON_ALIGNMENT:
            kept.append(piece._replace(offsets=(length,)))
            length += piece.numel
    return (
        SlicedTensor(tensor.name, tensor.dtype, (length,), tuple(kept)) if len(kept) < len(slices) else None
    )


def zero_tail(one: Values) -> int:
    """How many zeros it ends in. 0 if most of its zeros lie elsewhere, as in a pruned tensor."""
    tensor, zeros = one.tensor, one.summary.zeros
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
