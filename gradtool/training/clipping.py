"""Clips live tensors. Scaled values are rounded toward zero, so the clipped norm never exceeds the limit."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor

from gradtool.errors import UsageError
from gradtool.messages import warn
from gradtool.strategies import (
    AGC,
    Adaptive,
    Clamp,
    ClipperStats,
    ClippingResult,
    GlobalNorm,
    NormStrategy,
    Strategy,
    ValueClip,
)
from gradtool.summary import Summary
from gradtool.training import live
from gradtool.training.eager import eager
from gradtool.training.editing import clamp_, clip_units_, mark_changed, require_floating, scale_
from gradtool.training.lists import queued_lists
from gradtool.training.live import TensorOrTensors
from gradtool.training.norms import as_scalar, measure, require_finite

_STATE_VERSION = 1
# Recorder callbacks, called before each clip with the parameters, the limit, and whether it limits the norm.
observers: list[Callable[[list[Tensor], float, bool], None]] = []


def _gradients(parameters: TensorOrTensors, limit: float, *, by_norm: bool) -> list[Tensor]:
    """Returns the parameters' gradients, after telling the observers about the clip."""
    weights = live.listed(parameters)
    for observer in observers:
        observer(weights, limit, by_norm)
    if not weights and isinstance(parameters, GeneratorType):
        warn("`parameters` is an empty or used-up generator, so nothing is clipped")
    return live.listed([parameter.grad for parameter in weights])


def _scale_jointly(tensors: Sequence[Tensor], total: Summary, rule: NormStrategy) -> bool:
    """Scales the tensors by one factor, and returns whether it did. A nonfinite norm changes no tensor or state."""
    if not tensors or not math.isfinite(total.norm(rule.norm_type)):
        return False
    (scale,) = rule.scales([total])
    if scale:
        scale_(tensors, scale)
    return scale is not None


def _scale_each(tensors: Sequence[Tensor], summaries: Sequence[Summary], rule: NormStrategy) -> list[bool]:
    """Scales each tensor by its own factor, and returns which changed. A tensor listed twice is scaled once."""
    distinct = {id(tensor): (tensor, summary) for tensor, summary in zip(tensors, summaries, strict=True)}
    changed = {key: _scale_jointly([tensor], summary, rule) for key, (tensor, summary) in distinct.items()}
    return [changed[id(tensor)] for tensor in tensors]


