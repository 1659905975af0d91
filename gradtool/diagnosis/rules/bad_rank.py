"""Compares the ranks' gradients from before the all-reduce. DDP's `.grad` is the same on all ranks, and shows nothing.

`bad_rank`: Before the all-reduce, one rank's gradient norm is `rank_factor` times the median rank's, or only some
ranks have the first NaN.

The factor must also exceed the ranks' usual spread by `noise_sigmas` standard deviations.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from gradtool.diagnosis.events import BadRank, CannotRun, Event, SkipReason, repeats
from gradtool.diagnosis.facts import RunFacts
from gradtool.diagnosis.thresholds import Thresholds
from gradtool.runs.steps import Step, finite_norm
from gradtool.series import median


def detect(facts: RunFacts) -> Iterator[Event]:
    until = facts.readings.failed_at
    gradients, limits = facts.gradients(), facts.limits
    if not any(step.peers for step in gradients.rows):
        raise CannotRun(SkipReason.RANKS)
    steps = [step for step in gradients.rows if step.witness.step <= until]
    # An fp16 overflow on a single rank is routine, and does not count.
    for row in np.flatnonzero(~gradients.finite & ~facts.overflowed)[:1].tolist():
        if row < len(steps) and steps[row].nonfinite_ranks:
            rank, *others = steps[row].nonfinite_ranks
            step = steps[row].witness.step
            yield BadRank(step=step, rank=rank, factor=None, other_ranks=tuple(others), **repeats([step]))
            return
    threshold = max(limits.rank_factor, math.exp(limits.noise_sigmas * _spread(steps, limits)))
    outliers = [(step.peers[-1].rank or 0, step) for step in steps if step.norm_over_median_rank > threshold]
    totals: dict[int, float] = defaultdict(float)
    for rank, step in outliers:
        totals[rank] += step.norm_over_median_rank
    if totals:
        rank, *others = sorted(totals, key=totals.__getitem__, reverse=True)
        rank_steps = [step for other, step in outliers if other == rank]
        yield BadRank(
            step=rank_steps[0].witness.step,
            rank=rank,
            factor=rank_steps[0].norm_over_median_rank,
            other_ranks=tuple(sorted(others)),
            **repeats([step.witness.step for step in rank_steps]),
        )


def _spread(steps: Sequence[Step], limits: Thresholds) -> float:
    """Returns the usual spread between ranks, as a standard deviation of the norm's logarithm."""
    ordinary = [
        step for step in steps if step.peers and not (step.witness.total.nonfinite or step.witness.partial)
    ]
    sample = [step.peers for step in ordinary if step.norm_over_median_rank <= limits.rank_factor][
        : limits.window
    ]
    if len(sample) < limits.min_history:
        return 0.0
    spreads = [np.std(np.log(list(map(finite_norm, peers))), ddof=1) for peers in sample]
    return float(np.nan_to_num(median(np.array(spreads))))
