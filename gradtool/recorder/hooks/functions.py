"""Classifies a torch function by what it does to tensors."""

from __future__ import annotations

from enum import Enum
from functools import lru_cache
from typing import Any


class Use(Enum):
    PLAIN = "plain"  # makes no tensor and changes none, so it is not taped
    PURE = "pure"  # makes new tensors, with no random numbers
    RANDOM = "random"
    IN_PLACE = "in place"
    NUMBER = "number"  # converts a tensor to a Python number
    TEST = "test"  # tests for NaN or Inf
    GRADIENT = "gradient"  # reads or assigns `.grad`
    BACKWARD = "backward"


_PLAIN = """tolist numpy size dim numel stride element_size is_contiguous is_floating_point is_complex data_ptr
untyped_storage retain_grad record_stream get_device _set_grad_enabled __len__ __hash__ __bool__ __int__
__index__ __repr__ __format__ __array__ __delete__ __deepcopy__ __reduce_ex__ __contains__"""
_TENSOR_ATTRIBUTES = ("data", "T", "mT", "H", "mH", "real", "imag")
_IN_PLACE = "setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor"
_KNOWN = {
    "backward": Use.BACKWARD,
    **dict.fromkeys(("item", "__float__"), Use.NUMBER),
    **dict.fromkeys(("isnan", "isinf", "isfinite"), Use.TEST),
}
# Collectives pass through the mode too, and must never be replayed.
_UNTAPED = ("torch.distributed", "torch._ops.c10d", "torch._ops.profiler")
_RANDOM = "rand dropout normal bernoulli nomial gumbel poisson gamma dirichlet attention rrelu"


@lru_cache(maxsize=4096)
def use_of(function: Any) -> Use:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "")
        if attribute in ("grad", "_grad"):
            return Use.GRADIENT
        return Use.PURE if name == "__get__" and attribute in _TENSOR_ATTRIBUTES else Use.PLAIN
    if name in _KNOWN:
        return _KNOWN[name]
    if name in _PLAIN.split() or str(getattr(function, "__module__", "")).startswith(_UNTAPED):
        return Use.PLAIN
    if name == "register_hook" or (
        name.strip("_") in _IN_PLACE.split() if name.endswith("__") else name.endswith("_")
    ):
        return Use.IN_PLACE
    return Use.RANDOM if any(word in name for word in _RANDOM.split()) else Use.PURE
