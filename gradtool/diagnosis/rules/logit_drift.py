"""Warns of output logits that drift away from 0 together (Wortsman et al., arXiv 2309.14322).

`logit_drift`: An early warning: the output's mean log-sum-exp stays beyond `logsumexp_above` or `logsumexp_below`,
and `logsumexp_factor` times its initial magnitude.

The softmax hides such a drift until rounding destroys the logits' differences. The second condition spares a
pretrained model that starts far from 0.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradtool.diagnosis.events import Event, LogitDrift
from gradtool.diagnosis.facts import RunFacts
from gradtool.series import first_lasting, median


def detect(facts: RunFacts) -> Iterator[Event]:
    stability, limits = facts.run.stability, facts.limits
    sums = stability.logsumexp
    first = float(median(sums.values[: limits.logit_readings]))
    is_far = (sums.values > limits.logsumexp_above) | (sums.values < -limits.logsumexp_below)
    is_far &= np.abs(sums.values) > limits.logsumexp_factor * abs(first)
    row = first_lasting(is_far, limits.logit_readings)
    if row is not None and sums.steps[row + 1 - limits.logit_readings] < facts.readings.died_at:
        step = int(sums.steps[row])
        yield LogitDrift(
            step=step,
            tensor=stability.outputs[step].logsumexp_in,
            first_logsumexp=first,
            logsumexp=sums.values.item(row),
            final_logsumexp=sums.values.item(-1),
        )
