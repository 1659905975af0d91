"""One rank's fingerprints of a step, and how the journal joins those of all ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradtool.recorder.fingerprints.batch import BatchSums, joined_batches
from gradtool.recorder.fingerprints.outputs import OutputSums, joined_outputs
from gradtool.recorder.fingerprints.weights import WeightSums, joined_weights
from gradtool.runs import fingerprints as stored
from gradtool.signals import Floats


@dataclass
class StepSums:
    batch: BatchSums
    outputs: Mapping[str, OutputSums]
    is_smooth: bool
    weights: WeightSums | None  # of the trained ones
    start: WeightSums | None  # of all, at the first step
    # The gradients' norms, once the script has changed them by hand.
    edited: Mapping[str, float] | None = None


def record_of(
    all_ranks: Sequence[StepSums], team: Sequence[StepSums], names: Sequence[str], prefix: str
) -> tuple[dict[str, Any], Floats | None]:
    """The keys of a journal's line, and its weights' figures. `team` are the ranks that hold those, this one first."""
    record, figures = dict[str, Any](), None
    if any(sums.batch.samples and not sums.batch.is_guessable for sums in all_ranks):
        record[stored.INPUTS] = joined_batches(sums.batch for sums in all_ranks).as_record()
    if outputs := joined_outputs(one.outputs for one in all_ranks):
        record[stored.OUTPUTS] = {name: one.as_record() for name, one in outputs.items()}
    if all(one.is_smooth for one in all_ranks):
        record[stored.SMOOTH] = True
    if parts := [one.start for one in team if one.start]:
        start = joined_weights(parts)
        record[stored.START] = {
            "names": [prefix + name for name in start.names],
            "figures": stored.packed(start.figures()[:2]),
        }
    if parts := [one.weights for one in team if one.weights]:
        weights = joined_weights(parts)
        figures = weights.figures()
        if weights.names != names:
            figures = stored.picked(figures, [prefix + name for name in weights.names], names)
        record[stored.WEIGHTS] = stored.packed(figures)
    if edited := team[0].edited:
        record[stored.EDITED] = stored.packed(
            np.array([edited.get(name.removeprefix(prefix), 0) for name in names])
        )
    return record, figures
