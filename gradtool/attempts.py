"""Splits a log or a journal into attempts.

An attempt is one start of the job. A new one begins where the steps go back, as after a resume, and replaces the
earlier attempts' steps from there on.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradtool.signals import Signal, Steps

_RANK_DRIFT = 3  # logged steps by which ranks drift apart in a shared file


class Attempt(NamedTuple):
    """The range of steps that one start of the job ran."""

    first_step: int
    last_step: int


def attempt_starts(steps: Steps, *, is_ordered: bool = True) -> list[int]:
    """The positions at which a new attempt begins.

    A journal is in step order. A log may not be: ranks may share its file, or a spreadsheet may have sorted it.
    """
    changes = np.diff(steps)
    back = np.flatnonzero(changes < 0) + 1
    if is_ordered or not len(back):
        return list(back.tolist())
    strides = np.diff(np.sort(steps))
    if strides.all() and len(back) > max(2, len(steps) // 20):  # no step repeats, so the log is only shuffled
        return []
    far = back[-changes[back - 1] > _RANK_DRIFT * np.median(strides[strides > 0])].tolist()
    spans = itertools.pairwise([0, *far, len(steps)])
    return sorted(far + [start + at for start, end in spans for at in _short_returns(steps[start:end])])


def _short_returns(steps: Steps) -> list[int]:
    """Positions where the step goes back slightly because of a restart, which makes steps repeat more than usual."""
    changes = np.diff(steps)
    back = np.flatnonzero(changes < 0) + 1
    if not len(back):
        return []
    _, ids, counts = np.unique(steps, return_inverse=True, return_counts=True)
    has_ranks = np.count_nonzero(changes <= 0) >= max(2, len(counts) // 4)
    usual = np.ceil(np.median(counts)) if has_ranks else 1
    return list(back[np.maximum(counts[ids[back]], counts[ids[back - 1]]) > usual].tolist())


def kept_until(first_steps: Sequence[float]) -> list[float]:
    """For each attempt, the step from which a later attempt replaced its steps."""
    return list(itertools.accumulate([math.inf, *first_steps[:0:-1]], min))[::-1][: len(first_steps)]


def end_to_end(signals: Sequence[Signal]) -> Signal:
    """Joins a signal's attempts into one: the last attempt, with the steps that it resumed from."""
    if len(signals) == 1:
        return signals[0]
    limits = kept_until([signal.steps[0] for signal in signals])
    kept = [signal.before(limit) for signal, limit in zip(signals, limits, strict=True)]
    return replace(
        signals[-1],
        steps=np.concatenate([signal.steps for signal in kept]),
        values=np.concatenate([signal.values for signal in kept]),
    )
