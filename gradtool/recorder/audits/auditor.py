"""Decides which steps are audited, and hands their events to the audits.

They are the first steps, a stretch at each doubling of the step count, and a stretch after a spike or whenever the
step takes a new form: other weights get gradients, other modules are in training mode, or the loop makes other calls.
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

# In updates: the first stretch, each later one, and the start of each in which modules and graphs are looked at.
_FIRST, _STRETCH, _WATCHED = 32, 16, 6
_WATCHED_PASSES = 3  # of each update
_MOST_IDLE_PASSES = 256  # backward passes with no update, after which the stretch ends
_ALLOWANCE, _STEPS_FOR_ONE_MORE = 5, 500  # values of each trait that begin a stretch


class Auditor:
    def __init__(self, model: AuditedModel, report: Callable[[Fault], None], warn: WarnOnce) -> None:
        self.model, self._report, self._warn = model, report, warn
        self._audits = {kind: kind(model) for kind in AUDITS if kind.cause not in model.stack.unaudited}
        self._handlers: dict[str, list[Audit]] = {}  # the audits that are on and have each method
        self._reported: set[str] = set()
        self._begin, self._end, self._due = 0, _FIRST, 2 * _FIRST
        self._traits: defaultdict[int, set[object]] = defaultdict(set)  # the values that each has had
        self._measurement: events.Measurement | None = None
        self._late_batch = launch_checksum(())
        self._reads = 0  # of the gradients, since the last update
        self._is_bad = self._has_run = False

    @property
    def empty_steps(self) -> int:
        """Updates with no gradient, or the backward passes of a loop that has been found never to update."""
        return self.model.updates or self.model.passes * ("no_optimizer" in self._reported)

    @np.errstate(all="ignore")
    def handle(self, event: hooks.Event) -> None:
        if isinstance(event, events.Observed):
            self._on_hook(event.event, event.step)
        elif isinstance(event, events.WillMeasure):
            event.is_needed_now |= self.model.is_audited
            self._late_batch = launch_checksum(() if self.model.is_audited else self.model.inputs())
        elif isinstance(event, events.Measured) and event.measurement.is_late:
            event.measurement.batch, self._is_bad = self._late_batch(), event.measurement.is_bad
            self._measurement = None if self._is_bad else event.measurement  # a new form is seen a step late
        elif isinstance(event, events.Measured):
            measurement = event.measurement
            self.model.step, self._is_bad = measurement.step, measurement.is_bad
            if not self.model.updates:
                self.model.first_step = measurement.step
            measurement.batch = checksum_of(self.model.inputs())
            if not self._is_bad:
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
                if self._is_watched:
                    self._call("on_graph", LossGraph(roots))
                self._call("before_backward")
            case hooks.BackwardFinished():
                model.step, model.passes, model.was_read, self._is_bad = step, model.passes + 1, False, False
                self._call("after_backward", event)
                if model.passes == _MOST_IDLE_PASSES:
                    self._switch(False)
                self._watch_modules(self._is_watched)
            case hooks.GradientsRead(by):
                # torch's clip reads `.grad` too, just before it says that it is one.
                model.was_read = by == "script" or (model.was_read and by != "clip")
                self._reads += 1
                self._call("on_read", event)
            case hooks.Clipping() if not self._is_bad:
                self._call("on_clip", event)
            case hooks.UpdateStarted(optimizer) if model.stack.owns_update:
                self._before_update(optimizer)  # by the time that its optimizer runs, the gradients are gone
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

    def _is_own(self, optimizer: Optimizer) -> bool:
        """A `Recorder` knows of none that holds only other tensors than its model's."""
        return optimizer in self.model.optimizers or not self.model.optimizers

    def _before_update(self, optimizer: Optimizer) -> None:
        if self._is_own(optimizer) and not (self._is_bad or self._has_run):
            self._has_run = True
            if self._measurement:
                self._note_form(self._measurement)
            self._call("before_update", Update(optimizer, self.model.stack))

    def _after_update(self, optimizer: Optimizer) -> None:
        model, has_run, self._has_run = self.model, self._has_run, False
        self._call("after_update", optimizer, has_run)
        if self._is_own(optimizer):
            model.updates, model.passes, self._reads, self._measurement = model.updates + 1, 0, 0, None
            if model.updates == self._due:
                self._due *= 2
                self._begin_stretch()
            self._switch(model.updates < self._end)
            self._watch_modules(self._is_watched)

    def _note_form(self, measurement: events.Measurement) -> None:
        """Each trait has its own allowance, so that one which varies all the time does not use up the others'."""
        model, stack, rows = self.model, self.model.stack, measurement.figures.table.rows
        traits = (
            measurement.is_spike and measurement.step,
            hash(measurement.figures.layout.names),
            np.count_nonzero(rows[:, ZEROS] == rows[:, NUMEL]),
            sum([weight.requires_grad for weight in stack.weights.values()]),
            sum([module.training for _, module in stack.modules]),
            len(process_hooks().tape.segment.calls),
            self._reads,
        )
        allowance = _ALLOWANCE + model.updates // _STEPS_FOR_ONE_MORE
        for kind, trait in enumerate(traits):
            if trait not in (seen := self._traits[kind]) and len(seen) < allowance:
                seen.add(trait)
                if model.updates >= self._begin + _WATCHED:
                    self._begin_stretch()

    def _begin_stretch(self) -> None:
        self._begin, self._end = self.model.updates, max(self._end, self.model.updates + _STRETCH)
        self._switch(True)

    def _switch(self, is_audited: bool) -> None:
        if is_audited != self.model.is_audited:
            if not is_audited:
                self._call("after_stretch")
            self.model.is_audited, self._handlers = is_audited, {}
            self._audits |= {kind: kind(self.model) for kind in self._audits if not kind.is_kept}

    @property
    def _is_watched(self) -> bool:
        is_early = self.model.updates < self._begin + _WATCHED and self.model.passes < _WATCHED_PASSES
        return is_early and self.model.is_audited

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
            is_over = True  # as it is if it fails
            with self._warn.on_errors():
                if report := getattr(audit, method)(*args):
                    self._tell(audit.cause, report)
                is_over = bool(report and report.is_certain)
            if is_over:
                self._handlers = {}
                self._audits.pop(type(audit), None)

    def _tell(self, cause: str, report: Report) -> None:
        if report.is_certain or cause not in self._reported:
            self._reported.add(cause)
            line = report.site.line
            step = self.model.step if report.step is None else report.step
            words = report.headline, report.detail, report.advice
            self._report(
                Fault(cause, step, report.is_certain, *words, tuple(report.tensors), line and code_at(line))
            )
