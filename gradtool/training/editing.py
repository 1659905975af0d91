"""Scales and clamps live tensors in place, whatever their layout, dtype and device."""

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
from gradtool.training.lists import group_tensors
from gradtool.training.ranks import all_gather, sharded_axes
from gradtool.training.slices import indices_of, is_held


def require_floating(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            raise TypeError(f"only floating-point and complex tensors can be clipped, not {tensor.dtype}")


@contextmanager
def _editable_values(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the dense values of this rank's shard to be edited in place, and then bumps autograd's version."""
    values = live.local(tensor)
    if values.is_sparse and not values.is_coalesced():
        with torch.no_grad():
            values = tensor.copy_(tensor.coalesce()).detach()
    yield live.stored_values(values)
    torch.autograd.graph.increment_version(tensor)


def _chunks(engine: Engine, values: Tensor) -> tuple[Tensor, Iterator[Chunk[Tensor]]]:
    """Returns the values as a contiguous tensor, copied only if necessary, and the chunks of that tensor's bytes."""
    dense = (values if values.is_cuda else values.cpu()).resolve_conj().resolve_neg().contiguous()
    parts = dense if dense.dtype in STORED_TYPES else torch.view_as_real(dense)
    dtype = STORED_TYPES[parts.dtype]
    owners = [(as_bytes(parts), parts.nbytes * 8 // dtype.bits, (dtype,), False)] if values.numel() else []
    return dense, plan_chunks(owners, partial(engine.chunk_elements, small=True))


def _chunk_data(engine: Engine, chunk: Chunk[Tensor]) -> Bytes:
    """A view of the chunk's bytes in the tensor's memory."""
    first = chunk.dtype.nbytes(chunk.starts[0])
    data = chunk.owners[0] if chunk.owners[0].is_cuda else engine.upload(chunk.owners[0].numpy().data)
    return data[first : first + chunk.nbytes]


def _row_layout(values: Tensor) -> RowLayout:
    """The tensor's row layout for the engine, which counts a complex128 or complex32 value as two elements."""
    width = RowLayout.of(values.shape).width
    return RowLayout(0, width if values.dtype in STORED_TYPES else 2 * width)


def _local_units(tensor: Tensor) -> NDArray[Any] | slice:
    """For each row of this rank's shard, the index of its AGC unit in the whole tensor."""
    return indices_of(tensor).get(0, slice(None)) if tensor.ndim > 1 else slice(None)


def _apply(values: Tensor, change: Scale | RowScales) -> None:
    """Scales one tensor in place, chunk by chunk. This is the general path, for any dtype and strides."""
    runner = live.runner_for(values.device)
    dense, chunks = _chunks(runner.engine, values)

    def work(chunk: Chunk[Tensor]) -> None:
        with np.errstate(all="ignore"):
            apply_edit(
                runner.engine, _chunk_data(runner.engine, chunk), chunk.dtype, Edit(change), chunk.starts[0]
            )

    for _ in map(work, chunks) if values.is_cuda else runner.map(work, chunks, dense.nbytes):
        pass
    if dense.data_ptr() != values.data_ptr():
        values.copy_(dense)


def mark_changed(tensors: Sequence[Tensor]) -> None:
    """Bumps the tensors' version counters, since autograd does not see a kernel write through an address."""
    if torch.__version__ >= "2.5":
        torch.autograd.graph.increment_version(tensors)
    else:
        for tensor in tensors:
            torch.autograd.graph.increment_version(tensor)


@live.without_function_modes()
def scale_(tensors: Sequence[Tensor], scale: Scale) -> None:
    """Scales finite tensors in place, rounding toward zero. A tensor that is listed twice is scaled once."""
    alike, rest = group_tensors(tensors)
    mark_changed(tensors)
    for group in alike:
        if native := group.native():
            native.rescale(scale.steps(native.dtype))
        elif queued := group.queued(L2):
            limit, norm, *powers_of_two = scale.steps(STORED_TYPES[group.dtype])
            on_device = torch.full((), norm, dtype=torch.float64, device=group.device)
            queued.clip_(limit * math.prod(powers_of_two), on_device)
        else:
            rest += group.places
    for tensor in {id(tensors[at]): tensors[at] for at in rest}.values():
        with _editable_values(tensor) as values:
            _apply(live.in_memory_order(values), scale)


def _representable_bounds(clamp: Clamp, dtype: torch.dtype) -> Clamp:
    """Moves finite bounds inward to values of the dtype. An infinite bound stays infinite, so that Inf passes."""
    within = clamp.within(STORED_TYPES[torch.complex64 if dtype.is_complex else dtype])
    return Clamp(
        *(
            bound if np.isfinite(requested) else requested
            for bound, requested in zip(within, clamp, strict=True)
        )
    )


@live.without_function_modes()
@torch.no_grad()
def clamp_(tensors: Sequence[Tensor], clamp: Clamp) -> None:
    """Clamps tensors in place. As in torch, Inf becomes the bound and NaN stays NaN."""
    if any(live.is_partial(tensors[at]) for at in live.dtensor_positions(tensors)):
        raise UsageError("a Partial DTensor cannot be clipped by value in place; redistribute it first")
    alike, rest = group_tensors(tensors)
    for group in alike:
        low, high = _representable_bounds(clamp, group.dtype)
        if native := group.native():
            native.clamp(low, high)
        else:
            torch._foreach_clamp_min_(group.values, low)
            torch._foreach_clamp_max_(group.values, high)
    mark_changed(tensors)
    for tensor in (tensors[at] for at in rest):
        if tensor.layout != torch.strided and not clamp.low <= 0 <= clamp.high:
            raise UsageError("a sparse tensor can only be clipped to a range that includes 0")
        low, high = _representable_bounds(clamp, tensor.dtype)
        with _editable_values(tensor) as values:
            if values.element_size() == 1:  # torch has no arithmetic on 8-bit floats
                values.copy_(values.float().clamp_(low, high))
            else:
                values.clamp_(low, high)


def _unit_norms(tensor: Tensor) -> NDArray[Any]:
    """The L2 norm of each AGC unit of the whole tensor. For a DTensor this is a collective."""
    values = live.local(tensor).to_dense()
    engine, layout = live.runner_for(values.device).engine, _row_layout(values)
    parts = [AxisValues(0, np.zeros(AGC.units(values.shape)))]
    for chunk in _chunks(engine, values)[1]:
        decoded = engine.decode(_chunk_data(engine, chunk), chunk.dtype)
        parts += row_norms(engine, [DecodedRows(decoded, chunk.dtype, chunk.starts[0], layout)])
    norms = np.zeros(AGC.units(tensor.shape))
    if values.numel():
        norms[_local_units(tensor)] = merge_axis(parts, np.hypot).values
    for mesh, axis, _ in sharded_axes([tensor]):
        norms = np.hypot.reduce(all_gather(norms, mesh, axis))
    return norms


def clip_units_(tensor: Tensor, weight: Tensor, rule: AGC) -> bool:
    """Applies AGC to one gradient in place, and returns whether any unit was over its limit."""
    if live.is_partial(tensor):
        raise UsageError("AGC cannot clip a Partial DTensor; redistribute it first")
    if tensor.layout not in (torch.strided, torch.sparse_coo, torch.sparse_csr):
        raise UsageError(f"AGC cannot clip {tensor.layout} tensors; use dense, COO or CSR")
    if not is_held(tensor):
        return False
    norms, limits = _unit_norms(tensor), rule.limits(_unit_norms(weight))
    if not (norms > limits).any():
        return False
    with _editable_values(tensor) as values:
        units = _local_units(tensor)
        if tensor.layout != torch.strided and tensor.ndim > 1:
            # Each stored block of a sparse tensor lies within one row, so it is scaled as a row of its own.
            units = tensor.detach().to_sparse_coo().coalesce().indices()[0].cpu().numpy()
            values = values.view(len(values), -1)
        _apply(values, RowScales(limits[units], norms[units], _row_layout(values)))
    return True
