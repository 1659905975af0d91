"""The `param_*` functions, which treat a group of tensors as one vector.

A group is a tensor or an iterable of tensors, such as `model.parameters()`. Results are tuples, and are
differentiable. Two groups must match in length and in shapes, or ValueError is raised.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradtool.engines.base import Request
from gradtool.errors import UsageError
from gradtool.training import live
from gradtool.training.eager import eager
from gradtool.training.norms import as_scalar
from gradtool.training.reductions import Dot, JointNorm, widened
from gradtool.training.summaries import summarize

Group = Tensor | Iterable[Tensor]
Nested = Tensor | Iterable[Any]
Scalar = float | Tensor


def _tensors(group: Group) -> tuple[Tensor, ...]:
    return (group,) if isinstance(group, Tensor) else tuple(group)


def _pairs(a: Group, b: Group) -> list[tuple[Tensor, Tensor]]:
    """Pairs up two groups, and moves each tensor of b to its partner's device."""
    first, second = _tensors(a), _tensors(b)
    if len(first) != len(second):
        raise UsageError(f"the groups differ in length: {len(first)} and {len(second)}")
    for at, (x, y) in enumerate(zip(first, second, strict=True)):
        if x.shape != y.shape:
            raise UsageError(
                f"tensor {at} of the two groups differs in shape: {list(x.shape)} and {list(y.shape)}"
            )
    return [(x, y.to(x.device)) for x, y in zip(first, second, strict=True)]


def _scaled(scalar: Scalar, tensor: Tensor) -> Tensor:
    return tensor * (scalar.reshape(()).to(tensor.device) if isinstance(scalar, Tensor) else scalar)


def _add(x: Tensor, y: Tensor) -> Tensor:
    return y + x if x.layout != torch.strided else x + y  # torch has dense + sparse, but not sparse + dense


def param_zero_like(a: Group) -> tuple[Tensor, ...]:
    """Returns a tuple with `torch.zeros_like` of each tensor in `a`."""
    return tuple(torch.zeros_like(x) for x in _tensors(a))


def param_add(a: Group, b: Group) -> tuple[Tensor, ...]:
    """Returns a + b, tensor by tensor, as a tuple. The two groups must match in length and in shapes."""
    return tuple(_add(x, y) for x, y in _pairs(a, b))


def param_diff(a: Group, b: Group) -> tuple[Tensor, ...]:
    """Returns a - b, tensor by tensor, as a tuple. The two groups must match in length and in shapes."""
    return tuple(x - y if x.layout == torch.strided else _add(x, -y) for x, y in _pairs(a, b))


def param_mult(a: Group, b: Group) -> tuple[Tensor, ...]:
    """Returns the elementwise product a * b as a tuple. The two groups must match in length and in shapes."""
    return tuple(x * y for x, y in _pairs(a, b))


def param_neg(a: Group) -> tuple[Tensor, ...]:
    """Returns a tuple with each tensor in `a` negated."""
    return tuple(-x for x in _tensors(a))


def param_scalar_prod(scalar: Scalar, a: Group) -> tuple[Tensor, ...]:
    """Returns a tuple with each tensor in `a` multiplied by `scalar`, a number or a one-element tensor."""
    return tuple(_scaled(scalar, x) for x in _tensors(a))


def param_scaled_add(a: Group, b: Group, scale: Scalar) -> tuple[Tensor, ...]:
    """Returns a + scale * b, tensor by tensor, as a tuple. `scale` is a number or a one-element tensor."""
    return tuple(_add(x, _scaled(scale, y)) for x, y in _pairs(a, b))


@eager
def param_dot(a: Group, b: Group) -> Tensor:
    """Returns the dot product of two groups of tensors, as a differentiable 0-d float64 tensor.

    If any tensor is complex, `a` is conjugated and the result is complex128.
    """
    pairs = _pairs(a, b)
    total = as_scalar(0.0, [x for x, _ in pairs])
    for x, y in pairs:
        if any(
            tensor.is_complex() or tensor.layout != torch.strided or live.is_distributed(tensor)
            for tensor in (x, y)
        ):
            x, y = (tensor if tensor.layout == torch.strided else tensor.to_dense() for tensor in (x, y))
            dot = live.whole((widened(x).conj() * widened(y)).sum())
        else:
            dot = Dot.apply(x, y)  # type: ignore[no-untyped-call]
        total = total + dot.to(total.device)
    return total


