"""The per-step signals that explain spikes and warn of blow-ups. docs/formats.md has the journal's keys."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gradtool.runs.json_records import from_record
from gradtool.signals import Signal

STABILITY = "stability"
SIGNALS = "update_norm", "update_ratio", "moment_ratio", "attention_logit", "logsumexp"


class SampleShare(NamedTuple):
    """One sample's part in a step's gradient."""

    rank: int | None
    sample: int  # the index in that rank's batch, counted across micro-batches
    share: float  # of the sum of all samples' squared gradient norms


class Span(NamedTuple):
    """The range of token positions that gives most of a sample's gradient."""

    first: int
    last: int
    share: float


class SpikeRecord(NamedTuple):
    """What the recorder noted about a step whose gradient norm or loss rose."""

    samples: int = 0  # how many samples were measured
    largest: tuple[SampleShare, ...] = ()
    median_share: float = 0.0
    span: Span | None = None  # this and the next two describe the sample with the largest share
    first_led_at: int | None = None  # the first step at which this sample had the largest share
    # Its share over the median share, as a multiple of that ratio's usual highs in this run.
    sample_rise: float | None = None
    clip: float | None = None  # the limit of the gradient norm; 0 for a clip of another kind
    epoch: tuple[int, int] | None = None  # the DataLoader's epoch, and the batch's position in it
    batch: str | None = None  # the saved batch of the rank with the largest share, within the run's folder


class StepStability(NamedTuple):
    """One step's stability signals. The first five describe the previous step's update, which is seen only now."""

    update_norm: float | None = None
    update_ratio: float | None = None  # update norm / weight norm, the largest over the matrices
    update_ratio_in: str | None = None
    moment_ratio: float | None = None  # RMS of gradient / sqrt(second moment), the largest over the tensors
    moment_ratio_in: tuple[str, ...] = ()
    attention_logits: Mapping[str, float] | None = None  # the largest, by module
    logsumexp: float | None = None  # of the output logits: the mean over tokens or samples
    logsumexp_in: str | None = None
    spike: SpikeRecord | None = None

    def as_record(self) -> dict[str, Any]:
        return _present(self._replace(spike=self.spike and _present(self.spike)))  # type: ignore[arg-type]


def rounded(value: float) -> float | None:
    """Rounds to four digits, to keep the journal short. None if the value is not finite."""
    return float(f"{value:.4g}") if math.isfinite(value) else None


def _present(values: StepStability | SpikeRecord) -> dict[str, Any]:
    return {key: value for key, value in values._asdict().items() if value is not None and value != ()}


def stability_in(record: Mapping[str, Any]) -> StepStability:
    stability: StepStability = from_record(StepStability, record)
    return stability


_Records = list[tuple[int, StepStability]]  # with their steps, in order


class Stability:
    """A run's StepStability records as signals. An update's values are placed at the step that made the update."""

    def __init__(self, steps: Iterable[tuple[int, StepStability]] = (), source: str = "") -> None:
        """`steps` are in order. Pipeline stages have a record each for a step, and the largest value counts."""
        records, self.source = list(steps), source
        before = {step: earlier for earlier, step in pairwise(dict.fromkeys(step for step, _ in records))}
        updates = [(before[step], record) for step, record in records if step in before]
        self.updates, self.update_ratio = self._largest(updates, "update_ratio")
        self.moments, self.moment_ratio = self._largest(updates, "moment_ratio")
        self.outputs, self.logsumexp = self._largest(records, "logsumexp")
        self.spikes = {step: record.spike for step, record in records if record.spike}
        norms: dict[int, float] = {}
        for step, record in updates:
            if record.update_norm is not None:
                norms[step] = math.hypot(norms.get(step, 0), record.update_norm)
        self.update_norm = self._signal(norms)
        logits = [(step, record.attention_logits) for step, record in records if record.attention_logits]
        modules: dict[str, dict[int, float]] = {}
        for step, by_module in logits:
            for name, logit in by_module.items():
                modules.setdefault(name, {})[step] = logit
        self.attention_logits = {name: self._signal(by_step) for name, by_step in modules.items()}
        self.attention_logit = self._signal({step: max(by_module.values()) for step, by_module in logits})

    def _largest(self, records: _Records, field: str) -> tuple[dict[int, StepStability], Signal]:
        """For each step, the record with the largest value of a field, and that value."""
        chosen: dict[int, StepStability] = {}
        values: dict[int, float] = {}
        for step, record in records:
            value = getattr(record, field)
            if value is not None and (step not in values or value > values[step]):
                chosen[step], values[step] = record, value
        return chosen, self._signal(values)

    def _signal(self, values: Mapping[int, float]) -> Signal:
        return Signal(np.array(list(values), np.int64), np.array(list(values.values()), float), self.source)

    @property
    def signals(self) -> dict[str, Signal]:
        return {name: getattr(self, name) for name in SIGNALS}
