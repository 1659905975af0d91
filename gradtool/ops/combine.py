"""Linear combinations of dumps, summed in float64 and rounded once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gradtool.dtypes import F32, F64, DType
from gradtool.dumps.dump import Dump, Tensor, shared_metadata
from gradtool.dumps.zero_tail import warn_of_zero_tails
from gradtool.engines.base import L2, Bytes, Engine, Term
from gradtool.errors import DumpError, UsageError
from gradtool.execution.chunks import Chunk
from gradtool.execution.context import Context
from gradtool.execution.lockstep import Group, fold_in_lockstep, read_side
from gradtool.execution.measure import Fold
from gradtool.formats.header import build_header
from gradtool.formats.provenance import RECORD_KEY, Provenance
from gradtool.names import counted, shortened, some_of, unwrapped, values_that
from gradtool.ops.pairing import by_shared_name
from gradtool.storage.files import OFFSETS_KEY
from gradtool.storage.writer import Output, Transaction
from gradtool.summary import Summary, merge


class CombineSettings(NamedTuple):
    """The combination sum(weight * input) / divisor, stored in `dtype` or else in that of the inputs."""

    weights: Sequence[float]
    divisor: float = 1.0
    dtype: DType | None = None
    unscale: bool = True  # divide each input by its loss scale first


class Combined(NamedTuple):
    """The statistics of one output tensor, or of a part of it."""

    summary: Summary  # of the stored values
    overflowed: int  # entries that were finite in every input, but too large to store
    underflowed: int


def merge_combined(parts: Sequence[Combined]) -> Combined:
    summary = merge([part.summary for part in parts], L2.orders)
    return Combined(summary, sum(part.overflowed for part in parts), sum(part.underflowed for part in parts))


@dataclass(frozen=True)
class Combination:
    """The report on a combined file."""

    path: str
    tensors: list[tuple[Tensor, Combined]]  # the tensors have the output's dtypes
    partial: bool  # an input was damaged, and was read with --salvage
    lost: list[str]  # the tensors that were left out for that reason


def combine(
    context: Context, dumps: Sequence[Dump], recipe: CombineSettings, path: str, *, force: bool
) -> Combination:
    """Writes the combination of the dumps to one safetensors file, atomically."""
    notify, engine = context.listener.notify, context.runner.engine
    groups = _groups(context, dumps)
    stored = {group[0].name: group[0]._replace(dtype=_stored_dtype(group, recipe.dtype)) for group in groups}
    header, starts = build_header(
        ((tensor.name, tensor.dtype, tensor.shape) for tensor in stored.values()), _metadata(dumps, stored)
    )
    groups.sort(key=lambda group: starts[group[0].name])
    weights = [
        _unscaled_weight(context, weight, dump) if recipe.unscale else weight
        for weight, dump in zip(recipe.weights, dumps, strict=True)
    ]
    # Scaling by a power of two is exact, and keeps the sum from overflowing before it is divided.
    headroom = 2.0 ** -math.ceil(math.log2(recipe.divisor))
    recipe = CombineSettings(
        [weight * headroom for weight in weights], recipe.divisor * headroom, recipe.dtype
    )
    summed = [tensor for tensor in stored.values() if tensor.dtype.encoding]
    fold: Fold[Combined, Combined] = Fold(summed, merge_combined)
    with Transaction(overwrite=force) as transaction:
        mode_of = dumps[0].files[0].disk_path if dumps[0].files else None
        with transaction.create(path, mode_of=mode_of) as output:
            output.write_at(0, header)
            combiner = _ChunkCombiner(engine, recipe, stored, starts, output)
            fold_in_lockstep(
                context.runner,
                groups,
                combiner.spans,
                fold,
                most_elements=lambda dtype: engine.chunk_elements(dtype, small=True),
                sequential=output.sequential,
            )
        for dump in dumps:
            dump.verify()
            warn_of_zero_tails(dump, notify)
        transaction.commit()
    tensors = list(zip(summed, fold.results(), strict=True))
    for verb, outcome in (("overflow", "on storing"), ("underflow", "to zero")):
        counts = {tensor.name: getattr(combined, f"{verb}ed") for tensor, combined in tensors}
        if names := [name for name, count in counts.items() if count]:
            notify(
                f"{path}: {values_that(sum(counts.values()), verb)} {outcome}, in {some_of(names)}; "
                "choose a wider --dtype"
            )
    return Combination(
        path,
        tensors,
        any(dump.partial for dump in dumps),
        sorted({name for dump in dumps for name in dump.lost}),
    )


def _unscaled_weight(context: Context, weight: float, dump: Dump) -> float:
    """Divides a weight by the dump's loss scale, with a notice if the weight seems meant to do that itself."""
    loss_scale = context.loss_scale_of(dump)
    if loss_scale != 1 and math.isclose(weight * loss_scale, 1, rel_tol=1e-3):
        context.listener.notify(
            f"{dump.path}: its loss scale is divided out twice, automatically and by --scale; "
            "to divide it once, pass --scale 1 or --no-unscale"
        )
    return weight / loss_scale


