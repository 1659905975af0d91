"""The journal's record of a silent fault that one of the recorder's audits found."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from gradtool.runs.incidents import Code

FAULT_KEY = "fault"


@dataclass(frozen=True)
class Fault:
    """A silent fault. It stores its own sentences, so that a release without that audit can still show it."""

    cause: str
    step: int
    is_certain: bool  # the script cannot intend the fault, so it decides the verdict
    summary: str
    detail: str
    advice: str
    tensors: tuple[str, ...] = ()
    place: Code | None = None
    # The id of the `gradtool run`; a later training in the same command keeps the fault.
    command: str | None = None

    def as_record(self) -> dict[str, Any]:
        record = asdict(self)
        return {FAULT_KEY: record.pop("cause"), **record}