@eager
def param_norm(a: Group, p: float = 2) -> Tensor:
    """Returns the p-norm of all elements as one vector, as a differentiable 0-d float64 tensor.

    For p = inf that is the largest magnitude, not the matrix norm. Unlike `w.abs().max()`, the forward pass makes no
    copy of a tensor, so it suits a max-norm penalty on large weights.

    >>> param_norm([torch.tensor([[1.0, -7.0], [3.0, 2.0]])], float("inf")).item()
    7.0
    """
    tensors = []
    for x in _tensors(a):
        tensors.append(live.stored_values(live.reduced(x)))
        if tensors[-1].numel() < x.numel():  # a sparse tensor's zeros matter for p < 0
            tensors.append(tensors[-1].new_zeros(1))
    return JointNorm.apply(float(p), *tensors)[0]  # type: ignore[no-any-return, no-untyped-call]


def param_transpose(a: Group) -> tuple[Tensor, ...]:
    """Returns a tuple with each 2-D tensor in `a` transposed, and the other tensors unchanged."""
    return tuple(x.t() if x.ndim == 2 else x for x in _tensors(a))


def param_copy(a: Group) -> tuple[Tensor, ...]:
    """Returns a tuple with a detached clone of each tensor in `a`."""
    return tuple(x.detach().clone() for x in _tensors(a))


@eager
def param_is_finite(a: Group) -> bool:
    """Returns whether no tensor in `a` contains NaN or Inf."""
    return not summarize(_tensors(a), Request(())).total().nonfinite


def param_sizes(a: Group) -> tuple[torch.Size, ...]:
    """Returns a tuple with the shape of each tensor in `a`."""
    return tuple(x.shape for x in _tensors(a))


def param_numel(a: Group) -> int:
    """Returns the total number of elements of the tensors in `a`."""
    return sum(x.numel() for x in _tensors(a))


def _as_tuples(group: Nested) -> Any:
    """Converts nested iterables to nested tuples, so that even a generator can be walked twice."""
    if isinstance(group, str):
        raise TypeError("expected tensors, not str")
    return group if isinstance(group, Tensor) else tuple(map(_as_tuples, group))


def _leaves(group: Any) -> Iterator[Tensor]:
    if isinstance(group, Tensor):
        yield group
    else:
        for tensor in group:
            yield from _leaves(tensor)


@eager
def param_flatten(a: Nested) -> Tensor:
    """Concatenates all tensors into one dense 1-D tensor, on the first tensor's device. `a` may be nested."""
    leaves = list(_leaves(_as_tuples(a)))
    return (
        torch.cat([live.whole(x).reshape(-1).to(leaves[0].device) for x in leaves])
        if leaves
        else torch.zeros(0)
    )


@eager
def param_reshape_like(flat: Tensor, a: Nested) -> tuple[Any, ...]:
    """Undoes `param_flatten`: splits `flat` into tuples with the nesting, shapes, devices and placements of `a`."""
    group = _as_tuples((a,) if isinstance(a, Tensor) else a)
    sizes = [x.numel() for x in _leaves(group)]
    if flat.ndim != 1 or len(flat) != sum(sizes):
        raise UsageError(
            f"the group has {sum(sizes):,} elements, but the flat tensor's shape is {list(flat.shape)}"
        )
    pieces = iter(flat.split(sizes) if sizes else ())

    def rebuilt(like: Any) -> Any:
        if not isinstance(like, Tensor):
            return tuple(map(rebuilt, like))
        piece = next(pieces).reshape(like.shape).to(like.device)
        return live.distributed_like(piece, like) if live.is_distributed(like) else piece

    return tuple(map(rebuilt, group))
