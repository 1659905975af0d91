"""Chooses the steps to audit, and passes their events to the audits.

A run of consecutive audited steps is a window. The first covers the start of the run. Another begins at each doubling
of the update count, after a spike, and when the step changes: other weights get gradients, other modules are in
training mode, or the loop makes other calls.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from gradtool.engines.summary_table import NUMEL, ZEROS
from gradtool.recorder import events
from gradtool.recorder.audits import AUDITS
from gradtool.recorder.audits.audit import Audit, Report, Update
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.audits.samples import checksum_of, launch_checksum
from gradtool.recorder.hooks import events as hooks
from gradtool.recorder.process import process_hooks
from gradtool.recorder.trace.graph import LossGraph
from gradtool.recorder.trace.trace import code_at
from gradtool.recorder.warn_once import WarnOnce
from gradtool.runs.faults import Fault

_FIRST_WINDOW, _LATER_WINDOW = 32, 16  # updates in the first window, and in each later one
# Modules and autograd graphs are inspected only in a window's first updates, and in their first backward passes.
_INSPECTED_UPDATES, _INSPECTED_PASSES = 6, 3
_MAX_PASSES_WITHOUT_UPDATE = 256  # then the window ends
_WINDOWS_PER_TRAIT, _UPDATES_PER_EXTRA_WINDOW = 5, 500


class Auditor:
    def __init__(self, model: AuditedModel, report: Callable[[Fault], None], warn: WarnOnce) -> None:
        self.model, self._report, self._warn = model, report, warn
        self._audits = {kind: kind(model) for kind in AUDITS if kind.cause not in model.stack.unaudited}
        self._handlers: dict[str, list[Audit]] = {}  # by method name, the active audits that define it
        self._reported: set[str] = set()
        self._window_start, self._window_end, self._next_doubling = 0, _FIRST_WINDOW, 2 * _FIRST_WINDOW
        self._traits: defaultdict[int, set[object]] = defaultdict(set)  # the values seen so far, by trait
        self._measurement: events.Measurement | None = None
        self._late_checksum = launch_checksum(())
        self._gradient_reads = 0  # since the last update
        self._is_nonfinite = self._has_run = False

    @property
    def empty_steps(self) -> int:
        """The steps of a run with no measured gradients: its updates, or its backward passes if it never updates."""
        return self.model.updates or self.model.passes * ("no_optimizer" in self._reported)

    @np.errstate(all="ignore")
    def handle(self, event: hooks.Event) -> None:
        if isinstance(event, events.Observed):
            self._on_hook(event.event, event.step)
        elif isinstance(event, events.WillMeasure):
            event.is_needed_now |= self.model.is_audited
            self._late_checksum = launch_checksum(() if self.model.is_audited else self.model.inputs())
        elif isinstance(event, events.Measured) and event.measurement.is_late:
            event.measurement.batch, self._is_nonfinite = self._late_checksum(), event.measurement.is_bad
            # A change of the step is seen one step late.
            self._measurement = None if self._is_nonfinite else event.measurement
        elif isinstance(event, events.Measured):
            measurement = event.measurement
            self.model.step, self._is_nonfinite = measurement.step, measurement.is_bad
            if not self.model.updates:
                self.model.first_step = measurement.step
            measurement.batch = checksum_of(self.model.inputs())
            if not self._is_nonfinite:
                self._measurement = measurement
                self._call("on_measurement", measurement)

    def _on_hook(self, event: hooks.Event, step: int) -> None:
        model = self.model
        match event:
            case hooks.BatchLoaded(iterator, batch):
                model.loaders.on_batch(iterator, batch)
            case hooks.BackwardStarted(roots):
                model.step = step
                self._watch_modules(False)
                model.loaders.on_backward()
                if self._is_inspected:
                    self._call("on_graph", LossGraph(roots))
                self._call("before_backward")
            case hooks.BackwardFinished():
                model.step, model.passes = step, model.passes + 1
                model.script_read_gradients = self._is_nonfinite = False
                self._call("after_backward", event)
                if model.passes == _MAX_PASSES_WITHOUT_UPDATE:
                    self._set_audited(False)
                self._watch_modules(self._is_inspected)
            case hooks.GradientsRead(by):
                # torch's clip reads `.grad` just before its own event, which must not count as the script's read.
                model.script_read_gradients = by == "script" or (model.script_read_gradients and by != "clip")
                self._gradient_reads += 1
                self._call("on_read", event)
            case hooks.Clipping() if not self._is_nonfinite:
                self._call("on_clip", event)
            case hooks.UpdateStarted(optimizer) if model.stack.owns_update:
                self._before_update(optimizer)  # the framework frees the gradients before its optimizer runs
            case hooks.OptimizerRuns(optimizer) if not model.stack.owns_update:
                self._before_update(optimizer)
            case hooks.UpdateFinished(optimizer):
                self._after_update(optimizer)
            case hooks.SchedulerStepped(scheduler):
                self._call("on_scheduler", scheduler)
            case hooks.ProcessGroupEnding():
                self._call("at_end", False)
            case hooks.TrainingEnded(error, is_cut_short=is_cut_short):
                self._watch_modules(False)
                self._call("at_end", not (error or is_cut_short))

    def _trains_model(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer trains this model. If none is known to, as with master weights, any counts."""
        return optimizer in self.model.optimizers or not self.model.optimizers

    def _before_update(self, optimizer: Optimizer) -> None:
        if self._trains_model(optimizer) and not (self._is_nonfinite or self._has_run):
            self._has_run = True
            if self._measurement:
                self._start_window_if_changed(self._measurement)
            self._call("before_update", Update(optimizer, self.model.stack))

    def _after_update(self, optimizer: Optimizer) -> None:
        model, has_run, self._has_run = self.model, self._has_run, False
        self._call("after_update", optimizer, has_run)
        if self._trains_model(optimizer):
            model.updates += 1
            model.passes, self._gradient_reads, self._measurement = 0, 0, None
            if model.updates == self._next_doubling:
                self._next_doubling *= 2
                self._start_window()
            self._set_audited(model.updates < self._window_end)
            self._watch_modules(self._is_inspected)

    def _start_window_if_changed(self, measurement: events.Measurement) -> None:
        """Starts auditing again at a spike, or if the step has changed. Each kind of change has its own budget."""
        model, stack, rows = self.model, self.model.stack, measurement.figures.table.rows
        traits = (
            measurement.is_spike and measurement.step,
            hash(measurement.figures.layout.names),
            np.count_nonzero(rows[:, ZEROS] == rows[:, NUMEL]),
            sum([weight.requires_grad for weight in stack.weights.values()]),
            sum([module.training for _, module in stack.modules]),
            len(process_hooks().tape.segment.calls),
            self._gradient_reads,
        )
        allowance = _WINDOWS_PER_TRAIT + model.updates // _UPDATES_PER_EXTRA_WINDOW
        for kind, trait in enumerate(traits):
            if trait not in (seen := self._traits[kind]) and len(seen) < allowance:
                seen.add(trait)
                if model.updates >= self._window_start + _INSPECTED_UPDATES:
                    self._start_window()

    def _start_window(self) -> None:
        self._window_start = self.model.updates
        self._window_end = max(self._window_end, self._window_start + _LATER_WINDOW)
        self._set_audited(True)

    def _set_audited(self, is_audited: bool) -> None:
        if is_audited != self.model.is_audited:
            if not is_audited:
                self._call("after_window")
            self.model.is_audited, self._handlers = is_audited, {}
            self._audits |= {kind: kind(self.model) for kind in self._audits if not kind.keeps_state}

    @property
    def _is_inspected(self) -> bool:
        model = self.model
        is_early = model.updates < self._window_start + _INSPECTED_UPDATES
        return is_early and model.passes < _INSPECTED_PASSES and model.is_audited

    def _watch_modules(self, is_on: bool) -> None:
        process_hooks().steps.calls.switch_watcher(self._after_module, is_on)

    def _after_module(self, module: nn.Module, args: Any, result: Any) -> None:
        self._call("after_module", module, args, result)

    def _call(self, method: str, *args: Any) -> None:
        if method not in self._handlers:
            self._handlers[method] = [
                audit
                for kind, audit in self._audits.items()
                if method in vars(kind) and (self.model.is_audited or method in kind.at_every_step)
            ]
        for audit in self._handlers[method]:
            is_over = True  # an audit that raises is switched off too
            with self._warn.on_errors():
                if report := getattr(audit, method)(*args):
                    self._emit(audit.cause, report)
                is_over = bool(report and report.is_certain)
            if is_over:
                self._handlers = {}
                self._audits.pop(type(audit), None)

    def _emit(self, cause: str, report: Report) -> None:
        if report.is_certain or cause not in self._reported:
            self._reported.add(cause)
            step = self.model.step if report.step is None else report.step
            text = report.headline, report.detail, report.advice
            code = report.site.line and code_at(report.site.line)
            self._report(Fault(cause, step, report.is_certain, *text, tuple(report.tensors), code))
