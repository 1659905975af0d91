"""Takes each step's fingerprints for `gradtool compare`, and attaches them to the measurement."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradtool.recorder import events
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.fingerprints.batch import BatchSums, launch_batch_sums, merge_batch_sums
from gradtool.recorder.fingerprints.outputs import OutputSums, merge_output_sums, output_sums
from gradtool.recorder.fingerprints.step import StepSums
from gradtool.recorder.fingerprints.weights import WeightSampler, local_weights
from gradtool.recorder.hooks import events as hooks
from gradtool.recorder.machine import RecordCalled
from gradtool.recorder.process import process_hooks
from gradtool.recorder.trace.calls import forward_inputs, last_pass
from gradtool.signals import Floats


class FingerprintListener:
    def __init__(self, model: AuditedModel) -> None:
        self._model, self._stack = model, model.stack
        self._earlier_passes = BatchSums()
        # Read later, since a GPU may still be copying it.
        self._last_pass: Callable[[], BatchSums] = BatchSums
        self._outputs: dict[str, OutputSums] = {}
        self._sampler: WeightSampler | None = None
        self._entries: Floats | None = None  # the sampled weight entries at the last measurement
        self._late: Callable[[], StepSums] | None = None
        self._read_by_hand: events.Measurement | None = None
        self._has_begun = False
        self._is_smooth = True  # true of all this step's backward passes so far

    def handle(self, event: hooks.Event) -> None:
        match event:
            case events.Observed(hooks.BackwardFinished()):
                self._after_pass()
            case events.WillMeasure(is_needed_now=False):
                self._late = self._launch()
            case events.Measured(measurement, _, is_on_every_rank):
                read, self._late = self._late or self._launch(), None
                measurement.sums = read()
                may_edit = self._model.is_audited and not (is_on_every_rank or self._stack.moves_gradients)
                self._read_by_hand = measurement if may_edit else None
            case events.AllRanksWillRead() if self._read_by_hand:
                self._note_edits(self._read_by_hand)
            case events.Committed(measurement) if self._sampler and not measurement.turn:
                self._sampler.earlier, self._has_begun = self._entries, True
            case events.Observed(hooks.UpdateFinished() | RecordCalled()) | events.GradientsDiscarded():
                self._earlier_passes, self._last_pass = BatchSums(), BatchSums
                self._outputs, self._read_by_hand, self._is_smooth = {}, None, True
                process_hooks().outputs.switch(self, self._model.is_audited)
            case events.Observed(hooks.TrainingEnded()):
                process_hooks().outputs.switch(self, False)

    def _after_pass(self) -> None:
        process = process_hooks()
        self._earlier_passes = merge_batch_sums([self._earlier_passes, self._last_pass()])
        self._last_pass = launch_batch_sums(forward_inputs(last_pass(process.tape.segment.calls)))
        self._is_smooth &= process.outputs.is_smooth
        if process.outputs.calls:
            self._outputs = merge_output_sums(
                [self._outputs, output_sums(process.outputs.calls, self._stack.modules)]
            )
        process.outputs.switch(self, self._model.is_audited)

    def _launch(self) -> Callable[[], StepSums]:
        stack, earlier, last, outputs = self._stack, self._earlier_passes, self._last_pass, self._outputs
        # Of replicated weights, only the first rank's are sampled.
        is_sampled = (stack.is_sharded or stack.rank_group.is_first) and not stack.updates_in_backward
        parts = local_weights(stack, with_frozen=False) if is_sampled else {}
        if not (self._sampler and self._sampler.fits(parts)):
            self._sampler = WeightSampler(stack, parts)
        sampler, read_entries, start = self._sampler, self._sampler.launch(parts), None
        if parts and not self._has_begun:
            parts = local_weights(stack, with_frozen=True)
            start = WeightSampler(stack, parts).exact_sums(parts)
        has_weights, smooth = bool(parts), self._is_smooth and bool(outputs)

        def read() -> StepSums:
            self._entries = read_entries()
            weights = sampler.sums(self._entries) if has_weights else None
            return StepSums(merge_batch_sums([earlier, last()]), outputs, smooth, weights, start)

        return read

    def _note_edits(self, measurement: events.Measurement) -> None:
        """Measures the gradients again, in case the script has all-reduced or scaled them by hand."""
        self._read_by_hand = None
        if measurement.sums and (gradients := self._stack.gradients()):
            figures = self._stack.measure(gradients)
            if not np.array_equal(figures.table.rows, measurement.figures.table.rows, equal_nan=True):
                norms = figures.table.norms(2)
                measurement.sums.edited = dict(zip(figures.layout.names, norms.tolist(), strict=True))
