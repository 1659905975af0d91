"""Chooses the norm that a tensor's difference is divided by to give its relative error."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median_high

from gradtool.dumps.dump import Tensor
from gradtool.engines.difference import Difference
from gradtool.layers.grouping import group_of
from gradtool.layers.parts import is_adapter_input

_FLOOR_FRACTION = 0.25
_F32_NOISE = 1e-5  # as a fraction of the norm floor
_MIN_ZEROS = 8  # fewer entries can all cancel exactly, by chance
_MIN_MATRIX_SIDE = 4
_PARALLEL_COSINE = 0.99
_LARGE_GAP = 1 / 3  # as a fraction of the larger norm


def norm_floors(tensors: Sequence[Tensor], norms: Sequence[float]) -> list[float]:
    """For each tensor, a floor on its norm: the norm it would have at a quarter of its block's median RMS.

    Rounding error is proportional to the terms of a sum, not to its result. Where the terms cancel, as for a key's
    bias, whose true gradient is 0, the tensor is all noise. Only its neighbours show how large the terms were. The
    price is that a fault in a tensor far smaller than its neighbours cannot be told from rounding.
    """
    keys = [(group_of(tensor.name, "block"), is_adapter_input(tensor.name)) for tensor in tensors]
    roots = [math.sqrt(tensor.numel) for tensor in tensors]
    rms_values: dict[tuple[str, bool], list[float]] = defaultdict(list)
    for key, tensor, root, norm in zip(keys, tensors, roots, norms, strict=True):
        if norm and tensor.dtype.encoding:
            rms_values[key].append(norm / root)
    median_rms = {key: median_high(values) for key, values in rms_values.items()}
    return [_FLOOR_FRACTION * median_rms.get(key, 0.0) * root for key, root in zip(keys, roots, strict=True)]


def is_matrix(tensor: Tensor) -> bool:
    """Whether the tensor has enough rows and columns for its rounding errors to average out."""
    shape = tensor.shape
    return len(shape) > 1 and min(shape[0], math.prod(shape[1:])) >= _MIN_MATRIX_SIDE


def is_multiple(tensor: Tensor, difference: Difference) -> bool:
    """Whether one dump's tensor is a multiple of the other's, or is all zero. Noise would hardly cause that."""
    if difference.cosine is None:
        # A bias before a softmax or a norm has no gradient, and some implementations give exactly 0.
        return tensor.numel >= _MIN_ZEROS and not tensor.name.endswith("bias")
    return is_matrix(tensor) and abs(difference.cosine) > _PARALLEL_COSINE


def error_denominator(norm: float, gap: float, floor: float, *, is_multiple: bool) -> float:
    """The denominator of a relative error: the larger side's `norm`, raised to the floor.

    The floor does not apply to a gradient that is clearly zeroed or rescaled, since that is not noise.
    """
    is_real = is_multiple and gap > _LARGE_GAP * norm and norm > _F32_NOISE * floor
    return norm if is_real else max(norm, floor)
