"""A checkpoint holds NaN or Inf in its weights, and the run did not go on from it.

If the gradients of its own step were finite, the optimizer did it: Adam's default epsilon is 0 in fp16, say.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradtool.diagnosis.events import Event, NanUpdate, NonfiniteState
from gradtool.diagnosis.facts import RunFacts


def detect(facts: RunFacts) -> Iterator[Event]:
    if spoiled := facts.readings.spoiled:
        norm = facts.run.norm.at(spoiled.step) if facts.run.norm else None
        kind = NanUpdate if norm is not None and math.isfinite(norm) else NonfiniteState
        yield kind(
            step=spoiled.step,
            step_before=spoiled.step_before,
            tensor=spoiled.tensors[0] if len(spoiled.tensors) == 1 else None,
            checkpoint=spoiled.path,
            spoiled_tensors=len(spoiled.tensors),
            first_tensor=spoiled.tensors[0],
        )
