"""Phrases and number formats that the messages of several kinds of event share."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from gradtool.diagnosis.events import Cause, Repeated
from gradtool.diagnosis.facts import begins_at_the_start
from gradtool.names import some_of
from gradtool.runs.run import Run
from gradtool.signals import Signal


class Words(NamedTuple):
    """The text of a verdict or finding: what was seen, and what to try."""

    evidence: str
    advice: str | None = None


def times(factor: float) -> str:
    if factor < 10:
        return f"{factor:.1f}x"
    return f"{factor:,.0f}x" if factor < 1e6 else f"{factor:.1e}x"


def joined(sentences: Iterable[str | None]) -> str:
    return " ".join(filter(None, sentences))


def spelled(value: float | None) -> str:
    """Returns "NaN" or "Inf" for a nonfinite value. None counts as NaN."""
    return "NaN" if value is None or math.isnan(value) else "Inf"


class Phrases:
    """Builds the phrases that depend on the run, such as on whether it counts steps or epochs."""

    def __init__(self, run: Run, *, can_resume: bool) -> None:
        self.run, self.unit, self.can_resume = run, run.logging.unit, can_resume
        self._is_recorded = any(source.role == "journal" for source in run.inputs)

    def step(self, step: int | None) -> str:
        return f"{self.unit} {step}"

    @property
    def begins_at_the_start(self) -> bool:
        return begins_at_the_start(self.run.axis)

    @property
    def progress_signal(self) -> str:
        """The name of the signal that measures learning."""
        return "reward" if self.run.logging.has_rewards and self.run.reward else "loss"

    def span(self, first: int | None, last: int) -> str:
        return f"at {self.step(first)}" if first == last else f"from {self.step(first)} to {last}"

    def other_occurrences(self, event: Repeated, lead: str = "The same happened") -> str | None:
        """Lists the other steps at which a repeated finding occurred."""
        others = [step for step in event.steps if step != event.step]
        if event.count == 1:
            return None
        more = f" and {event.count - 1 - len(others[:5]):,} more" if event.count - 1 > len(others[:5]) else ""
        return f"{lead} at {self.unit}{'s' * (event.count > 2)} {some_of(others[:5])}{more}."

    def gap(self, cause: Cause) -> str | None:
        """Warns that a failure may have begun earlier than its step, if the record has a gap before it."""
        if cause.step_before is None:
            return "No earlier step was recorded." if cause.step > 1 or len(self.run.axis) == 1 else None
        if cause.step - cause.step_before == 1:
            return None
        return f"It may have begun any time after {self.step(cause.step_before)}, the previous {self.unit} on record."

    def bad_loss_ranks(self, step: int | None) -> str | None:
        ranks = self.run.gradients.bad_loss_ranks(step) if self.run.gradients and step is not None else ()
        return (
            f"The loss is nonfinite only on rank{'s' * (len(ranks) > 1)} {some_of(ranks)}." if ranks else None
        )

    def after_resume(self, onset: int) -> int | None:
        """Returns the step of a resume at most five rows before `onset`, if there was one."""
        axis = self.run.axis
        recent = [step for step in self.run.resumed_at if axis[0] < step <= onset]
        return recent[-1] if recent and ((axis >= recent[-1]) & (axis < onset)).sum() <= 5 else None

    def batches(self, step: int | None, signal: Signal | None) -> str:
        """Names the batches behind the signal's value at `step`, which may be a mean over several."""
        if signal and signal.averaged and len(before := signal.before(step or 0)):
            return f"the batches after {self.step(before.steps[-1])} up to {step}, since each logged loss is a mean"
        return f"the batch of {self.step(step)}"

    def record_it(self) -> str | None:
        """Suggests `gradtool run`, unless the run was already recorded."""
        if self._is_recorded:
            return None
        return "To find the operation and the line that produced it, rerun with `gradtool run -- COMMAND`."

    def recovery(self, cause: Cause) -> str | None:
        """Says whether the gradients became finite again, and what that means under a loss scaler."""
        has_scaler = self.run.precision.has_scaler
        if cause.recovered_at is None:
            is_last = cause.step == self.run.axis[-1]
            return (
                "All later steps are nonfinite too, so a lower loss scale does not help."
                if has_scaler and not is_last
                else None
            )
        again = f"Step {cause.recovered_at} is finite again"
        if has_scaler:
            return (
                f"{again}, but this does not look like an fp16 overflow. A loss scaler skips real bugs too."
            )
        if (
            has_scaler is False
            and self._is_recorded
            and not (cause.incident and cause.incident.action == "skip")
        ):
            return (
                f"{again}, although the recorder knows of no loss scaler that could have skipped the update."
            )
        return f"{again}."
