"""Warns of updates so large that they overwrite a matrix within a few steps.

`large_update`: An early warning: `window` consecutive updates each change some matrix by over `update_ratio` of its
norm, and that ratio is not falling.

A matrix that starts near 0 has large but falling ratios while it grows. For the same reason, the first
`update_steps` steps do not count.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from gradtool.diagnosis.events import Event, LargeUpdate
from gradtool.diagnosis.facts import RunFacts
from gradtool.series import median, stretches, windows_before

_FALLING = 0.9  # a ratio is falling if a window's second half is under this share of its first


def detect(facts: RunFacts) -> Iterator[Event]:
    stability, limits, window = facts.run.stability, facts.limits, facts.limits.window
    ratios = stability.update_ratio.where(slice(limits.update_steps, None))
    for span in (span for span in stretches(ratios.values > limits.update_ratio) if len(span) >= window):
        ends = np.arange(span.start + window, min(span.stop, span.start + 100 * window) + 1)
        early, late = map(median, np.array_split(windows_before(ratios.values, ends, window), 2, axis=1))
        for end in ends[late >= _FALLING * early][:1].tolist():
            lasting = ratios.where(slice(end - window, end))
            if lasting.steps[0] >= facts.readings.died_at:
                return
            names = Counter(stability.updates[step].update_ratio_in for step in lasting.steps.tolist())
            step = int(lasting.steps[-1])
            yield LargeUpdate(
                step=step,
                tensor=names.most_common(1)[0][0],
                ratio=float(median(lasting.values)),
                since=int(lasting.steps[0]),
                lr=facts.run.lr.at(step) if facts.run.lr else None,
            )
            return
