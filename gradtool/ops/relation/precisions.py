"""How far rounding in each precision moves a gradient, and which precision a dump's values show."""

from __future__ import annotations

import math
import struct
from statistics import median
from typing import NamedTuple

from gradtool.dumps.dump import Tensor
from gradtool.dumps.gather import read_elements


class Precision(NamedTuple):
    """The two levels are of the norm of a layer's difference, over the layer's norm."""

    name: str
    bits: int  # significant ones
    least: float  # is always expected, however well other layers agree
    most: float  # is the limit for the layers nearest to the loss


# In 16 bits, products are summed in f32 and rounded once. Wider sums round at every term, and so lose more bits.
F64 = Precision("f64", 53, 2e-14, 4e-13)
F32 = Precision("f32", 24, 1e-5, 2e-4)
F16 = Precision("f16", 11, 1e-3, 1.6e-2)
BF16 = Precision("bf16", 8, 8e-3, 0.125)
PRECISIONS = (F64, F32, F16, BF16)

_CODES = {"F64": "d", "F32": "f", "F16": "e"}
_TENSORS, _ENTRIES, _FEWEST_VALUES = 16, 512, 32
_SUMMED_BITS = 8  # that a sum of some tens of micro-batches or ranks has beyond its terms'


def precision_of_storage(tensors: list[Tensor]) -> Precision:
    bits = min(
        (tensor.dtype.encoding.mantissa_bits + 1 for tensor in tensors if tensor.dtype.encoding), default=53
    )
    return next((precision for precision in PRECISIONS if precision.bits <= bits), BF16)


def precisions_shown(tensors: list[Tensor]) -> set[Precision]:
    """Those in which the matrices may have been computed, if narrower than they are stored in.

    Autocast rounds a weight's gradient to 16 bits before it widens it, so the last bits stay 0, and most still do
    in a sum of such gradients. A later factor that is no power of two, as in clipping, wipes that out.
    """
    matrices = [
        t for t in tensors if len(t.shape) > 1 and t.numel >= _FEWEST_VALUES and t.dtype.name in _CODES
    ]
    # By size, so that no stride falls in step with the layers of a block.
    matrices.sort(key=lambda tensor: tensor.numel)
    sampled = matrices[:: math.ceil(len(matrices) / _TENSORS) or 1]
    marks = [_mark(tensor, bits) for tensor in sampled if (bits := _significant_bits(tensor))]
    narrow = [mark for mark in marks if mark]
    # Tables of embeddings, and layers that are kept out of autocast, have no mark.
    return max(narrow, key=narrow.count) if 4 * len(narrow) >= max(len(marks), 1) else set()


def _mark(tensor: Tensor, bits: list[int]) -> set[Precision]:
    stored = precision_of_storage([tensor])
    narrower = [precision for precision in PRECISIONS if precision.bits < stored.bits]
    if exact := [precision for precision in narrower if max(bits) <= precision.bits]:
        return {exact[-1]}
    if stored.bits < F32.bits:
        return set()
    usual = median(bits)
    if usual < F16.bits:  # a sum is no shorter than its terms
        return {BF16}
    return {precision for precision in narrower if usual <= precision.bits + _SUMMED_BITS}


def _significant_bits(tensor: Tensor) -> list[int]:
    """Of some entries. Empty if they are too much alike to say anything, as small whole numbers are."""
    count, encoding = min(tensor.numel, _ENTRIES), tensor.dtype.float_format
    data = bytearray(tensor.dtype.nbytes(count))
    read_elements(tensor, (tensor.numel - count) // 2, memoryview(data))
    smallest = 2.0**encoding.min_exponent  # subnormal values have few bits anyway
    values = {
        x
        for x in map(abs, struct.unpack(f"<{count}{_CODES[tensor.dtype.name]}", data))
        if smallest <= x < math.inf
    }
    return list(map(_bits_of, values)) if len(values) >= _FEWEST_VALUES else []


def _bits_of(value: float) -> int:
    significand = int(math.frexp(value)[0] * 2**53)
    return 54 - (significand & -significand).bit_length()


def are_of_16_bits(entries: list[float]) -> bool:
    """Of single entries of several matrices' gradients: whether a quarter have the mark that autocast leaves."""
    bits = [_bits_of(value) for value in set(entries) if 0 < value < math.inf]
    return 4 * sum(one <= BF16.bits + _SUMMED_BITS for one in bits) > max(len(bits), 4)
