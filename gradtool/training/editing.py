"""Applies clipping decisions to live tensors, in place."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradtool.engines.base import L2, Bytes, Engine
from gradtool.engines.edits import Edit, RowScales, apply_edit
from gradtool.engines.row_norms import DecodedRows, row_norms
from gradtool.engines.rows import AxisValues, RowLayout, merge_axis
from gradtool.errors import UsageError
from gradtool.execution.chunks import Chunk, plan_chunks
from gradtool.formats.torch_tensors import STORED_TYPES, as_bytes
from gradtool.strategies import AGC, Clamp, Scale
from gradtool.training import live
from gradtool.training.lists import lists_of
from gradtool.training.ranks import exchanged, sharded_axes
from gradtool.training.slices import indices_of, is_held


def require_floating(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            raise TypeError(f"a tensor of {tensor.dtype} cannot be clipped")


@contextmanager
def _editable_values(tensor: Tensor) -> Iterator[Tensor]:
    """The dense local values, to be changed in place."""
    values = live.local(tensor)
    if values.is_sparse and not values.is_coalesced():
        with torch.no_grad():
            values = tensor.copy_(tensor.coalesce()).detach()
    yield live.stored_values(values)
    torch.autograd.graph.increment_version(tensor)


def _chunks(engine: Engine, values: Tensor) -> tuple[Tensor, Iterator[Chunk[Tensor]]]:
    """A contiguous stand-in for the values, which is themselves if possible, and the chunks of its bytes."""
    dense = (values if values.is_cuda else values.cpu()).resolve_conj().resolve_neg().contiguous()
    parts = dense if dense.dtype in STORED_TYPES else torch.view_as_real(dense)
    dtype = STORED_TYPES[parts.dtype]
    owners = [(as_bytes(parts), parts.nbytes * 8 // dtype.bits, (dtype,), False)] if values.numel() else []
    return dense, plan_chunks(owners, partial(engine.chunk_elements, small=True))


def _data_of(engine: Engine, chunk: Chunk[Tensor]) -> Bytes:
    """In the tensor's own memory."""
    first = chunk.dtype.nbytes(chunk.starts[0])
    data = chunk.owners[0] if chunk.owners[0].is_cuda else engine.upload(chunk.owners[0].numpy().data)
    return data[first : first + chunk.nbytes]


def _layout(values: Tensor) -> RowLayout:
    """In the elements of `_chunks`."""
    width = RowLayout.of(values.shape).width
    return RowLayout(0, width if values.dtype in STORED_TYPES else 2 * width)


def _units_of(tensor: Tensor) -> NDArray[Any] | slice:
    """The unit of the whole tensor that each of this rank's rows belongs to."""
    return indices_of(tensor).get(0, slice(None)) if tensor.ndim > 1 else slice(None)


def _apply(values: Tensor, change: Scale | RowScales) -> None:
    runner = live.runner_for(values.device)
    dense, chunks = _chunks(runner.engine, values)

    def work(chunk: Chunk[Tensor]) -> None:
        with np.errstate(all="ignore"):
            apply_edit(
                runner.engine, _data_of(runner.engine, chunk), chunk.dtype, Edit(change), chunk.starts[0]
            )

    for _ in map(work, chunks) if values.is_cuda else runner.map(work, chunks, dense.nbytes):
        pass
    if dense.data_ptr() != values.data_ptr():
        values.copy_(dense)


def mark_changed(tensors: Sequence[Tensor]) -> None:
    """For autograd, which does not see a write through an address."""
    if torch.__version__ >= "2.5":
        torch.autograd.graph.increment_version(tensors)
    else:
        for tensor in tensors:
            torch.autograd.graph.increment_version(tensor)


