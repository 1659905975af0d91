"""Decodes stored values to float64 and encodes them again, in torch. It rounds exactly as c/codec.h does."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from gradtool.dtypes import F32, DType, code_values

_CODE_TYPES = {8: torch.uint8, 16: torch.int16, 32: torch.int32, 64: torch.int64}


@cache
def _table(dtype: DType, device: torch.device) -> Tensor:
    # A blocking copy, so the table is complete before any stream reads it.
    return torch.tensor(code_values(dtype), dtype=torch.float64).to(device)


def typed(data: Tensor, dtype: DType) -> Tensor:
    """Views bytes as a tensor with one entry per real number. Only F4 and BOOL are copied."""
    if dtype.bits == 4:
        return torch.stack([data & 15, data >> 4], dim=1).reshape(-1)
    if dtype.name == "BOOL":
        return data != 0
    if dtype.kind == "float" and dtype.bits == 8:
        return data  # raw codes, since torch lacks some fp8 dtypes and mishandles NaN in others
    return data.view(getattr(torch, str((F32 if dtype.kind == "complex" else dtype).torch_name)))


def widened(values: Tensor, dtype: DType) -> Tensor:
    """Converts the result of `typed` to a new float64 tensor."""
    if dtype.kind == "float" and dtype.bits <= 8:
        return _table(dtype, values.device)[values.int()]
    return values.to(torch.float64, copy=True)


def encode(values: Tensor, dtype: DType, data: Tensor, *, nearest: bool, keep: bool) -> None:
    """See `Engine.encode`."""
    part = F32 if dtype.kind == "complex" else dtype
    codes = values.view(torch.int64) if part.bits == 64 else _round_to_codes(values, part, nearest)
    if part.bits == 4:
        data.copy_(codes[0::2] | codes[1::2] << 4)
        return
    stored = data.view(_CODE_TYPES[part.bits])
    codes = codes.to(stored.dtype)
    stored.copy_(torch.where(values.isfinite(), codes, stored) if keep else codes)


def truncated(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts float64 values to `dtype`, rounding toward zero. They must be in its range, and are overwritten.

    It casts to nearest, and then steps back one code wherever that increased the magnitude.
    """
    cast = values.to(dtype)
    codes = cast.view(_CODE_TYPES[8 * cast.element_size()])
    codes -= (cast.abs() > values.abs_()).view(torch.uint8)
    return cast


def _round_to_codes(values: Tensor, dtype: DType, nearest: bool) -> Tensor:
    mantissa_bits, min_exponent, max_code, inf_code, nan_code, signed = dtype.float_format
    undefined = max_code if nan_code is None else nan_code
    steps = values.abs().nan_to_num_(nan=0.0).clamp_(max=2.0**200)
    exponent = (steps.view(torch.int64) >> 52).clamp_(min=min_exponent + 1023)
    steps *= (2046 + mantissa_bits - exponent).bitwise_left_shift_(52).view(torch.float64)
    codes = (steps.round_() if nearest else steps).long()
    codes += exponent.sub_(min_exponent + 1023).bitwise_left_shift_(mantissa_bits)
    if not signed:
        codes.sub_(1).clamp_(min=0)
    negative = values.signbit()
    if nan_code == 1 << (dtype.bits - 1):
        negative &= codes != 0
    codes.masked_fill_(codes > max_code, undefined if inf_code is None else inf_code)
    if signed:
        codes |= negative.long().bitwise_left_shift_(dtype.bits - 1)
    return codes.masked_fill_(values.isnan() if signed else ~(values >= 0), undefined)
