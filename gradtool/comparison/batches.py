"""Compares the hashes of two runs' batches."""

from __future__ import annotations

from typing import NamedTuple

from gradtool.comparison.alignment import StepPair
from gradtool.comparison.parting import Parting, What
from gradtool.runs.run import Run


class BatchDifference(NamedTuple):
    parting: Parting
    has_other_samples: bool  # the first input differs at equal size, which rules out padding and splitting


class BatchComparison:
    """Finds the first input tensor whose values differ between two runs."""

    def __init__(self, first: Run, second: Run) -> None:
        dtypes = {str(run.settings.get("compute_dtype")) for run in (first, second)}
        self._cast_changes_hash = len(dtypes) > 1 and "float16" in dtypes  # a cast to bfloat16 does not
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
        """Ignores from now on the inputs that differ at this step, since the runs agreed in spite of them."""
        self._ignored.update(differing_inputs(pair))


def differing_inputs(pair: StepPair) -> list[str]:
    """Names the first run's inputs whose hashes the second run lacks.

    An input that only one run passes, such as a mask, is left to the comparison of the forward pass.
    """
    first, second = (side.batch for side in pair.sides)
    # Equal entries with unequal sample counts mean that the first dimension is time, so the hashes are incomparable.
    if not (first and second) or (first.entries == second.entries and first.samples != second.samples):
        return []
    only_first, only_second = (
        [name for name, hashes in batch.hashes.items() if all(map(hashes.isdisjoint, other.hashes.values()))]
        for batch, other in ((first, second), (second, first))
    )
    differs_in_padding = first.entries != second.entries and next(iter(first.hashes)) not in only_first
    return only_first if only_second and not differs_in_padding else []
