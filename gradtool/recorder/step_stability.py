"""Measures each step's stability signals. At a spike, also finds each sample's share and saves the batch."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from heapq import nlargest
from itertools import pairwise
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from gradtool.recorder import events
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.batches import BatchWriter
from gradtool.recorder.fingerprints.batch import launch_batch_sums
from gradtool.recorder.hooks import events as hooks
from gradtool.recorder.machine import RecordCalled
from gradtool.recorder.process import process_hooks
from gradtool.recorder.settings import Settings
from gradtool.recorder.stability.logits import Logits
from gradtool.recorder.stability.moments import SecondMoments
from gradtool.recorder.stability.shares import Pass, SampleGradients, shares_of
from gradtool.recorder.stability.step import RankSpike
from gradtool.recorder.trace.calls import Segment, backward_ends, forward_inputs, last_pass
from gradtool.recorder.trace.taped_step import TapedStep
from gradtool.runs.spikes import HISTORY, LEAST_HISTORY, WINDOW, rise_of
from gradtool.runs.stability import Span, SpikeRecord, StepStability, rounded
from gradtool.signals import Floats

_LOGITS_AT_FIRST, _LOGITS_EVERY = 4, 10  # the logits are measured at the first 4 steps, and every tenth
_NAMED_TENSORS, _DETAILED_SAMPLES, _LISTED_POSITIONS = 3, 4, 8
_LEAD_HISTORY = 16
_SPAN_SHARE = 0.75


class _Launched(NamedTuple):
    """What the stability signals need of a step. It is taken early, since GPU statistics arrive after the update."""

    logits: Callable[[], StepStability]
    moments: Callable[[], Mapping[int, float]]
    passes: list[Pass]
    segment: Segment
    epoch: tuple[int, int] | None


class StabilityListener:
    def __init__(self, model: AuditedModel, batches: BatchWriter, settings: Settings) -> None:
        self._model, self._stack, self._batches = model, model.stack, batches
        self._factor = settings.spike_factor
        self._samples, self._moments = SampleGradients(model.stack), SecondMoments()
        self._logits = Logits(model.stack, lambda: process_hooks().tape.wants_gradients())
        self._late: _Launched | None = None
        # The recent norms and losses, by the optimizer's turn in the step.
        self._history: dict[int, list[deque[float]]] = defaultdict(
            lambda: [deque(maxlen=HISTORY), deque(maxlen=HISTORY)]
        )
        self._clip: float | None = None
        # The leads of ordinary audited steps. A lead is the largest sample's share over the median share.
        self._leads: deque[float] = deque(maxlen=_LEAD_HISTORY)
        self._trained: set[str] = set()  # the weights that have had gradients
        self._steps = self._settles_at = 0
        self._called: list[int] = []  # the ids of a recent forward pass's modules
        self._choice_key: object = None

    def handle(self, event: hooks.Event) -> None:
        match event:
            case events.Observed(observed):
                self._on_hook(observed)
            case events.WillMeasure(is_needed_now=False):
                self._late = self._launch()
            case events.Measured(measurement):
                launched, self._late = self._late or self._launch(), None
                measurement.stability = self._with_moments(launched.logits(), launched.moments())
                is_judged = self._has_baseline(measurement) and not measurement.is_bad
                measurement.spike = self._spike(measurement, launched) if is_judged else None
            case events.Committed(measurement):
                self._moments.end_step()
                self._choose_layers(measurement)
                for earlier, value in zip(
                    self._history[measurement.turn], (measurement.norm, measurement.loss), strict=True
                ):
                    if value is not None and math.isfinite(value):
                        earlier.append(value)
            case events.GradientsDiscarded():
                self._samples.clear()

    def _on_hook(self, event: hooks.Event) -> None:
        process, samples = process_hooks(), self._samples
        match event:
            case hooks.ForwardStarted():
                is_due = self._steps < _LOGITS_AT_FIRST or self._steps % _LOGITS_EVERY == 0
                if is_due and self._stack.rank_group.is_first and not samples.passes:
                    self._logits.begin()
                    process.steps.logits.switch(self._logits, True)
            case hooks.BackwardStarted():
                process.steps.logits.switch(self._logits, False)
                calls = last_pass(process.tape.segment.calls)
                inputs = {} if calls and calls[-1].has_backward else forward_inputs(calls, 1)
                samples.before_backward(next(iter(inputs.values()), None))
            case hooks.BackwardFinished():
                samples.after_backward()
                if process.outputs.calls:  # only at audited steps
                    self._called = [call.module for call in process.outputs.calls]
            case hooks.Clipping(_, limit, is_of_norm):
                # The limit may be a tensor on a GPU, so it becomes a float only at a spike.
                self._clip = limit if is_of_norm else 0.0  # type: ignore[assignment]
            case hooks.UpdateStarted() | RecordCalled():
                self._steps += bool(samples.passes) or not self._steps
                samples.clear()
                self._logits.clear()
                process.steps.logits.switch(self._logits, False)
            case hooks.TrainingEnded():
                samples.clear()
                process.steps.logits.switch(self._logits, False)
                process.steps.calls.watch_modules(samples.after_module, ())

    def _choose_layers(self, measurement: events.Measurement) -> None:
        """Chooses the layers to watch: again whenever the step count doubles, or other weights get gradients."""
        called, self._called = self._called, []
        choice_key = self._steps.bit_length(), measurement.figures.layout.names
        if called and choice_key != self._choice_key and not (measurement.is_bad or measurement.turn):
            self._choice_key = choice_key
            # All ranks must choose the same layers, but each rank of a sharded model has different norms.
            uniform = {name: 0.0 for name, weight in self._stack.weights.items() if weight.requires_grad}
            self._samples.choose(called, uniform if self._stack.is_sharded else _norms_of(measurement))
            process_hooks().steps.calls.watch_modules(self._samples.after_module, self._samples.watched)

    def _launch(self) -> _Launched:
        model, loaders = self._model, self._model.loaders
        is_sampled = self._stack.rank_group.is_first and not self._stack.updates_in_backward
        return _Launched(
            self._logits.launch(),
            self._moments.launch(model.optimizers if is_sampled else ()),
            list(self._samples.passes),
            process_hooks().tape.segment,
            (loaders.epochs, loaders.epoch.position) if loaders.epoch else None,
        )

    def _with_moments(self, stability: StepStability, ratios: Mapping[int, float]) -> StepStability:
        if not ratios:
            return stability
        largest = nlargest(_NAMED_TENSORS, ratios, key=ratios.__getitem__)
        names = {id(weight): name for name, weight in self._stack.weights.items()}
        return stability._replace(
            moment_ratio=rounded(ratios[largest[0]]),
            moment_ratio_in=tuple(
                names[key] for key in largest if key in names and ratios[key] > ratios[largest[0]] / 2
            ),
        )

    def _has_baseline(self, measurement: events.Measurement) -> bool:
        """Whether a spike can be judged yet. Unfreezing weights raises the norm, so it restarts the norm history."""
        norms, _ = self._history[measurement.turn]
        if not self._trained.issuperset(names := measurement.figures.layout.names):
            self._trained.update(names)
            self._settles_at = self._steps + WINDOW // 2 * bool(norms)
            norms.clear()
        return self._steps >= self._settles_at

    def _spike(self, measurement: events.Measurement, launched: _Launched) -> RankSpike | None:
        """This rank's evidence about a spike, or None unless the norm or this rank's loss rose."""
        pairs = zip((measurement.norm, measurement.loss), self._history[measurement.turn], strict=True)
        norm, loss = (rise_of(value, list(earlier), self._factor) for value, earlier in pairs)
        has_risen = bool(measurement.is_spike or norm or loss)
        if not (has_risen or (self._model.is_audited and self._steps % 4 == 1 and not measurement.is_late)):
            return None
        found = self._samples.read(launched.passes, _norms_of(measurement))
        shares = shares_of(found.squares, found.weights) if found else None
        sample_rise = None if shares is None else self._sample_rise(shares, is_ordinary=not has_risen)
        if not has_risen:
            return None
        clip = None if self._clip is None else rounded(float(self._clip))
        record = SpikeRecord(sample_rise=sample_rise, clip=clip, epoch=launched.epoch)
        spike, notes = RankSpike(self._stack.rank_group.rank, measurement.batch, record), dict[str, Any]()
        if found and shares is not None:
            largest = np.argsort(-shares, kind="stable")[:_DETAILED_SAMPLES].tolist()
            details = {at: (_span_of(found.positions[at]), _hash_of(launched, at)) for at in largest}
            spike = spike._replace(squares=found.squares, weights=found.weights, details=details)
            notes["shares"] = list(map(rounded, shares.tolist()))
            notes["micro_batches"], notes["sample_dim"] = (
                len(launched.passes),
                launched.passes[0].form.sample_dim,
            )
            notes["positions"] = {
                at: _largest_of(shares_by_position)
                for at in largest
                if (shares_by_position := found.positions[at]) is not None
            }
        if measurement.is_spike or (norm and norm.is_outlier()) or (loss and loss.is_outlier(sample_rise)):
            taped = TapedStep(launched.segment, list(self._model.models), measurement.losses)
            size = max((rise.factor for rise in (norm, loss) if rise), default=0)
            path = self._batches.save_spike(taped, measurement.step, size, notes)
            spike = spike._replace(record=record._replace(batch=path))
        return spike

    def _sample_rise(self, shares: Floats, *, is_ordinary: bool) -> float | None:
        """How far one sample dominates: the largest over the median share, relative to recent steps' second highest."""
        lead = float(shares.max() / (median_low(shares.tolist()) or math.nan))
        if is_ordinary and math.isfinite(lead):
            self._leads.append(lead)
        return rounded(lead / sorted(self._leads)[-2]) if len(self._leads) >= LEAST_HISTORY else None


