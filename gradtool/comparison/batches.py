"""Compares the hashes of two runs' batches."""

from __future__ import annotations

from typing import NamedTuple

from gradtool.comparison.alignment import StepPair
from gradtool.comparison.parting import Parting, What
from gradtool.runs.run import Run


class BatchDifference(NamedTuple):
    parting: Parting
    has_other_samples: bool  # the first input differs at the same size, which no padding or split explains


class BatchComparison:
    def __init__(self, first: Run, second: Run) -> None:
        dtypes = {str(run.settings.get("compute_dtype")) for run in (first, second)}
        self._cast_changes_hash = len(dtypes) > 1 and "float16" in dtypes  # one to bfloat16 does not
        self._ignored: set[str] = set()

    def difference(self, pair: StepPair) -> BatchDifference | None:
        first, second = (side.batch for side in pair.sides)
        name = next((name for name in differing_inputs(pair) if name not in self._ignored), None)
        if not (first and second and name):
            return None
        has_same_size = (first.samples, first.entries) == (second.samples, second.entries)
        return BatchDifference(
            Parting(pair.step, What.BATCH, name, (first.samples, second.samples)),
            has_same_size and name == next(iter(first.hashes)) and not self._cast_changes_hash,
        )

    def accept(self, pair: StepPair) -> None:
        """The runs agreed at this step, so an input that differed in it is not blamed later."""
        self._ignored.update(differing_inputs(pair))


def differing_inputs(pair: StepPair) -> list[str]:
    """By the first run's names. An input that only one run passes, such as a mask, counts for the forward pass."""
    first, second = (side.batch for side in pair.sides)
    # With as many entries in other rows, the first dimension is time, and does not count the samples.
    if not (first and second) or (first.entries == second.entries and first.samples != second.samples):
        return []
    own, others = (
        [name for name, hashes in one.hashes.items() if all(map(hashes.isdisjoint, other.hashes.values()))]
        for one, other in ((first, second), (second, first))
    )
    is_padded_otherwise = first.entries != second.entries and next(iter(first.hashes)) not in own
    return own if others and not is_padded_otherwise else []
