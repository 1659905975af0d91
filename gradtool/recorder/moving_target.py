"""Detects a loss whose target is computed by the model, or a copy of it, from other inputs, as in Q-learning.

Such a loss rises whenever its target moves, so a rise is no sign of divergence.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from gradtool.recorder import events
from gradtool.recorder.hooks import events as hooks
from gradtool.recorder.journal import Journal
from gradtool.recorder.process import process_hooks
from gradtool.recorder.trace.calls import Call, CallOutput, with_ancestors
from gradtool.runs.incidents import MOVING_TARGET

_STEPS = 4


class MovingTarget:
    """Inspects the calls of the first steps, and marks the journal if it finds such a target."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._steps = journal, 0

    def handle(self, event: hooks.Event) -> None:
        if self._steps < _STEPS and isinstance(event, events.Committed):
            self._steps += 1
            passes = [call for call in process_hooks().tape.segment.calls if call.has_backward]
            models = list(_last_models(passes[-1])) if passes else []
            trained = [call for call, is_trained in models if is_trained]
            for target in (call for call, is_trained in models if not is_trained):
                if any(
                    _weight_shapes(call) == _weight_shapes(target) and _has_other_inputs(call, target)
                    for call in trained
                ):
                    self._journal.mark(MOVING_TARGET)


def _weight_shapes(call: Call) -> list[object]:
    return (
        [weight.shape for weight in call.function.parameters()]
        if isinstance(call.function, nn.Module)
        else []
    )


def _last_models(backward: Call) -> Iterator[tuple[Call, bool]]:
    """The module calls nearest to the loss, each with whether gradients flow back into it."""
    stack = [(backward, True)]
    seen = set(stack)
    while stack:
        call, is_trained = stack.pop()
        if _weight_shapes(call):
            yield call, is_trained
            continue
        outputs = (leaf for leaf in call.leaves() if isinstance(leaf, CallOutput))
        new = {(output.call, is_trained and output.requires_grad) for output in outputs} - seen
        stack += new
        seen |= new


def _has_other_inputs(trained: Call, other: Call) -> bool:
    """Whether two calls share no input. That rules out a teacher or a reference model, which gets the same inputs."""
    given = (
        {id(leaf.tensor) for call in with_ancestors([root]) for leaf in call.externals()}
        for root in (trained, other)
    )
    return not set.intersection(*given)
