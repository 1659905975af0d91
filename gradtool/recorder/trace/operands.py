"""Describes the values of an operation's inputs, and matches them to a well-known cause of NaN or Inf."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtool.recorder.hooks.private import local_part
from gradtool.runs.incidents import Operand
from gradtool.training.live import PLAIN_TYPES

ROOTS = {"sqrt", "rsqrt", "pow"}
LOGS = {"log", "log2", "log10", "log1p", "logit", "xlogy", "lgamma", "kl_div"}
ANGLES = {"acos", "asin", "atanh", "acosh"}
DIVISIONS = {"div", "reciprocal", "remainder", "fmod"}
SPREADS = {"std", "var", "std_mean", "var_mean"}
DECOMPOSITIONS = {"svd", "eigh", "eig", "qr", "det", "slogdet", "logdet", "cholesky", "inv", "solve"}
SOFTMAXES = {"softmax", "log_softmax", "logsumexp"}
# Operations with a singularity or a limited domain. The tracer keeps their inputs until their backward has run.
SINGULAR = ROOTS | LOGS | ANGLES | DIVISIONS | SPREADS
SINGULAR |= {"atan2", "angle", "vector_norm", "logsumexp", "erfinv", "hypot"}
_BLOCK = 1 << 17  # entries


class NonfiniteCounts(NamedTuple):
    """How many entries of a tensor are NaN, inf and -inf. It is false if all are finite."""

    nan: int
    posinf: int
    neginf: int

    def __bool__(self) -> bool:
        return any(self)

    @property
    def value(self) -> str:
        return "NaN" if self.nan else "Inf"


_ALL_FINITE = NonfiniteCounts(0, 0, 0)


def has_float_values(tensor: Any) -> bool:
    """Whether the tensor is float or complex, and has been materialised."""
    return (
        isinstance(tensor, Tensor)
        and not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor))
        and (tensor.is_floating_point() or tensor.is_complex())
    )


def is_freed(tensor: Tensor) -> bool:
    """Whether the tensor has entries but no memory, as when a framework has offloaded or sharded a weight."""
    is_dense = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.numel() > 0 and (tensor.is_meta or not tensor.untyped_storage().nbytes())


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is dense, is no subclass, and holds its values in its own memory."""
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided
    return is_dense and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def real_entries(tensor: Tensor) -> Tensor:
    """The tensor's stored entries on this rank, as a plain real tensor that supports arithmetic."""
    values = (tensor if type(tensor) is Tensor else local_part(tensor)).detach()
    if values.is_nested or values.layout != torch.strided:
        values = (values.coalesce() if values.is_sparse else values).values()
    if values.is_complex():
        return torch.view_as_real(values.resolve_conj())
    return values.float() if values.element_size() == 1 and values.is_floating_point() else values