@live.unwatched()
def scale_(tensors: Sequence[Tensor], scale: Scale) -> None:
    """Rounds finite values toward zero. A tensor that is listed twice is scaled once."""
    alike, rest = lists_of(tensors)
    mark_changed(tensors)
    for members in alike:
        if memory := members.memory():
            memory.rescale(scale.steps(memory.dtype))
        elif queued := members.queued(L2):
            limit, norm, *powers_of_two = scale.steps(STORED_TYPES[members.dtype])
            on_device = torch.full((), norm, dtype=torch.float64, device=members.device)
            queued.clip_(limit * math.prod(powers_of_two), on_device)
        else:
            rest += members.places
    for tensor in {id(tensors[at]): tensors[at] for at in rest}.values():
        with _editable_values(tensor) as values:
            _apply(live.in_memory_order(values), scale)


def _bounds(clamp: Clamp, dtype: torch.dtype) -> Clamp:
    """With no bound on a side, Inf stays there too."""
    within = clamp.within(STORED_TYPES[torch.complex64 if dtype.is_complex else dtype])
    return Clamp(
        *(bound if np.isfinite(given) else given for bound, given in zip(within, clamp, strict=True))
    )


@live.unwatched()
@torch.no_grad()
def clamp_(tensors: Sequence[Tensor], clamp: Clamp) -> None:
    """Inf goes to the bound and NaN stays, as in torch."""
    if any(live.is_partial(tensors[at]) for at in live.distributed_among(tensors)):
        raise UsageError("a DTensor of partial sums cannot be clamped in place; redistribute it first")
    alike, rest = lists_of(tensors)
    for members in alike:
        low, high = _bounds(clamp, members.dtype)
        if memory := members.memory():
            memory.clamp(low, high)
        else:
            torch._foreach_clamp_min_(members.values, low)
            torch._foreach_clamp_max_(members.values, high)
    mark_changed(tensors)
    for tensor in (tensors[at] for at in rest):
        if tensor.layout != torch.strided and not clamp.low <= 0 <= clamp.high:
            raise UsageError("a sparse tensor cannot be clamped to a range that leaves out 0")
        low, high = _bounds(clamp, tensor.dtype)
        with _editable_values(tensor) as values:
            if values.element_size() == 1:  # torch has no arithmetic on 8-bit floats
                values.copy_(values.float().clamp_(low, high))
            else:
                values.clamp_(low, high)


def _unit_norms(tensor: Tensor) -> NDArray[Any]:
    """Of the whole tensor, on every rank."""
    values = live.local(tensor).to_dense()
    engine, layout = live.runner_for(values.device).engine, _layout(values)
    parts = [AxisValues(0, np.zeros(AGC.units(values.shape)))]
    for chunk in _chunks(engine, values)[1]:
        decoded = engine.decode(_data_of(engine, chunk), chunk.dtype)
        parts += row_norms(engine, [DecodedRows(decoded, chunk.dtype, chunk.starts[0], layout)])
    norms = np.zeros(AGC.units(tensor.shape))
    if values.numel():
        norms[_units_of(tensor)] = merge_axis(parts, np.hypot).values
    for mesh, axis, _ in sharded_axes([tensor]):
        norms = np.hypot.reduce(exchanged(norms, mesh, axis))
    return norms


def clip_units_(tensor: Tensor, weight: Tensor, rule: AGC) -> bool:
    """Returns whether any unit was over its limit."""
    if live.is_partial(tensor):
        raise UsageError("a DTensor of partial sums cannot be clipped by unit; redistribute it first")
    if tensor.layout not in (torch.strided, torch.sparse_coo, torch.sparse_csr):
        raise UsageError(f"{tensor.layout} tensors cannot be clipped by unit")
    if not is_held(tensor):
        return False
    norms, limits = _unit_norms(tensor), rule.limits(_unit_norms(weight))
    if not (norms > limits).any():
        return False
    with _editable_values(tensor) as values:
        units = _units_of(tensor)
        if tensor.layout != torch.strided and tensor.ndim > 1:
            # Each stored block of values lies in one row, and is taken as a row of its own.
            units = tensor.detach().to_sparse_coo().coalesce().indices()[0].cpu().numpy()
            values = values.view(len(values), -1)
        _apply(values, RowScales(limits[units], norms[units], _layout(values)))
    return True
