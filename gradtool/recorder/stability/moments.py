"""Measures how far Adam's second moment lags the squared gradient (Wortsman et al., arXiv 2304.13013).

The ratio is the RMS of g / sqrt(v), which is near 1 while v is up to date. Since v = beta2 * v + (1 - beta2) * g *
g, two readings of a few entries of v give the g that the optimizer really used, after any clipping or loss scale.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from gradtool.recorder.hooks.private import local_part
from gradtool.signals import Floats
from gradtool.training import live

_ENTRIES = 128
# Caps one entry's g * g / v. A rare token's row reaches 1,000 when it occurs, which says nothing about its table.
_LARGEST = 64.0


class SecondMoments:
    """Samples `exp_avg_sq` at each step. It keeps no optimizer tensor, so that the script can free them."""

    def __init__(self) -> None:
        self._earlier: tuple[list[int], Floats] | None = None  # the weights' ids, and the entries
        self._latest: tuple[list[int], Floats] | None = None

    @live.without_function_modes()
    @torch.no_grad()
    def launch(self, optimizers: Iterable[Optimizer]) -> Callable[[], Mapping[int, float]]:
        """Starts measuring each weight's RMS of g / sqrt(v) in the last update. The result is keyed by weight id."""
        keys, picked, settings, step = [], list[Tensor](), [], None
        for optimizer in optimizers:
            states = getattr(optimizer, "state", {})
            for group in optimizer.param_groups:
                for weight in group["params"] if "betas" in group else ():
                    state = states.get(weight, {})
                    moment = state.get("exp_avg_sq")
                    moment = moment if type(moment) is Tensor else local_part(moment)
                    if (
                        type(moment) is not Tensor
                        or moment.numel() < _ENTRIES
                        or not moment.is_floating_point()
                    ):
                        continue
                    if not picked or moment.device == picked[0].device:
                        keys.append(id(weight))
                        picked.append(
                            moment.take(live.sample_positions(moment.numel(), _ENTRIES, moment.device))
                        )
                        settings.append((float(group["betas"][1]), group.get("eps", 0)))
                        step = state.get("step", group.get("step", 0)) if step is None else step
        if not picked:
            return dict
        entries, updates = (
            live.host_copy(torch.cat(picked)),
            live.host_copy(torch.as_tensor(local_part(step))),
        )
        counts = np.array([tensor.numel() for tensor in picked])
        return lambda: self._ratios(
            keys, counts, entries().double().numpy(), np.array(settings), float(updates())
        )

    @np.errstate(all="ignore")
    def _ratios(
        self, keys: list[int], counts: NDArray[np.int64], now: Floats, settings: Floats, updates: float
    ) -> dict[int, float]:
        """Each weight's RMS of g / sqrt(v), by id. `now` joins the samples of v; `settings` has beta2 and epsilon."""
        self._latest = keys, now
        if not (self._earlier and self._earlier[0] == keys and len(before := self._earlier[1]) == len(now)):
            return {}
        beta2, epsilon = settings.T
        decay, correction, floor = np.repeat([beta2, 1 - beta2**updates, epsilon**2], counts, axis=1)
        squares = np.maximum(now - decay * before, 0) / (1 - decay)
        ratios = np.nan_to_num(np.minimum(squares / np.maximum(now / correction, floor), _LARGEST))
        starts = counts.cumsum() - counts
        rms = np.sqrt(np.add.reduceat(ratios, starts) / counts)
        is_updated = np.logical_or.reduceat(now != before, starts)
        is_updated &= np.logical_and.reduceat(np.isfinite(now), starts)  # a NaN moment has no ratio
        found = zip(keys, rms.tolist(), is_updated, strict=True)
        return {key: ratio for key, ratio, was_updated in found if was_updated}

    def end_step(self) -> None:
        self._earlier = self._latest
