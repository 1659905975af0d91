"""The rounding noise of each precision, and how to infer from a dump's values which precision computed them."""

from __future__ import annotations

import math
import struct
from statistics import median
from typing import NamedTuple

from gradtool.dumps.dump import Tensor
from gradtool.dumps.gather import read_elements


class Precision(NamedTuple):
    """A precision of arithmetic. `least` and `most` are relative errors: a layer's difference over its norm."""

    name: str
    bits: int  # significand bits
    least: float  # noise that is always allowed, however well other layers agree
    most: float  # the most noise that is allowed in the layers nearest to the loss


# In 16 bits, products are summed in f32 and rounded once. Wider sums round at every term, and so lose more bits.
F64 = Precision("f64", 53, 2e-14, 4e-13)
F32 = Precision("f32", 24, 1e-5, 2e-4)
F16 = Precision("f16", 11, 1e-3, 1.6e-2)
BF16 = Precision("bf16", 8, 8e-3, 0.125)
PRECISIONS = (F64, F32, F16, BF16)

_STRUCT_CODES = {"F64": "d", "F32": "f", "F16": "e"}
_SAMPLED_TENSORS, _SAMPLED_ENTRIES, _MIN_VALUES = 16, 512, 32
_SUMMED_BITS = 8  # the extra significant bits of a sum over some tens of micro-batches or ranks


def precision_of_storage(tensors: list[Tensor]) -> Precision:
    """The precision of the narrowest stored dtype. Dtypes below 16 bits count as bf16."""
    bits = min(
        (tensor.dtype.encoding.mantissa_bits + 1 for tensor in tensors if tensor.dtype.encoding), default=53
    )
    return next((precision for precision in PRECISIONS if precision.bits <= bits), BF16)


def precisions_shown(tensors: list[Tensor]) -> set[Precision]:
    """The precisions that the matrices may have been computed in, if narrower than their stored dtype.

    Autocast rounds a weight's gradient to 16 bits before it widens it, so the low bits stay 0, and most still do in
    a sum of such gradients. Scaling by anything but a power of two, as clipping does, erases that evidence.
    """
    matrices = [
        t for t in tensors if len(t.shape) > 1 and t.numel >= _MIN_VALUES and t.dtype.name in _STRUCT_CODES
    ]
    # Sorted by size, so that the stride does not pick the same layer of every block.
    matrices.sort(key=lambda tensor: tensor.numel)
    sampled = matrices[:: math.ceil(len(matrices) / _SAMPLED_TENSORS) or 1]
    per_tensor = [_candidates(tensor, bits) for tensor in sampled if (bits := _significant_bits(tensor))]
    narrow = [candidates for candidates in per_tensor if candidates]
    # A quarter is enough, since embeddings and layers outside autocast keep all their bits.
    return max(narrow, key=narrow.count) if 4 * len(narrow) >= max(len(per_tensor), 1) else set()


def _candidates(tensor: Tensor, bits: list[int]) -> set[Precision]:
    """The narrower precisions that fit these counts of significant bits in one tensor's entries."""
    stored = precision_of_storage([tensor])
    narrower = [precision for precision in PRECISIONS if precision.bits < stored.bits]
    if exact := [precision for precision in narrower if max(bits) <= precision.bits]:
        return {exact[-1]}
    if stored.bits < F32.bits:
        return set()
    usual = median(bits)
    if usual < F16.bits:  # a sum has at least as many bits as its terms
        return {BF16}
    return {precision for precision in narrower if usual <= precision.bits + _SUMMED_BITS}


def _significant_bits(tensor: Tensor) -> list[int]:
    """The significant bits of a sample of entries. Empty if it has too few distinct values, as with small integers."""
    count, encoding = min(tensor.numel, _SAMPLED_ENTRIES), tensor.dtype.float_format
    data = bytearray(tensor.dtype.nbytes(count))
    read_elements(tensor, (tensor.numel - count) // 2, memoryview(data))
    smallest = 2.0**encoding.min_exponent  # subnormal values have few bits anyway
    values = {
        x
        for x in map(abs, struct.unpack(f"<{count}{_STRUCT_CODES[tensor.dtype.name]}", data))
        if smallest <= x < math.inf
    }
    return list(map(_bits_of, values)) if len(values) >= _MIN_VALUES else []


def _bits_of(value: float) -> int:
    significand = int(math.frexp(value)[0] * 2**53)
    return 54 - (significand & -significand).bit_length()


def look_like_autocast(entries: list[float]) -> bool:
    """Whether over a quarter of these gradient magnitudes have the zero low bits that 16-bit autocast leaves."""
    bits = [_bits_of(value) for value in set(entries) if 0 < value < math.inf]
    return 4 * sum(count <= BF16.bits + _SUMMED_BITS for count in bits) > max(len(bits), 4)
