"""Clipping strategies, which turn norms into scale factors. `gradtool clip` and the Python API share them."""

from __future__ import annotations

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

from gradtool.dtypes import DType
from gradtool.errors import UsageError
from gradtool.summary import Summary, merge


class Scale(NamedTuple):
    """The factor limit / norm, kept as a fraction so that [49] clipped to 1 is exactly [1]."""

    limit: float
    norm: float
    rough: bool = False  # p is not 1, 2 or inf, so the norm has a few more ulps of error

    def steps(self, dtype: DType) -> tuple[float, float, float, float]:
        """Splits the factor into a, b, c, d, so that x * a / b * c * d neither overflows nor underflows early."""
        multiplier, limit_exponent = math.frexp(self.limit)
        divisor, norm_exponent = math.frexp(self.norm)
        shift = limit_exponent - norm_exponent + 1
        return (
            multiplier * rounding_margin(dtype, self.rough),
            2 * divisor,
            2.0 ** (shift // 2),
            2.0 ** (shift - shift // 2),
        )


def rounding_margin(dtype: DType, rough: bool = False) -> float:
    """The extra factor that keeps clipped float64 values a few ulps under the limit; 1 for other dtypes.

    Narrower dtypes are scaled in float64 and rounded toward zero, which already keeps them under it.
    """
    if dtype.name != "F64":
        return 1.0
    return 1 - 2.0 ** (-43 if rough else -50)


class Clamp(NamedTuple):
    """The range [low, high] to clamp values to."""

    low: float
    high: float

    def within(self, dtype: DType) -> Clamp:
        """Moves both bounds inward to the nearest values that the dtype can represent."""
        if dtype.kind == "complex":
            raise UsageError("complex values cannot be clipped by value; clip by norm instead")
        low, high = dtype.float_format.at_least(self.low), dtype.float_format.at_most(self.high)
        if low > high:
            raise UsageError(
                f"{dtype.name} cannot represent any value between {self.low:g} and {self.high:g}; widen the range"
            )
        return Clamp(low, high)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise UsageError(message)


class Strategy:
    """Base class of the clipping strategies: dataclasses whose `init=False` fields hold the learned state."""

    norm_type: float = 2.0

    def _convert_to_floats(self, *names: str) -> None:
        """Converts these settings to float. A NumPy or torch scalar would lose precision and break `weights_only`."""
        for name in names:
            if getattr(self, name) is not None:
                setattr(self, name, float(getattr(self, name)))

    def state_dict(self) -> dict[str, Any]:
        """The learned state as plain numbers and lists. It leaves out the constructor's arguments."""
        return {name: _copied(getattr(self, name)) for name in self._state_fields()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the result of `state_dict`."""
        names = self._state_fields()
        _require(
            set(state) == set(names),
            f"{type(self).__name__} expects a state dict with the keys {names}, but got {list(state)}",
        )
        for name in names:
            setattr(self, name, _copied(state[name]))

    def reset(self) -> None:
        """Discards the learned state."""
        settings = {arg.name: getattr(self, arg.name) for arg in fields(self) if arg.init}  # type: ignore[arg-type]
        self.load_state_dict(type(self)(**settings).state_dict())

    def _state_fields(self) -> list[str]:
        return [attribute.name for attribute in fields(self) if not attribute.init]  # type: ignore[arg-type]


def _copied(value: Any) -> Any:
    return list(value) if isinstance(value, list) else value


class NormStrategy(Strategy, ABC):
    """Base class of the strategies that scale tensors down to a limit on their norm."""

    per_tensor: ClassVar[bool] = False

    @abstractmethod
    def limit(self, norm: float) -> float:
        """The limit for a step with this finite norm. It updates the learned state, so call it once per step."""

    def scales(self, summaries: Sequence[Summary], *, learn: bool = True) -> list[Scale | None]:
        """The Scale for each tensor, or None if it needs no clipping. Only finite entries count.

        Pass `learn=False` for a step with NaN or Inf, so that its incomplete norm stays out of the state.
        """
        if not summaries:
            return []
        state = None if learn else self.state_dict()
        groups = summaries if self.per_tensor else [merge(summaries, summaries[0].orders)]
        scales = [self._scale(group.finite_norm(self.norm_type)) for group in groups]
        if state is not None:
            self.load_state_dict(state)
        if not self.per_tensor:
            scales *= len(summaries)
        return [scale if summary.max_abs else None for scale, summary in zip(scales, summaries, strict=True)]

    def _scale(self, norm: float) -> Scale | None:
        _require(
            norm < math.inf,
            f"the {self.norm_type:g}-norm overflows float64, so the gradients cannot be clipped by it",
        )
        limit = self.limit(norm)
        return Scale(limit, norm, self.norm_type not in (1, 2, math.inf)) if norm > limit else None


@dataclass
class _FixedNorm(NormStrategy):
    max_norm: float
    norm_type: float = 2.0

    def __post_init__(self) -> None:
        self._convert_to_floats("max_norm", "norm_type")
        _require(self.max_norm >= 0, f"max_norm must be 0 or more, not {self.max_norm}")
        _require(self.norm_type > 0, f"norm_type must be above 0 for clipping, not {self.norm_type}")

    def limit(self, norm: float) -> float:
        return self.max_norm


class GlobalNorm(_FixedNorm):
    """Scales all tensors by one factor, so that their joint norm is at most `max_norm` (Pascanu et al., 2013).

    `norm_type` is the order p of the norm: any number above 0, or inf.
    """


class PerTensorNorm(_FixedNorm):
    """Scales each tensor separately, so that its norm is at most `max_norm`.

    `norm_type` is the order p of the norm: any number above 0, or inf.
    """

    per_tensor = True


@dataclass
class ValueClip(Strategy):
    """Clamps each entry to [min, max], with both bounds moved inward to values of the tensor's dtype."""

    min: float
    max: float

    def __post_init__(self) -> None:
        self._convert_to_floats("min", "max")
        _require(
            self.min <= self.max, f"the clipping range is empty: min is {self.min} and max is {self.max}"
        )

    def clamp(self, summary: Summary) -> Clamp | None:
        """The Clamp for a tensor, or None if its largest magnitude shows that all finite entries are in range."""
        inside = self.min <= -summary.max_abs and summary.max_abs <= self.max
        return None if inside or not summary.numel else Clamp(self.min, self.max)


@dataclass
class Adaptive(NormStrategy):
    """Clips the joint L2 norm to 1.5 times its exponential moving average, `ema_norm`.

    The first step sets `ema_norm` to its norm. Each later step sets it to `momentum * ema_norm + (1 - momentum) *
    norm`, and then clips. `target_norm`, if given, is an upper bound on the limit.
    """

    HEADROOM: ClassVar[float] = 1.5

    target_norm: float | None = None
    momentum: float = 0.9
    ema_norm: float = field(default=0.0, init=False)
    started: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self._convert_to_floats("target_norm", "momentum")
        _require(0 <= self.momentum <= 1, f"momentum must be between 0 and 1, not {self.momentum}")
        _require(self.target_norm is None or self.target_norm > 0, "target_norm must be above 0")

    def limit(self, norm: float) -> float:
        self.ema_norm = self.momentum * self.ema_norm + (1 - self.momentum) * norm if self.started else norm
        self.started = True
        return min(self.HEADROOM * self.ema_norm, self.target_norm or math.inf)


@dataclass
class AutoClip(NormStrategy):
    """Clips the joint L2 norm to a percentile of all unclipped norms so far (Seetharaman et al., 2020).

    `percentile` is between 0 and 100. The current step's norm is included.
    """

    percentile: float = 10.0
    history: list[float] = field(default_factory=list, init=False, repr=False)  # sorted

    def __post_init__(self) -> None:
        self._convert_to_floats("percentile")
        _require(0 <= self.percentile <= 100, f"percentile must be between 0 and 100, not {self.percentile}")

    def limit(self, norm: float) -> float:
        bisect.insort(self.history, norm)
        position = (len(self.history) - 1) * self.percentile / 100
        below, above = self.history[math.floor(position)], self.history[math.ceil(position)]
        return below + (above - below) * (position % 1)


@dataclass
class ZClip(NormStrategy):
    """Clips a joint L2 norm that is an outlier by its z-score (Kumar et al., 2025).

    The first `warmup_steps` norms give a mean and a standard deviation. After that, a norm whose z-score is over
    `z_threshold` is clipped to `mean + z_threshold**2 * std / z`, and the mean and variance follow the clipped norms
    as moving averages with `momentum`. Every norm is also capped at `max_norm`, which is 1 as in the authors' code;
    pass None for no cap.
    """

    momentum: float = 0.97
    z_threshold: float = 2.5
    max_norm: float | None = 1.0
    warmup_steps: int = 25
    warmup: list[float] = field(default_factory=list, init=False, repr=False)
    mean: float = field(default=0.0, init=False)
    variance: float = field(default=0.0, init=False)

    def __post_init__(self) -> None:
        self._convert_to_floats("momentum", "z_threshold", "max_norm")
        _require(0 <= self.momentum <= 1, f"momentum must be between 0 and 1, not {self.momentum}")
        _require(self.z_threshold > 0, f"z_threshold must be above 0, not {self.z_threshold}")
        _require(self.max_norm is None or self.max_norm > 0, "max_norm must be above 0")
        _require(self.warmup_steps >= 1, "warmup_steps must be at least 1")

    def limit(self, norm: float) -> float:
        target = norm
        if len(self.warmup) < self.warmup_steps:
            self.warmup.append(norm)
            self.mean = math.fsum(self.warmup) / len(self.warmup)
            squares = ((seen - self.mean) * (seen - self.mean) for seen in self.warmup)
            self.variance = math.fsum(squares) / len(self.warmup)
        else:
            deviation = math.sqrt(self.variance)
            z = (norm - self.mean) / (deviation + 1e-6)
            if z > self.z_threshold:
                target = self.mean + self.z_threshold**2 * deviation / z
            self.mean = self.momentum * self.mean + (1 - self.momentum) * target
            spread = (target - self.mean) * (target - self.mean)
            self.variance = self.momentum * self.variance + (1 - self.momentum) * spread
        return min(target, self.max_norm or math.inf)


@dataclass
class AGC(Strategy):
    """Adaptive gradient clipping (Brock et al., 2021): clips each unit relative to the norm of its weights.

    A unit is one index of axis 0, or the whole of a 0-D or 1-D tensor. Its gradient's L2 norm is limited to `factor
    * max(weight_norm, eps)`. Pass the weights as `clipper.clip(gradients, weights=parameters)`.
    """

    factor: float = 0.01
    eps: float = 1e-3

    def __post_init__(self) -> None:
        self._convert_to_floats("factor", "eps")
        _require(0 < self.factor < math.inf, f"the AGC factor must be above 0, not {self.factor}")
        _require(0 <= self.eps < math.inf, f"eps must be 0 or more, not {self.eps}")

    @staticmethod
    def units(shape: Sequence[int]) -> int:
        """The number of units in a tensor of this shape."""
        return shape[0] if len(shape) > 1 else 1

    def limits(self, weight_norms: Any) -> Any:
        """Maps an array of the units' weight norms to the limits on their gradient norms."""
        return weight_norms.clip(min=self.eps) * self.factor


@dataclass(frozen=True)
class ClippingResult:
    """One tensor's norm before and after clipping.

    `tensor_id` is its position in the list, or its key in the mapping. `clipped_norm` is measured from the values as
    stored, after rounding.
    """

    tensor_id: int | str
    original_norm: float
    clipped_norm: float
    was_clipped: bool


@dataclass(frozen=True)
class ClipperStats:
    """Running totals of a clipper: its calls, the tensors that it has seen, and those that it has clipped.

    `avg_clip_ratio` is the mean of clipped norm / original norm over the clipped tensors, or 1 if there are none.
    """

    total_clip_calls: int = 0
    total_tensors_processed: int = 0
    total_clipped: int = 0
    avg_clip_ratio: float = 1.0

    def after(self, results: Sequence[ClippingResult]) -> ClipperStats:
        """The totals after one more `clip` call, which gave these results."""
        ratios = [
            result.clipped_norm / result.original_norm if 0 < result.original_norm < math.inf else 1.0
            for result in results
            if result.was_clipped
        ]
        clipped = self.total_clipped + len(ratios)
        mean = math.fsum([self.avg_clip_ratio * self.total_clipped, *ratios]) / clipped if clipped else 1.0
        return ClipperStats(
            self.total_clip_calls + 1, self.total_tensors_processed + len(results), clipped, mean
        )
