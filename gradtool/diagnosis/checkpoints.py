"""What a run's checkpoints add to its diagnosis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gradtool.checkpoints.choice import Assessment, Trouble
from gradtool.diagnosis.case import Case
from gradtool.diagnosis.events import BadState, Cause, Diverged, Doubt, Event


def are_placed(case: Case) -> bool:
    """Whether the checkpoints' numbers count what the log's do."""
    logging = case.run.logging
    return logging.unit != "row" and (not logging.counts_batches or case.run.gradients is not None)


def trouble_of(event: Cause | Doubt | None) -> Trouble | None:
    if event is None or event.step is None:
        return None
    if not isinstance(event, Cause):
        return Trouble(event.step, event.step - 1, False)
    # The first bad loss is of the weights that the update before it made.
    last_sound = event.step - (2 if isinstance(event, Diverged) else 1)
    return Trouble(
        event.step, min(last_sound, last_sound if event.step_before is None else event.step_before), True
    )


def state_findings(assessments: Sequence[Assessment], cause: Cause | None) -> Iterator[Event]:
    """Of the oldest that was read and is bad. What was saved after the cause is its symptom."""
    for checkpoint, _, figures in assessments:
        if (
            figures is None
            or checkpoint.is_abandoned
            or (cause and (checkpoint.step is None or checkpoint.step >= cause.step))
        ):
            continue
        for part in ("weights", "buffers", "optimizer", "underflowed"):
            if names := getattr(figures, part):
                yield BadState(
                    step=checkpoint.step,
                    tensor=names[0],
                    checkpoint=checkpoint.path,
                    part=part,
                    spoiled_tensors=len(names),
                )
                return
