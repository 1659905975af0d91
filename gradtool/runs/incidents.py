"""The journal's record of a nonfinite step, and of where its NaN or Inf came from."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

PHASES = ("input", "weights", "forward", "backward", "optimizer")
INCIDENT_KEY = "incident"
# Keys of lines that describe the loss: a sum over optimizers, as in a GAN; a target that the model computes.
MARKS = RIVAL_LOSSES, MOVING_TARGET = "rival_losses", "moving_target"
STARTS_AT = "starts_at"  # the key of a line that begins an attempt without a new layout
# The kinds of incident. An overflow is a nonfinite step whose replay was clean without the loss scale.
BAD_LOSS, BAD_GRADIENTS, BAD_UPDATE, BAD_STATE, OVERFLOW = "loss", "gradients", "update", "state", "overflow"


@dataclass(frozen=True)
class Code:
    """A line of source code."""

    file: str
    line: int
    code: str = ""


@dataclass(frozen=True)
class Operand:
    """Statistics of one input of the operation that failed."""

    shape: tuple[int, ...]
    dtype: str
    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    zeros: int = 0
    min: float | None = None  # of its finite entries
    max: float | None = None
    values: tuple[float, ...] = ()  # its min and max at the positions where the result was nonfinite


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where a NaN or Inf first appeared. A field that is unknown or does not apply is None."""

    phase: str
    op: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None
    inputs: tuple[Operand, ...] = ()
    reproduced: bool | None = None  # whether a replay gave the NaN again; None if none could tell
    value: str | None = None  # NaN or Inf
    code: str | None = None
    module_type: str | None = None
    library: Code | None = None  # the line of a library that the user's line led to
    name: str | None = None  # of the argument, weight or buffer
    samples: tuple[int, ...] = ()
    cause: str | None = None  # a well-known cause, for which report/ has advice
    count: int | None = None  # of bad entries; of rows, for a softmax; of tensors, for an update
    then_op: str | None = None  # the operation that turned the Inf into NaN
    then: Code | None = None
    backward: Code | None = None  # the line of a hook or a custom backward that made the NaN
    obstacle: str | None = None  # why a replay could not tell
    error: str | None = None  # the exception that the replay raised

    @property
    def is_located(self) -> bool:
        return bool(self.op or self.name or self.reproduced)


@dataclass(frozen=True)
class Incident:
    """A step with a nonfinite loss, gradient, update or state, and what the recorder did about it."""

    kind: str
    step: int
    origin: Origin | None = None  # None for an overflow, or when the replay budget is spent
    rank: int | None = None
    action: str = "warn"  # docs/formats.md lists the actions
    batch: str | None = None  # the saved batch, relative to the run's folder

    @property
    def is_located(self) -> bool:
        return self.origin is not None and self.origin.is_located

    def as_record(self) -> dict[str, Any]:
        record = asdict(self)
        return {INCIDENT_KEY: record.pop("kind"), **record}
