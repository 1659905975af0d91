"""What an ATen operation reads and writes, from its schema."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor

from gradtool.recorder.hooks.private import schema_of

_USER_NAMES = {
    "mm": "matmul",
    "bmm": "matmul",
    "baddbmm": "matmul",
    "mv": "matmul",
    "addmm": "linear",
    "to_copy": "to",
    "lift_fresh": "tensor",
    "lift_fresh_copy": "tensor",
    "safe_softmax": "softmax",
    "nll_loss2d": "nll_loss",
    "true_divide": "div",
}
_AFFIXES = re.compile(r"^(native|linalg|special|cudnn|mkldnn|foreach)_|_(forward|ex|legit.*)$")
_FILLS = ("fill", "full", "scalar_tensor", "where", "constant_pad", "scatter", "threshold")
_OVERWRITES = ("copy", "fill", "zero", "normal", "uniform", "bernoulli", "random", "exponential", "resize")
_TESTS = ("local_scalar_dense", "isnan", "isinf", "eq", "ne", "lt", "le", "gt", "ge", "multinomial")
_STATISTICS = ("running_mean", "running_var")
_NUMBERS = ("self", "other", "exponent", "value", "s", "fill_value")
_POSITIONS = tuple(map(str, range(32)))  # for the arguments of an operator that has no schema


@dataclass(frozen=True)
class Operation:
    """An ATen operation. `writes` and `unread` are positions in `arguments`."""

    name: str  # as a user would call it
    arguments: tuple[str, ...]
    writes: tuple[int, ...]
    unread: tuple[int, ...]
    is_view: bool
    is_collective: bool

    @property
    def fills(self) -> bool:
        """Whether the operation can put a constant into its result, such as a mask's -inf."""
        return any(word in self.name for word in _FILLS)

    @property
    def is_literal(self) -> bool:
        return self.name == "tensor"

    @property
    def is_test(self) -> bool:
        """Whether the operation checks a value or makes it a Python number, as a script does before it gives up."""
        return self.name in _TESTS

    def values(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """All the arguments by position, in the schema's order."""
        return [*args, *(kwargs.get(name) for name in self.arguments[len(args) :])]

    def written(self, values: Sequence[Any]) -> list[Any]:
        return [values[index] for index in self.writes]

    def read(self, values: Sequence[Any]) -> list[Any]:
        """The tensors and numbers that the result is computed from."""
        named = dict(zip(self.arguments, values, strict=False))
        operands: list[Any] = []
        for index, (name, value) in enumerate(named.items()):
            if index in self.unread or (
                name in _STATISTICS and (named.get("training") or named.get("train"))
            ):
                continue
            if isinstance(value, list | tuple):
                operands += [member for member in value if isinstance(member, Tensor)]
            elif isinstance(value, Tensor) or (
                type(value) in (int, float) and (name in _NUMBERS or value != value)
            ):
                operands.append(value)
        return operands

    def unwritten(self, values: Sequence[Any], result: Tensor) -> Tensor | None:
        """The part of the result that the operation leaves uninitialised, if any."""
        if self.name.startswith("empty"):
            return result
        if self.name in ("grouped_mm", "scaled_grouped_mm") and result.ndim == 2:
            offsets = values[self.arguments.index("offs")]  # the ends of the groups
            if offsets is not None:
                return result[int(offsets[-1]) :] if values[0].ndim == 2 else result[:, int(offsets[-1]) :]
        return None


@cache
def operation_of(function: Any) -> Operation:
    if (schema := schema_of(function)) is None:
        return Operation(function.name(), _POSITIONS, (), (), is_view=False, is_collective=False)
    namespace, _, raw = schema.name.partition("::")
    name = _AFFIXES.sub("", raw.strip("_"))
    name = (
        "scaled_dot_product_attention"
        if name.startswith("scaled_dot_product")
        else _USER_NAMES.get(name, name)
    )
    arguments = tuple(argument.name for argument in schema.arguments)
    # The schemas do not mark batch norm's running statistics as written, nor c10d's outputs.
    writes = tuple(
        index
        for index, argument in enumerate(schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write)
        or argument.name in _STATISTICS
        or (namespace == "c10d" and index == 0)
    )
    ignores_self = name in (*_OVERWRITES, "tensor") or name.endswith("_like") or name.startswith("new_")
    unread = tuple(
        index
        for index, argument in enumerate(schema.arguments)
        if argument.is_out or (ignores_self and not index)
    )
    is_view = function.is_view and name != "tensor"
    is_wait = name.startswith(("wait_tensor", "wrap_tensor"))
    is_collective = ("c10d" in namespace or "alltoall" in name) and not is_wait
    return Operation(name.removeprefix("new_"), arguments, writes, unread, is_view, is_collective)