def _norms_of(measurement: events.Measurement) -> dict[str, float]:
    return dict(
        zip(measurement.figures.layout.names, measurement.figures.table.norms(2).tolist(), strict=True)
    )


def _span_of(shares: Floats | None) -> Span | None:
    """The shortest range of positions with 3/4 of a sample's gradient, or None if it covers over half of them."""
    if shares is None or not np.isfinite(shares).all():
        return None
    sums = np.concatenate([[0], np.maximum(shares, 0).cumsum()])
    ends = np.searchsorted(sums, sums[:-1] + _SPAN_SHARE * sums[-1])
    lengths = np.where(ends < len(sums), ends - np.arange(len(shares)), len(sums))
    first = int(lengths.argmin())
    if 2 * lengths[first] > np.count_nonzero(shares):
        return None
    return Span(first, int(ends[first]) - 1, rounded((sums[ends[first]] - sums[first]) / sums[-1]) or 0)


def _largest_of(shares: Floats) -> list[tuple[int, float | None]]:
    """The positions with the largest shares of a sample's gradient."""
    order = np.argsort(-shares)[:_LISTED_POSITIONS].tolist()
    return [(at, rounded(shares[at])) for at in order if shares[at] > 0]


def _hash_of(launched: _Launched, sample: int) -> int | None:
    """The hash of a sample's first input, without padding. None if the tape has dropped that micro-batch."""
    calls, start = launched.segment.calls, sum(micro_batch.form.samples for micro_batch in launched.passes)
    spans = [*pairwise([0, *backward_ends(calls)])]
    for ((samples, _, dim), _), (first, end) in zip(launched.passes[::-1], spans[::-1], strict=False):
        if (start := start - samples) <= sample:
            inputs = forward_inputs(calls[first:end]).items()
            sample_inputs = {
                name: tensor.select(dim, sample - start)[None]
                for name, tensor in inputs
                if tensor.shape[dim : dim + 1] == (samples,)
            }
            return next((sums[-1] for sums in launch_batch_sums(sample_inputs)().hashes.values()), None)
    return None