@eager
def clip_grad_norm_(
    parameters: TensorOrTensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the parameters' gradients in place, so that their joint norm is at most `max_norm`.

    A drop-in replacement for `torch.nn.utils.clip_grad_norm_`. The norm is computed in float64, and does not
    overflow. Gradients within the limit keep every bit, and the others are rounded toward zero. If the norm is NaN
    or Inf, the gradients are left unchanged, so skip that optimizer step.

    On CUDA it does not wait for the device, given dense float32, float16 or bfloat16 gradients and a `norm_type` of
    at least 1. Without Triton it does wait for orders other than 1, 2 and inf, and for more than 2^27 elements. With
    DTensors it waits too, and every rank of their mesh must call it.

    Args:
        parameters: A tensor or an iterable of tensors. Those whose `.grad` is None are skipped.
        norm_type: The order p of the norm: any number above 0, or inf.
        error_if_nonfinite: Raises RuntimeError if the norm is NaN or Inf. This waits for the device.
        foreach: Ignored; accepted for compatibility with torch.

    Returns the norm before clipping, as a 0-d float64 tensor.
    """
    rule, gradients = GlobalNorm(max_norm, norm_type), _gradients(parameters, max_norm, by_norm=True)
    if not error_if_nonfinite:
        if lists := queued_lists(gradients, rule.norm_type):
            norm: Tensor = lists[0].joint_norm(lists, rule.norm_type)
            mark_changed(gradients)
            for tensor_list in lists:
                tensor_list.clip_(rule.max_norm, norm)
            return norm
        if gradients and all(gradient.is_meta for gradient in gradients):
            return as_scalar(math.nan, gradients)
    _, total = measure(gradients, rule.norm_type)
    if error_if_nonfinite:
        require_finite(total.norm(rule.norm_type), rule.norm_type)
    _scale_jointly(gradients, total, rule)
    return as_scalar(total.norm(rule.norm_type), gradients)


@eager
def clip_grad_value_(parameters: TensorOrTensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamps the parameters' gradients in place to [-clip_value, clip_value].

    A drop-in replacement for `torch.nn.utils.clip_grad_value_`. The bounds are moved inward to values that each
    gradient's dtype can represent. As in torch, Inf is clamped and NaN stays NaN. `foreach` is ignored.
    """
    rule = ValueClip(-float(clip_value), clip_value)
    clamp_(_gradients(parameters, clip_value, by_norm=False), Clamp(rule.min, rule.max))


class TensorGradientClipper:
    """Clips tensors in place with a strategy, step after step, and keeps running totals in `.stats`.

    `strategy` is a GlobalNorm, PerTensorNorm, ValueClip, Adaptive, AutoClip, ZClip or AGC. To resume a run, use
    `state_dict` and `load_state_dict`, or pickle the clipper.

    >>> clipper = TensorGradientClipper(GlobalNorm(1.0))
    >>> [round(result.clipped_norm, 6) for result in clipper.clip([torch.tensor([3.0]), torch.tensor([4.0])])]
    [0.6, 0.8]
    """

    def __init__(self, strategy: Strategy) -> None:
        if not isinstance(strategy, NormStrategy | ValueClip | AGC):
            raise TypeError(f"expected a strategy such as GlobalNorm(1.0), not {strategy!r}")
        self.strategy: Strategy = strategy
        self.stats = ClipperStats()

    @property
    def ema_norm(self) -> float:
        """The Adaptive strategy's moving average of the norm; 0 before the first step, or for other strategies."""
        return self.strategy.ema_norm if isinstance(self.strategy, Adaptive) else 0.0

    @eager
    def clip(
        self,
        tensors: TensorOrTensors | Mapping[str, Tensor | None],
        weights: TensorOrTensors | Mapping[str, Tensor] | None = None,
    ) -> list[ClippingResult]:
        """Clips the tensors in place, and returns a ClippingResult for each one that is not None.

        A nonfinite norm scales nothing, and stays out of the strategy's history. On CUDA this waits for the device.

        Args:
            tensors: The gradients themselves, not their parameters: a tensor, an iterable or a mapping.
            weights: For AGC only: the parameters, in the same order or under the same keys.
        """
        named = {key: tensor for key, tensor in _keyed(tensors).items() if tensor is not None}
        gradients, rule = live.listed(named.values()), self.strategy
        require_floating(gradients)
        table, total = measure(gradients, rule.norm_type)
        before = list(table)
        if isinstance(rule, NormStrategy) and rule.per_tensor:
            changed = _scale_each(gradients, before, rule)
        elif isinstance(rule, NormStrategy):
            was_scaled = _scale_jointly(gradients, total, rule)
            changed = [was_scaled and summary.max_abs > 0 for summary in before]
        elif isinstance(rule, ValueClip):
            changed = _clamp_all(gradients, before, rule)
        else:
            assert isinstance(rule, AGC)
            pairs = zip(gradients, _weights_for(named, weights), before, strict=True)
            changed = [
                not summary.nonfinite and clip_units_(tensor, weight, rule)
                for tensor, weight, summary in pairs
            ]
        # A clamp may have changed another rank's shard, so every rank must measure again.
        after = (
            measure(gradients, rule.norm_type)[0] if any(changed) or isinstance(rule, ValueClip) else table
        )
        results = [
            ClippingResult(key, old.norm(rule.norm_type), new.norm(rule.norm_type), was_changed or old != new)
            for key, old, new, was_changed in zip(named, before, after, changed, strict=True)
        ]
        self.stats = self.stats.after(results)
        return results

    def reset_stats(self) -> None:
        """Resets `stats`. For an Adaptive strategy it also resets `ema_norm`, so the average starts again."""
        self.stats = ClipperStats()
        if isinstance(self.strategy, Adaptive):
            self.strategy.reset()

    def state_dict(self) -> dict[str, Any]:
        """The strategy's learned state and `stats`, as plain numbers and lists, without the strategy's arguments."""
        return {
            "version": _STATE_VERSION,
            "strategy": type(self.strategy).__name__,
            "state": self.strategy.state_dict(),
            "stats": asdict(self.stats),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the result of `state_dict`. Raises ValueError if it was saved with another kind of strategy."""
        if state.get("version") != _STATE_VERSION:
            raise UsageError(
                f"expected the state_dict() of a TensorGradientClipper, with version {_STATE_VERSION}"
            )
        if state["strategy"] != type(self.strategy).__name__:
            raise UsageError(
                f"the state was saved with the strategy {state['strategy']}, "
                f"but this clipper uses {type(self.strategy).__name__}"
            )
        stats = ClipperStats(**state["stats"])
        self.strategy.load_state_dict(state["state"])
        self.stats = stats


def _keyed(tensors: Any) -> dict[Any, Any]:
    """The tensors by key if they are a mapping, and otherwise by position."""
    if isinstance(tensors, Mapping):
        return dict(tensors)
    return dict(enumerate([tensors] if isinstance(tensors, Tensor) else tensors))


def _weights_for(named: Mapping[Any, Tensor], weights: Any) -> list[Tensor]:
    if weights is None:
        raise UsageError("AGC needs the weights: clipper.clip(gradients, weights=parameters)")
    keyed = _keyed(weights)
    for key, tensor in named.items():
        if key not in keyed or keyed[key].shape != tensor.shape:
            raise UsageError(
                f"AGC needs weights of shape {list(tensor.shape)} for tensor {key!r}; check `weights`"
            )
    return [keyed[key] for key in named]


def _clamp_all(tensors: Sequence[Tensor], summaries: Sequence[Summary], rule: ValueClip) -> list[bool]:
    """Clamps the tensors, and returns which of this rank's shards changed. Waits once per device."""
    changed_on_device: dict[torch.device, dict[int, Tensor]] = {}
    for at, (tensor, summary) in enumerate(zip(tensors, summaries, strict=True)):
        if rule.clamp(summary) or summary.posinf or summary.neginf:
            old = live.stored_values(live.local(tensor)).clone()
            clamp_([tensor], Clamp(rule.min, rule.max))
            new = live.stored_values(live.local(tensor))
            changed_on_device.setdefault(old.device, {})[at] = ((old != new) & (old == old)).any()
    changed: dict[int, bool] = {}
    for flags in changed_on_device.values():
        changed.update(zip(flags, torch.stack(list(flags.values())).tolist(), strict=True))
    return [changed.get(at, False) for at in range(len(tensors))]


def _floating_copy(tensor: Tensor) -> Tensor:
    """A detached copy. Integer and bool tensors are converted to the default dtype."""
    dtype = tensor.dtype if tensor.is_floating_point() or tensor.is_complex() else torch.get_default_dtype()
    return live.reduced(tensor.detach()).to(dtype, copy=True)  # type: ignore[no-any-return]


class GradientClipping:
    """Out-of-place clipping of a single tensor: `GradientClipping.Value(c)` and `GradientClipping.Norm(c)`.

    >>> GradientClipping.Norm(2.5).clip_gradient(torch.tensor([3.0, 4.0]))
    tensor([1.5000, 2.0000])
    """

    @dataclass(frozen=True)
    class Value:
        """Clamps each entry to [-threshold, threshold]."""

        threshold: float

        def __post_init__(self) -> None:
            ValueClip(-self.threshold, self.threshold)  # validates the threshold

        @eager
        def clip_gradient(self, tensor: Tensor) -> Tensor:
            """Returns a detached, clamped copy of the tensor."""
            clipped = _floating_copy(tensor)
            clamp_([clipped], Clamp(-float(self.threshold), float(self.threshold)))
            return clipped

    @dataclass(frozen=True)
    class Norm:
        """Scales a tensor down to an L2 norm of at most `threshold`."""

        threshold: float

        def __post_init__(self) -> None:
            GlobalNorm(self.threshold)  # validates the threshold

        @eager
        def clip_gradient(self, tensor: Tensor) -> Tensor:
            """Returns a detached, scaled copy of the tensor. If its norm is NaN or Inf, the copy is not scaled."""
            clipped = _floating_copy(tensor)
            if not clipped.is_meta:
                _scale_jointly([clipped], measure([clipped], 2.0)[1], GlobalNorm(self.threshold))
            return clipped
