"""Each layer's typical gradient and update, which runs with different seeds or data can still be compared by."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from gradtool.comparison.alignment import step_pairs
from gradtool.layers.grouping import grouped
from gradtool.runs.gradients import Gradients
from gradtool.series import median
from gradtool.signals import Floats, Steps

_MOST_STEPS = 200
DIFFERENT = 2  # times, which two seeds seldom are


class TypicalLayer(NamedTuple):
    """The medians of a block's L2 norms over the steps, in each run. None if a run has none."""

    name: str
    gradient: tuple[float | None, float | None]
    update: tuple[float | None, float | None]

    @property
    def spread(self) -> float:
        """The larger of its two ratios, each taken above 1."""
        known = [
            (a, b) for a, b in (self.gradient, self.update) if a is not None and b is not None and (a or b)
        ]
        return max((max(pair) / min(pair) if min(pair) else math.inf for pair in known), default=1.0)


@np.errstate(all="ignore")
def typical_layers(first: Gradients, second: Gradients, rows: Steps) -> list[TypicalLayer]:
    found: defaultdict[str, list[Floats]] = defaultdict(list)
    tensors, blocks = None, dict[str, list[int]]()
    for pair in step_pairs(first, second, rows[:: len(rows) // _MOST_STEPS + 1]):
        if pair.tensors is not tensors:
            tensors, blocks = pair.tensors, grouped(pair.tensors.names, "block")
        squares = np.square(np.vstack([pair.gradients, pair.updates]))
        for block, places in blocks.items():
            part = squares[:, places]
            found[block].append(
                np.where(np.isnan(part).all(axis=1), np.nan, np.sqrt(np.nansum(part, axis=1)))
            )
    layers = []
    for block, norms in found.items():
        a, b, c, d = (one if math.isfinite(one) else None for one in median(np.stack(norms, axis=1)).tolist())
        layers.append(TypicalLayer(block, (a, b), (c, d)))
    return layers
