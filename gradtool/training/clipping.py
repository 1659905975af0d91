"""Clipping of live tensors. Scaled values are rounded toward zero, so the result is never above its limit."""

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
from gradtool.training.norms import as_scalar, measure, norm_on_device, require_finite

_STATE_VERSION = 1
# A recorder's, which are told the weights and the limit of each clip, and whether that is of the norm.
observers: list[Callable[[list[Tensor], float, bool], None]] = []


def _gradients(parameters: TensorOrTensors, limit: float, *, is_of_norm: bool) -> list[Tensor]:
    found = live.listed(parameters)
    for observer in observers:
        observer(found, limit, is_of_norm)
    if not found and isinstance(parameters, GeneratorType):
        warn("`parameters` is an empty or used-up generator, so nothing is clipped")
    return live.listed([parameter.grad for parameter in found])


def _scale_jointly(tensors: Sequence[Tensor], total: Summary, rule: NormStrategy) -> bool:
    """Leaves tensors with a nonfinite norm as they are, and keeps that out of the rule's history."""
    if not tensors or not math.isfinite(total.norm(rule.norm_type)):
        return False
    (scale,) = rule.scales([total])
    if scale:
        scale_(tensors, scale)
    return scale is not None


def _scale_apart(tensors: Sequence[Tensor], summaries: Sequence[Summary], rule: NormStrategy) -> list[bool]:
    """A tensor that is listed twice is scaled once."""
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
    """Scales the parameters' gradients in place to a joint norm of at most `max_norm`. Returns the norm before.

    Unlike torch's, it leaves gradients within the limit bit for bit, and a nonfinite norm changes nothing.
    """
    rule, gradients = GlobalNorm(max_norm, norm_type), _gradients(parameters, max_norm, is_of_norm=True)
    if not error_if_nonfinite:
        if lists := queued_lists(gradients, rule.norm_type):
            norm = norm_on_device(lists, rule.norm_type)
            mark_changed(gradients)
            for members in lists:
                members.clip_(rule.max_norm, norm)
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
    """Clamps the parameters' gradients in place to [-clip_value, clip_value]. As in torch, NaN stays NaN."""
    rule = ValueClip(-float(clip_value), clip_value)
    clamp_(_gradients(parameters, clip_value, is_of_norm=False), Clamp(rule.min, rule.max))


