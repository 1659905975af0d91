"""Measures each layer's largest attention logit and the output's log-sum-exp (Wortsman et al., arXiv 2309.14322).

Fused attention does not keep its logits, so they are recomputed for 32 queries of each of the first samples.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradtool.recorder.hooks.frames import running_modules
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.trace.graph import leaves_under
from gradtool.runs.stability import StepStability, rounded
from gradtool.training import live

_QUERIES, _ROWS = 32, 64
_MOST_ENTRIES = 1 << 21  # in a temporary tensor
_CALLS = 4  # that are measured per module and step


def _spread_slice(count: int, most: int) -> slice:
    """A slice of at most `most` evenly spaced indices, including the last."""
    stride = math.ceil(count / most)
    return slice((count - 1) % stride, None, stride)


class Logits:
    """A LogitWatcher that collects the maxima and the log-sum-exp of one step."""

    def __init__(self, stack: PlainStack, is_training: Callable[[], bool]) -> None:
        self._stack, self._is_training = stack, is_training
        self._names: dict[int, str] = {}
        self._attention: dict[str, list[Tensor]] = {}
        self._output: tuple[Tensor, str | None] | None = None
        self._classes = 0

    def begin(self) -> None:
        self._names = {id(module): name or type(module).__name__ for name, module in self._stack.modules}

    def _maxima_of_caller(self) -> list[Tensor] | None:
        """The list of maxima of the module that is running, or None if this call is not to be measured."""
        name = next(filter(None, (self._names.get(id(module)) for module in running_modules())), None)
        if name is None or not self._is_training() or len(self._attention.get(name, ())) >= _CALLS:
            return None
        return self._attention.setdefault(name, [])

    def on_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Any = None,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        **_: Any,
    ) -> None:
        if query.is_nested or (maxima := self._maxima_of_caller()) is None:
            return
        rows, keys = _spread_slice(query.shape[-2], _QUERIES), key.shape[-2]
        samples = max(_MOST_ENTRIES // (math.prod(query.shape[1:-2]) * _QUERIES * keys), 1)
        queries, key = (
            tensor[:samples] if tensor.ndim > 2 else tensor for tensor in (query[..., rows, :], key)
        )
        # In grouped-query attention, heads share keys.
        grouped = queries.reshape(*key.shape[:-2], -1, queries.shape[-1])
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        logits = ((grouped * scale) @ key.transpose(-2, -1)).view(*queries.shape[:-1], keys)
        if is_causal:
            places = torch.arange(max(query.shape[-2], keys), device=query.device)
            logits.masked_fill_(places[: query.shape[-2]][rows, None] < places[:keys], -math.inf)
        if attn_mask is not None:
            mask = attn_mask.expand(*query.shape[:-1], keys)[..., rows, :][: len(logits)]
            logits = logits.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask
        maxima.append(logits.amax().float())

    def on_softmax(self, input: Tensor, dim: int, *args: Any, **kwargs: Any) -> None:
        """Notes the largest logit of a softmax that looks like attention: one with a head dimension, or square."""
        is_attention = input.ndim > 3 or (input.ndim == 3 and input.shape[1] == input.shape[2])
        if is_attention and dim in (-1, input.ndim - 1) and (maxima := self._maxima_of_caller()) is not None:
            maxima.append(input.amax().float())

    def on_log_softmax(self, input: Tensor, dim: int, *args: Any, **kwargs: Any) -> None:
        self._on_output(input, dim, None)

    def on_cross_entropy(
        self,
        input: Tensor,
        target: Tensor,
        weight: Any = None,
        reduction: Any = None,
        ignore_index: int = -100,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._on_output(input, 1, None if target.is_floating_point() else target != ignore_index)

    def _on_output(self, logits: Tensor, dim: int, is_counted: Tensor | None) -> None:
        """Measures the log-sum-exp on about 64 rows. Of several losses, the first with the most classes counts."""
        if not logits.requires_grad or logits.ndim < 2 or logits.shape[dim] <= self._classes:
            return
        rows, counted = logits.movedim(dim, -1), is_counted
        for at in range(rows.ndim - 1):
            some = (slice(None),) * at + (
                _spread_slice(rows.shape[at], math.ceil(_ROWS ** (1 / (rows.ndim - 1)))),
            )
            rows, counted = rows[some], None if counted is None else counted[some]
        sums = torch.logsumexp(rows.float(), -1)
        names = {id(weight): name for name, weight in self._stack.weights.items()}
        nearest = (names.get(id(weight)) for weight in leaves_under(logits.grad_fn, set()))
        self._classes = logits.shape[dim]
        self._output = (
            (sums if counted is None else sums.where(counted, math.nan)).nanmean(),
            next(nearest, None),
        )

    def launch(self) -> Callable[[], StepStability]:
        """Starts copying the logit statistics to the host, and returns a function that waits for them."""
        attention = {
            name: live.host_copy(torch.stack(found).amax())
            for name, found in self._attention.items()
            if found
        }
        output = self._output and (live.host_copy(self._output[0]), self._output[1])

        def read() -> StepStability:
            logits = {
                name: value
                for name, copy in attention.items()
                if (value := rounded(float(copy()))) is not None
            }
            mean = rounded(float(output[0]())) if output else None
            return StepStability(
                attention_logits=logits or None, logsumexp=mean, logsumexp_in=output[1] if output else None
            )

        return read

    def clear(self) -> None:
        self._attention, self._output, self._classes = {}, None, 0
