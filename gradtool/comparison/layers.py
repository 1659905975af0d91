"""Each layer's median gradient and update norm, which are comparable even across different seeds or data."""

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
NOTABLE_RATIO = 2  # two seeds of one configuration seldom differ by this factor


class TypicalLayer(NamedTuple):
    """A block's median L2 norms over the steps, with a value for each run. None if a run did not record it."""

    name: str
    gradient: tuple[float | None, float | None]
    update: tuple[float | None, float | None]

    @property
    def spread(self) -> float:
        """The factor by which the runs differ in the gradient or the update, whichever is larger. At least 1."""
        known = [
            (a, b) for a, b in (self.gradient, self.update) if a is not None and b is not None and (a or b)
        ]
        return max((max(pair) / min(pair) if min(pair) else math.inf for pair in known), default=1.0)


@np.errstate(all="ignore")
def typical_layers(first: Gradients, second: Gradients, rows: Steps) -> list[TypicalLayer]:
    norms_by_block: defaultdict[str, list[Floats]] = defaultdict(list)
    tensors, blocks = None, dict[str, list[int]]()
    for pair in step_pairs(first, second, rows[:: len(rows) // _MOST_STEPS + 1]):
        if pair.tensors is not tensors:
            tensors, blocks = pair.tensors, grouped(pair.tensors.names, "block")
        squares = np.square(np.vstack([pair.gradients, pair.updates]))
        for block, columns in blocks.items():
            part = squares[:, columns]
            norms_by_block[block].append(
                np.where(np.isnan(part).all(axis=1), np.nan, np.sqrt(np.nansum(part, axis=1)))
            )
    layers = []
    for block, norms in norms_by_block.items():
        a, b, c, d = (
            value if math.isfinite(value) else None for value in median(np.stack(norms, axis=1)).tolist()
        )
        layers.append(TypicalLayer(block, (a, b), (c, d)))
    return layers