class TensorGradientClipper:
    """Applies a strategy to tensors in place, step after step, and keeps count.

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
        """The moving mean of an Adaptive strategy; 0 before its first step, and for any other."""
        return self.strategy.ema_norm if isinstance(self.strategy, Adaptive) else 0.0

    @eager
    def clip(
        self,
        tensors: TensorOrTensors | Mapping[str, Tensor | None],
        weights: TensorOrTensors | Mapping[str, Tensor] | None = None,
    ) -> list[ClippingResult]:
        """A result for each tensor that is not None. Its id is its position, or its key in a mapping.

        AGC needs `weights`, in the same order or under the same keys.
        """
        named = {key: tensor for key, tensor in _keyed(tensors).items() if tensor is not None}
        found, rule = live.listed(named.values()), self.strategy
        require_floating(found)
        table, total = measure(found, rule.norm_type)
        before = list(table)
        if isinstance(rule, NormStrategy) and rule.per_tensor:
            changed = _scale_apart(found, before, rule)
        elif isinstance(rule, NormStrategy):
            was_scaled = _scale_jointly(found, total, rule)
            changed = [was_scaled and summary.max_abs > 0 for summary in before]
        elif isinstance(rule, ValueClip):
            changed = _clamp_all(found, before, rule)
        else:
            assert isinstance(rule, AGC)
            pairs = zip(found, _weights_for(named, weights), before, strict=True)
            changed = [
                not summary.nonfinite and clip_units_(tensor, weight, rule)
                for tensor, weight, summary in pairs
            ]
        # With a clamp, another rank's part may have changed though this one's did not.
        after = measure(found, rule.norm_type)[0] if any(changed) or isinstance(rule, ValueClip) else table
        results = [
            ClippingResult(key, old.norm(rule.norm_type), new.norm(rule.norm_type), was or old != new)
            for key, old, new, was in zip(named, before, after, changed, strict=True)
        ]
        self.stats = self.stats.after(results)
        return results

    def reset_stats(self) -> None:
        """Also sets `ema_norm` to 0, so that the next step starts the mean anew."""
        self.stats = ClipperStats()
        if isinstance(self.strategy, Adaptive):
            self.strategy.reset()

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers and lists. The strategy's settings are not among them: construct it as before."""
        return {
            "version": _STATE_VERSION,
            "strategy": type(self.strategy).__name__,
            "state": self.strategy.state_dict(),
            "stats": asdict(self.stats),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != _STATE_VERSION:
            raise UsageError(f"this is not a clipper's state of version {_STATE_VERSION}")
        if state["strategy"] != type(self.strategy).__name__:
            raise UsageError(
                f"the state is of {state['strategy']}, but this clipper has {type(self.strategy).__name__}"
            )
        stats = ClipperStats(**state["stats"])
        self.strategy.load_state_dict(state["state"])
        self.stats = stats


def _keyed(tensors: Any) -> dict[Any, Any]:
    if isinstance(tensors, Mapping):
        return dict(tensors)
    return dict(enumerate([tensors] if isinstance(tensors, Tensor) else tensors))


def _weights_for(named: Mapping[Any, Tensor], weights: Any) -> list[Tensor]:
    if weights is None:
        raise UsageError("AGC needs the weights: clipper.clip(gradients, weights=parameters)")
    keyed = _keyed(weights)
    for key, tensor in named.items():
        if key not in keyed or keyed[key].shape != tensor.shape:
            raise UsageError(f"there are no weights of shape {list(tensor.shape)} for tensor {key!r}")
    return [keyed[key] for key in named]


def _clamp_all(tensors: Sequence[Tensor], summaries: Sequence[Summary], rule: ValueClip) -> list[bool]:
    outside: dict[torch.device, dict[int, Tensor]] = {}
    for at, (tensor, summary) in enumerate(zip(tensors, summaries, strict=True)):
        if rule.clamp(summary) or summary.posinf or summary.neginf:
            old = live.stored_values(live.local(tensor)).clone()
            clamp_([tensor], Clamp(rule.min, rule.max))
            new = live.stored_values(live.local(tensor))
            outside.setdefault(old.device, {})[at] = ((old != new) & (old == old)).any()
    changed: dict[int, bool] = {}
    for flags in outside.values():
        changed.update(zip(flags, torch.stack(list(flags.values())).tolist(), strict=True))
    return [changed.get(at, False) for at in range(len(tensors))]


def _floating_copy(tensor: Tensor) -> Tensor:
    exact = tensor.is_floating_point() or tensor.is_complex()
    return live.reduced(tensor.detach()).to(tensor.dtype if exact else torch.get_default_dtype(), copy=True)  # type: ignore[no-any-return]


class GradientClipping:
    """Clips one tensor at a time, into a new one.

    >>> GradientClipping.Norm(2.5).clip_gradient(torch.tensor([3.0, 4.0]))
    tensor([1.5000, 2.0000])
    """

    @dataclass(frozen=True)
    class Value:
        threshold: float

        def __post_init__(self) -> None:
            ValueClip(-self.threshold, self.threshold)  # checks it

        @eager
        def clip_gradient(self, tensor: Tensor) -> Tensor:
            """Clamped to [-threshold, threshold]."""
            clipped = _floating_copy(tensor)
            clamp_([clipped], Clamp(-float(self.threshold), float(self.threshold)))
            return clipped

    @dataclass(frozen=True)
    class Norm:
        threshold: float

        def __post_init__(self) -> None:
            GlobalNorm(self.threshold)  # checks it

        @eager
        def clip_gradient(self, tensor: Tensor) -> Tensor:
            """Scaled to an L2 norm of at most the threshold; an unchanged copy if its norm is not finite."""
            clipped = _floating_copy(tensor)
            if not clipped.is_meta:
                _scale_jointly([clipped], measure([clipped], 2.0)[1], GlobalNorm(self.threshold))
            return clipped
