"""Autograd functions for norms and dot products, which save no copies of their inputs for the backward pass."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from gradtool.training import live
from gradtool.training.norms import as_scalar, measure

_DOT_BLOCK = 1 << 20


def widened(tensor: Tensor) -> Tensor:
    """The tensor as float64 or complex128."""
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


class JointNorm(torch.autograd.Function):
    """The p-norm of several tensors as one vector."""

    @staticmethod
    def forward(p: float, *tensors: Tensor) -> tuple[Tensor, frozenset[int]]:
        """Returns the p-norm, and the indices of the tensors that get a gradient: none if p or the norm is 0."""
        if live.has_meta(tensors):
            return as_scalar(math.nan, tensors), frozenset()
        table, total = measure(tensors, p)
        summaries, norm = list(table), total.norm(p)
        holds_extreme = [
            not math.isinf(p) or math.isnan(norm) or summary.norm(p) == norm for summary in summaries
        ]
        active = frozenset(
            at for at, summary in enumerate(summaries) if p and norm and summary.numel and holds_extreme[at]
        )
        return as_scalar(norm, tensors), active

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, frozenset[int]]) -> None:
        ctx.p, ctx.active = inputs[0], output[1]
        ctx.save_for_backward(output[0], *inputs[1:])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
        norm, *tensors = ctx.saved_tensors
        active = {at: tensor for at, tensor in enumerate(tensors) if at in ctx.active}
        if math.isinf(ctx.p):
            # Entries that tie for the extreme share its gradient evenly.
            extremes = {at: _at_extreme(tensor, norm.detach()) for at, tensor in active.items()}
            upstream = upstream / sum(live.whole(mask.sum()).to(norm.device) for mask in extremes.values())

        def gradient(at: int, tensor: Tensor) -> Tensor:
            if at not in active:
                return torch.zeros_like(tensor)
            upstream_here, norm_here = upstream.to(tensor.device), norm.to(tensor.device)
            if math.isinf(ctx.p):
                return torch.mul(tensor.sgn() * extremes[at], upstream_here).to(tensor.dtype)
            ratios = widened(tensor) / norm_here
            if ctx.p != 2:
                ratios = ratios.sgn() * torch.where(ratios == 0, 1.0, ratios.abs()) ** (ctx.p - 1)
            return torch.mul(ratios, upstream_here).to(tensor.dtype)

        return None, *(
            gradient(at, tensor) if ctx.needs_input_grad[at + 1] else None
            for at, tensor in enumerate(tensors)
        )


def _at_extreme(tensor: Tensor, norm: Tensor) -> Tensor:
    """Marks the entries whose magnitude equals the norm, for p = ±inf."""
    norm = norm.to(tensor.device)
    if tensor.is_complex():  # torch's modulus can differ from ours in the last bit
        return (widened(tensor).abs() - norm).abs() <= 1e-15 * norm
    return (tensor == norm) | (tensor == -norm)


class Dot(torch.autograd.Function):
    """The dot product of two real, dense tensors, summed in float64 one block at a time."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        pairs = zip(a.reshape(-1).split(_DOT_BLOCK), b.reshape(-1).split(_DOT_BLOCK), strict=True)
        return torch.stack([(x.double() * y.double()).sum() for x, y in pairs]).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        return tuple(
            (other.to(torch.promote_types(a.dtype, b.dtype)) * upstream).to(tensor.dtype) if needed else None
            for tensor, other, needed in zip((a, b), (b, a), ctx.needs_input_grad, strict=True)
        )
