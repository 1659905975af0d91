"""The first difference between two runs that rounding does not explain, called a Parting."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from gradtool.formats.header import Shape
from gradtool.ops.relation.noise import ERROR_JUMP_FACTOR
from gradtool.runs.settings import Setting
from gradtool.series import median
from gradtool.signals import Floats

RATE_TOLERANCE = 1e-6  # relative tolerance, since a learning rate may be stored as a float32
_FACTOR_TOLERANCE, _WIDEST_SCATTER = 0.02, 0.1


class What(str, Enum):
    """The quantities that are compared, in the order in which a training step produces them."""

    WEIGHTS = "weights"
    BATCH = "batch"
    FORWARD = "forward"
    LOSS = "loss"
    GRADIENT = "gradient"
    UPDATE = "update"


@dataclass(frozen=True)
class Parting:
    """Where two runs first differ, with the numbers that show it. A 2-tuple holds a value for each run."""

    step: int  # in the first run's numbering
    what: What
    name: str | None = None  # the tensor, input, module or curve
    values: tuple[float, float] | None = None  # that item's norm, size or value in each run
    factor: float | None = None  # second run over first, if the differing tensors share one ratio
    count: int = 0  # tensors that differ
    total: int = 0  # tensors that were compared
    distance: float | None = None  # between the differing weights, relative to their norm
    only_in: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())  # weights that the other run lacks
    shapes: tuple[Shape, Shape] | None = None  # set if they differ
    module_type: str | None = None
    rates: tuple[float, float] | None = None  # the learning rates, if they differ
    agreeing: tuple[What, ...] = ()  # earlier quantities of that step that agree
    shows_weight_norms: bool = False  # the updates are equally large, and `values` are the weights' norms
    values_step: int | None = None  # for curves, the step at which `values` were taken
    is_from_curves: bool = False  # only the curves were compared


def earliest(partings: Iterable[Parting | None]) -> Parting | None:
    return min(filter(None, partings), key=lambda parting: parting.step, default=None)


class Discrepancy(NamedTuple):
    """How one quantity differs between two runs at one step. `parting` is None if rounding explains it."""

    parting: Parting | None
    error: float  # the logarithm of a ratio


@np.errstate(all="ignore")
def common_factor(sizes: Floats) -> float | None:
    """Returns the second run's norms over the first's, if 90% of the tensors share one such ratio. Else None."""
    logs = np.log(sizes[1] / sizes[0])[sizes.any(axis=0)]
    middle = float(median(logs))
    is_near = abs(logs - middle) < min(abs(middle) / ERROR_JUMP_FACTOR, _WIDEST_SCATTER)
    return math.exp(middle) if len(logs) and is_near.mean() >= 0.9 else None


def _usual_factors(
    first: Mapping[str, Setting], second: Mapping[str, Setting]
) -> Iterator[tuple[str, float]]:
    """Yields the numbers that scripts often forget to divide by, or divide by twice, each with its name."""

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
    """Whether two factors are equal, to within a small share of the first one's distance from 1."""
    if not (factor and other and factor > 0 and other > 0):
        return False
    return abs(math.log(factor / other)) < min(abs(math.log(factor)) / ERROR_JUMP_FACTOR, _FACTOR_TOLERANCE)


def cause_of_factor(
    factor: float | None, first: Mapping[str, Setting], second: Mapping[str, Setting]
) -> str | None:
    """Names the setting, such as the number of ranks, that equals `factor` or its inverse. None if none does."""
    usual = ((cause, number) for cause, number in _usual_factors(first, second) if number > 0)
    return next(
        (
            cause
            for cause, value in usual
            if is_same_factor(factor, value) or is_same_factor(factor, 1 / value)
        ),
        None,
    )
