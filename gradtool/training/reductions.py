"""Differentiable norms and dot products that keep nothing but their inputs for the backward pass."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from gradtool.training import live
from gradtool.training.norms import as_scalar, measure

_DOT_BLOCK = 1 << 20


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def whole(tensor: Any) -> Tensor:
    """A plain dense tensor with all the values, on every rank."""
    return (tensor.full_tensor() if live.is_distributed(tensor) else tensor).to_dense()  # type: ignore[no-any-return]


class JointNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, p: float, *tensors: Tensor) -> Tensor:
        summaries, value = measure(tensors, p)
        norm = as_scalar(value, tensors)
        ctx.p = p
        # Which tensors the norm depends on. Where it is 0, the subgradient 0 is taken, as in torch.
        ctx.active = [
            bool(p and value and own.numel) and not (math.isinf(p) and value == value != own.norm(p))
            for own in summaries
        ]
        ctx.save_for_backward(norm, *tensors)
        return norm

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        norm, *tensors = ctx.saved_tensors
        active = {at: tensor for at, tensor in enumerate(tensors) if ctx.active[at]}
        if math.isinf(ctx.p):
            # Entries that tie for the extreme share its gradient evenly.
            extremes = {at: _at_extreme(tensor, norm.detach()) for at, tensor in active.items()}
            upstream = upstream / sum(whole(mask.sum()).to(norm.device) for mask in extremes.values())

        def gradient(at: int, tensor: Tensor) -> Tensor:
            if at not in active:
                return torch.zeros_like(tensor)
            own_upstream, own_norm = upstream.to(tensor.device), norm.to(tensor.device)
            if math.isinf(ctx.p):
                return torch.mul(tensor.sgn() * extremes[at], own_upstream).to(tensor.dtype)
            ratios = widened(tensor) / own_norm
            if ctx.p != 2:
                ratios = ratios.sgn() * torch.where(ratios == 0, 1.0, ratios.abs()) ** (ctx.p - 1)
            return torch.mul(ratios, own_upstream).to(tensor.dtype)

        return None, *(
            gradient(at, own) if ctx.needs_input_grad[at + 1] else None for at, own in enumerate(tensors)
        )


def _at_extreme(tensor: Tensor, norm: Tensor) -> Tensor:
    norm = norm.to(tensor.device)
    if tensor.is_complex():  # torch's modulus can differ from ours in the last bit
        return (widened(tensor).abs() - norm).abs() <= 1e-15 * norm
    return (tensor == norm) | (tensor == -norm)


class Dot(torch.autograd.Function):
    """Of two real, dense tensors, summed in float64 a block at a time."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        pairs = zip(a.reshape(-1).split(_DOT_BLOCK), b.reshape(-1).split(_DOT_BLOCK), strict=True)
        return torch.stack([(x.double() * y.double()).sum() for x, y in pairs]).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        return tuple(
            (other.to(torch.promote_types(a.dtype, b.dtype)) * upstream).to(own.dtype) if needed else None
            for own, other, needed in zip((a, b), (b, a), ctx.needs_input_grad, strict=True)
        )