def _blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Splits tensors of one shape into matching views, so that temporaries of them stay small."""
    first = tensors[0]
    if first.numel() <= _BLOCK:
        yield tensors
        return
    dim = first.shape.index(max(first.shape))
    for parts in zip(*(tensor.chunk(-(-first.numel() // _BLOCK), dim) for tensor in tensors), strict=True):
        yield from _blocks(*parts)


def _counts(values: Tensor, *tests: Callable[[Tensor], Tensor]) -> list[int]:
    counts = torch.zeros(len(tests), dtype=torch.int64, device=values.device)
    for (block,) in _blocks(values):
        counts += torch.stack([test(block).sum() for test in tests])
    return counts.tolist()


def count_nonfinite(tensor: Any) -> NonfiniteCounts:
    if not (has_float_values(tensor) and (values := real_entries(tensor)).numel()):
        return _ALL_FINITE
    if math.isfinite(values.amax()) and math.isfinite(values.amin()):
        return _ALL_FINITE
    return NonfiniteCounts(*_counts(values, torch.isnan, torch.isposinf, torch.isneginf))


def nonfinite_rows(tensor: Tensor, dim: int) -> list[int]:
    """The indices along `dim` that hold a NaN or Inf."""
    values = real_entries(tensor).unsqueeze(-1)
    others = [other for other in range(values.ndim) if other != dim]
    return (~(values.amax(others).isfinite() & values.amin(others).isfinite())).nonzero().flatten().tolist()


def operand_of(value: Tensor | float, result: Tensor | None = None) -> Operand:
    """Describes a tensor or a number. With `result`, also its range at the entries where the result is nonfinite."""
    if isinstance(value, Tensor):
        values, shape, dtype = real_entries(value), tuple(value.shape), dtype_name(value)
    else:
        values, shape, dtype = torch.tensor(value, dtype=torch.float64), (), type(value).__name__
    tests = torch.isnan, torch.isposinf, torch.isneginf, torch.logical_not
    nan, posinf, neginf, zeros = _counts(values, *tests)
    least, greatest = _finite_range(block for (block,) in _blocks(values)) or (None, None)
    failing: tuple[float, ...] = ()
    if result is not None and _broadcasts_to(values.shape, (result := real_entries(result)).shape):
        pairs = _blocks(values.expand(result.shape), result)
        failing = _finite_range(block[~outcome.isfinite().to(block.device)] for block, outcome in pairs)
    return Operand(shape, dtype, nan, posinf, neginf, zeros, least, greatest, tuple(dict.fromkeys(failing)))


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _finite_range(blocks: Iterable[Tensor]) -> tuple[float, ...]:
    """The least and the greatest finite entry, if there is one."""
    finite = (block[block.isfinite()] for block in blocks)
    ends = [float(end) for block in finite if block.numel() for end in block.aminmax()]
    return (min(ends), max(ends)) if ends else ()


def _broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in pairs)


def cause_of(op: str, operands: Sequence[Operand], result: Tensor, *, is_backward: bool) -> str | None:
    """The key of `report.causes.CAUSES` that fits, if any. `operands` are the forward operation's, even in backward."""
    first, last = (operands[0], operands[-1]) if operands else (Operand((), ""),) * 2
    is_nan = bool(count_nonfinite(result).nan)
    if any(operand.dtype == "float" and (operand.nan or operand.posinf) for operand in operands):
        return "number"
    if op == "nll_loss" and not is_backward:
        return "labels_ignored" if is_nan and not first.neginf else "masked_label"
    if op == "ctc_loss" and not (is_nan or is_backward):
        return "impossible_alignment"
    if op in SPREADS | {"mean", "median", "nanmean", "mse_loss", "l1_loss"} and 0 in first.shape:
        return "empty"
    if op in SPREADS and is_nan:
        return "no_spread" if is_backward else "one_value"
    if op in DECOMPOSITIONS:
        return "decomposition"
    if any(operand.neginf for operand in operands) and is_nan:
        return "mask_arithmetic"
    if op in LOGS and is_backward and is_nan and 0 in first.values:  # 0 / 0: nothing used the -inf
        return "dropped"
    if op in ROOTS | LOGS and any(value <= (-1 if op == "log1p" else 0) for value in first.values):
        edge = "negative" if is_nan and min(first.values) < 0 else "zero"
        return f"{'root' if op in ROOTS else 'log'}_of_{edge}"
    if op in ANGLES:
        return "angle"
    if op in DIVISIONS and 0 in last.values:
        return "division_by_zero"
    if op in ("atan2", "angle", "hypot", "vector_norm") and is_backward and first.zeros:
        return "zero_vector"
    if is_nan and any(operand.nan or operand.posinf for operand in operands):
        return None
    if result.dtype == torch.float16 and not (is_nan and op in SINGULAR):
        return "fp16_overflow"
    if is_nan:
        return None
    return "exp_overflow" if op in ("exp", "expm1", "cosh", "sinh") else "overflow"
