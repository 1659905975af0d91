"""The first difference between two runs that rounding does not explain."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from gradtool.formats.header import Shape
from gradtool.ops.relation.noise import JUMP
from gradtool.runs.settings import Setting
from gradtool.series import median
from gradtool.signals import Floats

SAME_RATE = 1e-6  # relative; a rate may be kept as a float32
_FACTOR_TOLERANCE, _WIDEST_SCATTER = 0.02, 0.1


class What(str, Enum):
    """In the order of a step."""

    WEIGHTS = "weights"
    BATCH = "batch"
    FORWARD = "forward"
    LOSS = "loss"
    GRADIENT = "gradient"
    UPDATE = "update"


@dataclass(frozen=True)
class Parting:
    step: int  # as the first run counts
    what: What
    name: str | None = None  # the tensor, input or module
    values: tuple[float, float] | None = None  # its size in each run
    factor: float | None = None  # of the second run over the first, if one holds for all tensors
    count: int = 0  # of the tensors that differ,
    total: int = 0  # among so many
    distance: float | None = None  # between the weights that differ, beside their norm
    only_in: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())  # the weights that one run alone has
    shapes: tuple[Shape, Shape] | None = None  # if they differ
    module_type: str | None = None
    rates: tuple[float, float] | None = None  # if they differ
    agreeing: tuple[What, ...] = ()  # what was compared before it in that step
    is_of_weight_norms: bool = False  # the updates have one size, and `values` are the norms that they leave
    values_step: int | None = None  # of the `values` of curves
    is_of_curves: bool = False  # only the curves were compared, and `name` is a signal's


def earliest(partings: Iterable[Parting | None]) -> Parting | None:
    return min(filter(None, partings), key=lambda parting: parting.step, default=None)


class Outcome(NamedTuple):
    """Of comparing one quantity at one step."""

    parting: Parting | None
    error: float  # the logarithm of a ratio


@np.errstate(all="ignore")
def common_factor(sizes: Floats) -> float | None:
    """Of the second row over the first, if nine in ten of the ratios are far nearer to it than it is to 1."""
    logs = np.log(sizes[1] / sizes[0])[sizes.any(axis=0)]
    middle = float(median(logs))
    is_near = abs(logs - middle) < min(abs(middle) / JUMP, _WIDEST_SCATTER)
    return math.exp(middle) if len(logs) and is_near.mean() >= 0.9 else None


def _usual_factors(
    first: Mapping[str, Setting], second: Mapping[str, Setting]
) -> Iterator[tuple[str, float]]:
    """The numbers by which a script often forgets to divide, or divides twice, and what each is."""

    def ratio(*names: str) -> float:
        pairs = [(first.get(name), second.get(name)) for name in names]
        return math.prod(b / a for a, b in pairs if isinstance(a, int) and isinstance(b, int) and a and b)

    yield "ranks", ratio("ranks")
    yield "accumulation", ratio("accumulation")
    yield "ranks and accumulation", ratio("ranks", "accumulation")
    for name in ("ranks", "accumulation", "loss_scale", "batch_size"):
        numbers = (settings.get(name) for settings in (second, first))
        yield from ((name, float(number)) for number in numbers if isinstance(number, int | float))


def is_same_factor(factor: float | None, other: float | None) -> bool:
    """To within a small share of its distance from 1."""
    if not (factor and other and factor > 0 and other > 0):
        return False
    return abs(math.log(factor / other)) < min(abs(math.log(factor)) / JUMP, _FACTOR_TOLERANCE)


def cause_of_factor(
    factor: float | None, first: Mapping[str, Setting], second: Mapping[str, Setting]
) -> str | None:
    usual = ((cause, number) for cause, number in _usual_factors(first, second) if number > 0)
    return next(
        (cause for cause, one in usual if is_same_factor(factor, one) or is_same_factor(factor, 1 / one)),
        None,
    )
