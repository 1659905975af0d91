"""Checks that training can have produced a checkpoint's finite values.

Of a neighbouring checkpoint, only the suspect tensors are read.
"""

from __future__ import annotations

import os
from collections.abc import Set

from gradtool.checkpoints.checkpoint import Checkpoint
from gradtool.checkpoints.scan import MASTER_WEIGHTS, MATRICES, OTHER_WEIGHTS, size_of
from gradtool.names import some_of

# No weight or gradient is this large, even for targets that were never normalised. Its square still fits float32.
LARGEST = 1e12
# Between two checkpoints, the largest weight or gradient changes by less than this factor.
MOST_CHANGE = 100
# The typical largest weight of a new model. A change toward it does not count, since biases start at 0.
USUAL_SIZE = 0.1
# Training takes no entry back to exactly 0. Rounding adds a few zeros, but does not double their number.
MOST_NEW_ZEROS = 2
# A weight that starts at 0 stays so while the learning rate warms up from 0, or a loss scale settles.
ZERO_UNTIL_STEP = 20


def implausible_values(checkpoint: Checkpoint) -> str | None:
    """A phrase that says which values are implausible, or None if all are plausible."""
    figures = checkpoint.figures
    if figures.negative:
        return f"negative second moments: {some_of(figures.negative, 2)}"
    for what, (size, name) in figures.largest.items():
        if size > LARGEST:
            return f"{what} as large as {size:.3g}: {name}"
    sizes = {what: size for what, (size, _) in figures.largest.items()}
    # A model may have zero biases, or zero matrices beside others, but not only zeros.
    if 0 in (sizes.get(MATRICES, sizes.get(OTHER_WEIGHTS)), sizes.get(MASTER_WEIGHTS)):
        return "its weights are all 0"
    changes = (
        _change(checkpoint, other) or _new_zeros(checkpoint, other) for other in checkpoint.predecessors
    )
    return next(filter(None, changes), None) if checkpoint.earlier else _zeros_of_the_first(checkpoint)


def _change(checkpoint: Checkpoint, earlier: Checkpoint) -> str | None:
    """Describes a largest magnitude that changed implausibly since the earlier checkpoint, or returns None."""
    if not earlier.step:  # the first updates may take weights anywhere
        return None
    for what, (size, name) in checkpoint.figures.largest.items():
        is_large = size > MOST_CHANGE * USUAL_SIZE
        is_small = size < USUAL_SIZE / MOST_CHANGE and what in (MATRICES, MASTER_WEIGHTS)
        for summary in earlier.summaries({name}).values() if is_large or is_small else ():
            before = size_of(name, summary)
            has_jumped = size > MOST_CHANGE * before if is_large else before > MOST_CHANGE * size
            if before <= LARGEST and has_jumped:
                return f"{name} went from {before:.3g} in {os.path.basename(earlier.path)} to {size:.3g}"
    return None


def _new_zeros(checkpoint: Checkpoint, other: Checkpoint, names: Set[str] | None = None) -> str | None:
    """Describes tensors that end in zeros where the other checkpoint has values, as after an interrupted save."""
    tails = checkpoint.figures.zero_tails
    summaries = other.summaries(tails.keys() if names is None else names)
    if new := [name for name, summary in summaries.items() if tails[name] > MOST_NEW_ZEROS * summary.zeros]:
        return f"zeros where {os.path.basename(other.path)} has values: {some_of(new, 2)}"
    return None


def _zeros_of_the_first(checkpoint: Checkpoint) -> str | None:
    """Describes trailing zeros that suggest an interrupted save of the first checkpoint, or returns None."""
    figures = checkpoint.figures
    if figures.torn:
        return f"zeros from the middle of a row to the end: {some_of(figures.torn, 2)}"
    if checkpoint.later is None or (checkpoint.step or 0) <= ZERO_UNTIL_STEP:
        return None
    # Moments and adapters are 0 until their first gradient, so against a later checkpoint neither counts.
    weights = {name for name in figures.zero_tails if name.endswith("weight") and "lora" not in name}
    return _new_zeros(checkpoint, checkpoint.later, weights)
