"""The per-step signals that explain spikes and warn of blow-ups. docs/formats.md has the journal's keys."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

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


def _optional(convert: Callable[[Any], Any], value: Any) -> Any:
    return None if value is None else convert(value)


def _spike_in(record: Mapping[str, Any]) -> SpikeRecord:
    return SpikeRecord(
        int(record["samples"]),
        tuple(
            SampleShare(_optional(int, rank), int(sample), float(share))
            for rank, sample, share in record.get("largest", ())
        ),
        float(record["median_share"]),
        _optional(lambda span: Span(int(span[0]), int(span[1]), float(span[2])), record.get("span")),
        _optional(int, record.get("first_led_at")),
        _optional(float, record.get("sample_rise")),
        _optional(float, record.get("clip")),
        _optional(lambda epoch: (int(epoch[0]), int(epoch[1])), record.get("epoch")),
        _optional(str, record.get("batch")),
    )


def stability_in(record: Mapping[str, Any]) -> StepStability:
    """Parses a line's `stability` object. Names are interned, since a long journal repeats them on every line."""
    logits = record.get("attention_logits")
    return StepStability(
        _optional(float, record.get("update_norm")),
        _optional(float, record.get("update_ratio")),
        _optional(sys.intern, record.get("update_ratio_in")),
        _optional(float, record.get("moment_ratio")),
        tuple(map(sys.intern, record.get("moment_ratio_in", ()))),
        logits and {sys.intern(name): float(value) for name, value in logits.items()},
        _optional(float, record.get("logsumexp")),
        _optional(sys.intern, record.get("logsumexp_in")),
        _optional(_spike_in, record.get("spike")),
    )


class Stability:
    """A run's StepStability records as signals. An update's values are placed at the step that made the update."""

    def __init__(self, steps: Iterable[tuple[int, StepStability]] = (), source: str = "") -> None:
        """`steps` are in order. Pipeline stages have a record each for a step, and the largest value counts."""
        self._steps, self.source = list(steps), source

    @cached_property
    def _updates(self) -> list[tuple[int, StepStability]]:
        """Each record paired with the previous recorded step, whose update it describes."""
        before = {step: earlier for earlier, step in pairwise(dict.fromkeys(step for step, _ in self._steps))}
        return [(before[step], record) for step, record in self._steps if step in before]

    @staticmethod
    def _largest(steps: Iterable[tuple[int, StepStability]], field: str) -> dict[int, StepStability]:
        """For each step, the record with the largest value of a field."""
        chosen: dict[int, StepStability] = {}
        for step, record in steps:
            value, earlier = getattr(record, field), chosen.get(step)
            if value is not None and (earlier is None or value > getattr(earlier, field)):
                chosen[step] = record
        return chosen

    def _signal(self, values: Mapping[int, float | None]) -> Signal:
        return Signal(np.array(list(values), np.int64), np.array(list(values.values()), float), self.source)

    @cached_property
    def update_norm(self) -> Signal:
        norms: dict[int, float] = {}
        for step, record in self._updates:
            if record.update_norm is not None:
                norms[step] = math.hypot(norms.get(step, 0), record.update_norm)
        return self._signal(norms)

    @cached_property
    def updates(self) -> dict[int, StepStability]:
        return self._largest(self._updates, "update_ratio")

    @cached_property
    def moments(self) -> dict[int, StepStability]:
        return self._largest(self._updates, "moment_ratio")

    @cached_property
    def outputs(self) -> dict[int, StepStability]:
        return self._largest(self._steps, "logsumexp")

    @cached_property
    def update_ratio(self) -> Signal:
        return self._signal({step: record.update_ratio for step, record in self.updates.items()})

    @cached_property
    def moment_ratio(self) -> Signal:
        return self._signal({step: record.moment_ratio for step, record in self.moments.items()})

    @cached_property
    def logsumexp(self) -> Signal:
        return self._signal({step: record.logsumexp for step, record in self.outputs.items()})

    @cached_property
    def attention_logits(self) -> dict[str, Signal]:
        """The largest attention logit of each module."""
        modules: dict[str, dict[int, float]] = {}
        for step, record in self._steps:
            for name, logit in record.attention_logits.items() if record.attention_logits else ():
                modules.setdefault(name, {})[step] = logit
        return {name: self._signal(logits) for name, logits in modules.items()}

    @cached_property
    def spikes(self) -> dict[int, SpikeRecord]:
        return {step: record.spike for step, record in self._steps if record.spike}

    @cached_property
    def attention_logit(self) -> Signal:
        """The largest attention logit over all modules."""
        return self._signal(
            {
                step: max(record.attention_logits.values())
                for step, record in self._steps
                if record.attention_logits
            }
        )

    @property
    def signals(self) -> dict[str, Signal]:
        return {name: getattr(self, name) for name in SIGNALS}
