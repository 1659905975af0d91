"""One rank's fingerprints of a step, and how the journal merges those of all ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradtool.recorder.fingerprints.batch import BatchSums, merge_batch_sums
from gradtool.recorder.fingerprints.outputs import OutputSums, merge_output_sums
from gradtool.recorder.fingerprints.weights import WeightSums, merge_weight_sums
from gradtool.runs import fingerprints as stored
from gradtool.signals import Floats


@dataclass
class StepSums:
    batch: BatchSums
    outputs: Mapping[str, OutputSums]
    is_smooth: bool
    weights: WeightSums | None  # of the trainable weights
    start: WeightSums | None  # of all weights, at the first step only
    # The gradients' norms after the script has changed them by hand, if it did.
    edited: Mapping[str, float] | None = None


def record_of(
    all_ranks: Sequence[StepSums], rank_group: Sequence[StepSums], names: Sequence[str], prefix: str
) -> tuple[dict[str, Any], Floats | None]:
    """The journal's fingerprints and weight statistics, from all ranks' sums. `rank_group` has this rank's first."""
    record, figures = dict[str, Any](), None
    if any(sums.batch.samples and not sums.batch.is_guessable for sums in all_ranks):
        record[stored.INPUTS] = merge_batch_sums(sums.batch for sums in all_ranks).as_record()
    if outputs := merge_output_sums(sums.outputs for sums in all_ranks):
        record[stored.OUTPUTS] = {name: output.as_record() for name, output in outputs.items()}
    if all(sums.is_smooth for sums in all_ranks):
        record[stored.SMOOTH] = True
    if parts := [sums.start for sums in rank_group if sums.start]:
        start = merge_weight_sums(parts)
        record[stored.START] = {
            "names": [prefix + name for name in start.names],
            "figures": stored.packed(start.figures()[:2]),
        }
    if parts := [sums.weights for sums in rank_group if sums.weights]:
        weights = merge_weight_sums(parts)
        figures = weights.figures()
        if weights.names != names:
            figures = stored.picked(figures, [prefix + name for name in weights.names], names)
        record[stored.WEIGHTS] = stored.packed(figures)
    if edited := rank_group[0].edited:
        record[stored.EDITED] = stored.packed(
            np.array([edited.get(name.removeprefix(prefix), 0) for name in names])
        )
    return record, figures