def _groups(context: Context, dumps: Sequence[Dump]) -> list[Group]:
    """Matches the tensors of all inputs by name. Integer tensors come from the first input alone."""
    lost = {unwrapped(name) for dump in dumps for name in dump.lost}
    selection = context.selection._replace(integers=True)
    selected = [selection.measurable(dump, context.listener.notify) for dump in dumps]
    sides = by_shared_name(
        *([t for t in tensors if t.dtype.encoding and unwrapped(t.name) not in lost] for tensors in selected)
    )
    for dump, side in zip(dumps[1:], sides[1:], strict=True):
        if unmatched := sorted(side.keys() ^ sides[0].keys()):
            raise DumpError(
                dump.path,
                f"this dump and {dumps[0].path} do not both have {some_of(unmatched)}; "
                "leave them out with --exclude",
            )
        for name, tensor in side.items():
            first = sides[0][name]
            if (tensor.shape, tensor.dtype.parts) != (first.shape, first.dtype.parts):
                kinds = [f"{member.dtype.name} {list(member.shape)}" for member in (tensor, first)]
                raise DumpError(
                    dump.path, f"'{shortened(name)}' is {kinds[0]} here but {kinds[1]} in {dumps[0].path}"
                )
    integers = [tensor for tensor in selected[0] if not tensor.dtype.encoding]
    if integers:
        context.listener.notify(
            f"{counted(len(integers), 'integer or bool tensor')} copied from {dumps[0].path}"
        )
    return [*(tuple(side[name] for side in sides) for name in sides[0]), *((tensor,) for tensor in integers)]


def _stored_dtype(group: Group, wanted: DType | None) -> DType:
    """The output's dtype: `wanted`, or else the inputs'. If those differ, it is F64 if one is, and otherwise F32."""
    first = group[0]
    if first.dtype.kind != "float":
        return first.dtype
    if wanted and first.numel * wanted.bits % 8:
        raise UsageError(
            f"'{shortened(first.name)}' has an odd number of elements, but {wanted.name} stores them in pairs; "
            "choose another --dtype"
        )
    dtypes = {wanted} if wanted else {tensor.dtype for tensor in group}
    if len(dtypes) == 1:
        return dtypes.pop()
    return F64 if F64 in dtypes else F32


def _metadata(dumps: Sequence[Dump], stored: dict[str, Tensor]) -> dict[str, str]:
    """The metadata that all inputs share, without what describes their slices, ranks and loss scales."""
    shared = shared_metadata([dump.metadata for dump in dumps])
    shared = {key: text for key, text in shared.items() if key not in (OFFSETS_KEY, RECORD_KEY)}
    if dumps[0].ordered:
        step = dumps[0].step if len({dump.step for dump in dumps}) == 1 else None
        shared |= Provenance(order=tuple(stored), step=step).as_metadata()
    return shared


class _ChunkCombiner(NamedTuple):
    engine: Engine
    recipe: CombineSettings
    stored: dict[str, Tensor]
    starts: dict[str, int]
    output: Output

    def spans(self, chunk: Chunk[Group]) -> list[Combined]:
        """Combines and writes one chunk, and returns the statistics of each slice. An integer chunk is only copied."""
        engine, name = self.engine, chunk.owners[0][0].name
        dtype = self.stored[name].dtype
        # A chunk's spans are contiguous in the output too.
        offset = self.starts[name] + dtype.nbytes(chunk.starts[0])
        if not dtype.encoding:
            self.output.write_at(offset, read_side(engine, chunk, 0, slot=0))
            return []
        terms = [
            Term(partial(self._load, chunk, side), chunk.dtypes[side], weight)
            for side, weight in enumerate(self.recipe.weights)
        ]
        buffer = engine.buffer(dtype.nbytes(sum(chunk.spans)))
        data = engine.upload(buffer)
        lost = engine.combine(terms, self.recipe.divisor, data, dtype, chunk.spans)
        summaries = engine.summarize(data, dtype, chunk.spans, L2)
        engine.download(data, buffer)
        self.output.write_at(offset, buffer)
        return [Combined(summary, *counts) for summary, counts in zip(summaries, lost, strict=True)]

    def _load(self, chunk: Chunk[Group], side: int, slot: int) -> Bytes:
        return self.engine.upload(read_side(self.engine, chunk, side, slot))
