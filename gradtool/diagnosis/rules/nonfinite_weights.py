"""Reports a checkpoint with nonfinite weights that the run did not train on from.

`nan_update`: An optimizer step with finite gradients made the weights nonfinite, as the recorder or a checkpoint
shows.

A common cause is Adam's default epsilon, which is 0 in fp16.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradtool.diagnosis.events import Event, NanUpdate, NonfiniteState
from gradtool.diagnosis.facts import RunFacts


def detect(facts: RunFacts) -> Iterator[Event]:
    if checkpoint := facts.readings.nonfinite_checkpoint:
        norm = facts.run.norm.at(checkpoint.step) if facts.run.norm else None
        kind = NanUpdate if norm is not None and math.isfinite(norm) else NonfiniteState
        yield kind(
            step=checkpoint.step,
            step_before=checkpoint.step_before,
            tensor=checkpoint.tensors[0] if len(checkpoint.tensors) == 1 else None,
            checkpoint=checkpoint.path,
            spoiled_tensors=len(checkpoint.tensors),
            first_tensor=checkpoint.tensors[0],
        )
