"""The journal's record of a silent fault that one of the recorder's audits found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from gradtool.runs.incidents import Code, from_record

FAULT_KEY = "fault"


@dataclass(frozen=True)
class Fault:
    """A silent fault. It stores its own sentences, so that a release without that audit can still show it."""

    cause: str
    step: int
    is_certain: bool  # the script cannot intend this, so the fault decides the verdict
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


def fault_in(record: Mapping[str, Any]) -> Fault:
    """Parses a journal line. Raises ValueError, TypeError or KeyError if it is malformed."""
    place = record.get("place") and from_record(Code, record["place"])
    fault: Fault = from_record(Fault, {**record, "cause": record[FAULT_KEY], "place": place})
    texts = fault.cause, fault.summary, fault.detail, fault.advice, *fault.tensors
    if type(fault.step) is not int or set(map(type, texts)) != {str}:
        raise ValueError("not a fault")
    return fault
