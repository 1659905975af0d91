"""Reports the faults that the recorder's audits found during training.

`miswired`: An [audit](#audits) found a bug in the training step, which `figures.cause` names. Only a fatal NaN, or
a divergence over `window` steps earlier, outranks it.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradtool.diagnosis.events import Audited, Event
from gradtool.diagnosis.facts import RunFacts


def detect(facts: RunFacts) -> Iterator[Event]:
    """Yields one event for each cause. A certain fault replaces an earlier one that might have been intended."""
    faults = {fault.cause: fault for fault in sorted(facts.run.faults, key=lambda fault: fault.is_certain)}
    for fault in faults.values():
        yield Audited(step=fault.step, tensor=next(iter(fault.tensors), None), fault=fault)
