"""Detects an update that leaves a weight, a buffer or the optimizer's state nonfinite."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradtool.engines.base import Request
from gradtool.engines.summary_table import NAN, NEGINF, NUMEL, ZEROS
from gradtool.errors import NonfiniteError
from gradtool.recorder import events
from gradtool.recorder.backup import Backup
from gradtool.recorder.hooks import events as hooks
from gradtool.recorder.hooks.frames import Site, site_of_caller
from gradtool.recorder.incidents import IncidentReporter
from gradtool.recorder.process import process_hooks
from gradtool.recorder.settings import Settings
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.trace.calls import Call, Segment
from gradtool.recorder.trace.operands import (
    count_nonfinite,
    has_float_values,
    is_freed,
    operand_of,
    real_entries,
)
from gradtool.recorder.trace.origins import origin_within_update
from gradtool.recorder.trace.taped_step import TapedStep
from gradtool.recorder.trace.trace import lines_of
from gradtool.report.origin import headline
from gradtool.runs.incidents import BAD_STATE, BAD_UPDATE, Incident, Origin
from gradtool.training import live
from gradtool.training.summaries import launch_summaries

# After the first 3 updates, each checks up to 1/16 of the weights, or all of a small model. The next loss shows most
# of what that misses.
_FULL_CHECKS, _MOST_PARTS, _PART_ELEMENTS = 3, 16, 1 << 18
_TENSOR_COST = 1 << 12  # checking a tensor at all costs as much as this many elements
_MOMENTS_EVERY = 200
_SECOND_MOMENT_KEYS = ("exp_avg_sq", "square_avg", "sum")


class _Update(NamedTuple):
    measurement: events.Measurement
    optimizer: weakref.ref[Optimizer]
    site: Site
    checked: Collection[str]


def _launch_check(tensors: Mapping[str, Tensor]) -> Callable[[], list[str]]:
    """Launches a search for the names of nonfinite tensors. A -inf outside a weight is assumed to be a mask."""
    names = [name for name, tensor in tensors.items() if has_float_values(tensor) and not is_freed(tensor)]
    if not names:
        return list
    table = launch_summaries([tensors[name] for name in names], Request(()))

    def result() -> list[str]:
        rows = table().rows
        suspects = np.flatnonzero(rows[:, NAN:ZEROS].any(axis=1))
        return [
            names[at] for at in suspects if rows[at, NAN:NEGINF].any() or tensors[names[at]].requires_grad
        ]

    return result


def _nonfinite_names(tensors: Mapping[str, Tensor]) -> list[str]:
    return _launch_check(tensors)()


class UpdateCheck:
    """Checks after each update. It ignores tensors that were nonfinite from the start, such as an observer's bounds."""

    def __init__(
        self,
        stack: PlainStack,
        models: Sequence[nn.Module],
        settings: Settings,
        reporter: IncidentReporter,
        backup: Backup | None,
    ) -> None:
        self._stack, self._models, self._settings = stack, models, settings
        self._reporter, self._backup = reporter, backup
        self._known_nonfinite: set[str] | None = None
        self._reported: set[str] = set()
        self._last: _Update | None = None  # the last update, if it passed and no bad step has come since
        self._bad_update: Incident | None = None  # the update that made the weights nonfinite
        self._unread: Callable[[bool], bool] | None = None  # the last check, while it is queued on a GPU
        self._updates = 0
        self.has_nonfinite_weights = False

    def handle(self, event: hooks.Event) -> None:
        match event:
            case events.Observed(
                hooks.BackwardStarted() | hooks.ProcessGroupEnding() | hooks.TrainingEnded()
            ):
                self._read_check()
            case events.WillMeasure():
                event.is_needed_now |= self._updates % _MOMENTS_EVERY == 0 or self.has_nonfinite_weights
            case events.Committed(measurement) if (
                measurement.is_late and self._last and self._last.measurement is measurement
            ):
                if measurement.is_bad:  # then the gradients are to blame, not the update
                    self._last = self._unread = None
            case events.Committed(measurement):
                self._read_check()
                if self._known_nonfinite is None:
                    spoiled = _nonfinite_names({**self._stack.values(), **self._stack.buffers()})
                    self._known_nonfinite = {name for name in spoiled if ".running_" not in f".{name}"}
                if not measurement.is_bad:
                    if self.has_nonfinite_weights:
                        self._forget_restored_weights(self._known_nonfinite)
                    self.has_nonfinite_weights, self._reporter.harmless_buffers = False, self._known_nonfinite
                elif not self.check_last_update():
                    self._last = None
            case events.Updated(optimizer, commit):
                try:
                    self._read_check()
                    self._last = None
                    if commit and not commit.measurement.is_bad:
                        self._check(commit.measurement, optimizer)
                    elif commit:
                        self.note_nonfinite_weights()
                finally:
                    if self._backup:
                        self._backup.drop_update()

    def note_nonfinite_weights(self) -> bool:
        """Marks the weights that are now nonfinite as explained, so none is reported again. Returns whether any is."""
        if not self.has_nonfinite_weights and (names := self._newly_nonfinite(self._stack.values())):
            self._known_nonfinite, self.has_nonfinite_weights = {*(self._known_nonfinite or ()), *names}, True
        return self.has_nonfinite_weights

    def _forget_restored_weights(self, known: set[str]) -> None:
        """Forgets the weights that are finite again, since a script may reload a checkpoint after a NaN."""
        known -= self._stack.weights.keys() - set(_nonfinite_names(self._stack.values()))
        if (incident := self._bad_update) and incident.origin and incident.origin.name not in known:
            self._reporter.amend(replace(incident, action="undone"))
        self._bad_update = None

    def check_last_update(self) -> bool:
        """Checks all weights, and reports the last update if it caused this bad step. Returns whether it did.

        A weight that was checked and finite after that update must have another cause.
        """
        if self._read_check():
            return True
        last, names = self._last, self._newly_nonfinite(self._stack.values()) if self._last else []
        if not last or not names or any(name in last.checked for name in names):
            return False
        self._report_update(last, names, has_its_gradient=False)
        return True

    def _newly_nonfinite(self, tensors: Mapping[str, Tensor]) -> list[str]:
        return [name for name in _nonfinite_names(tensors) if name not in (self._known_nonfinite or ())]

    def _check(self, measurement: events.Measurement, optimizer: Optimizer) -> None:
        self._updates += 1
        weights = self._stack.weights
        is_full = measurement.is_spike or self._backup is not None or self._updates <= _FULL_CHECKS
        checked = self._stack.values(None if is_full else self._names_to_check(measurement))
        self._last = update = _Update(measurement, weakref.ref(optimizer), site_of_caller(), checked.keys())
        buffers = {} if "buffer" in self._reported else self._stack.buffers()
        found = _launch_check({**checked, **buffers})
        self._unread = partial(self._report_check, update, found, buffers, process_hooks().tape.segment)
        # A model small enough to be checked whole does not keep a GPU busy, so waiting costs nothing.
        if is_full or len(checked) == len(measurement.figures.layout.names) or not self._stack.is_queued:
            self._read_check(is_late=False)
        if self._last is None:
            return
        if "moments" not in self._reported and (measurement.is_spike or self._updates % _MOMENTS_EVERY == 1):
            moments = {
                f"{key} of {name}": value
                for name, weight in weights.items()
                for key, value in optimizer.state.get(weight, {}).items()
                if isinstance(value, Tensor) and value.shape == weight.shape
            }
            self._report_state(
                measurement, "moments", moments, self._newly_nonfinite(moments), process_hooks().tape.segment
            )
        if self._backup:
            self._backup.save_buffers()

    def _read_check(self, *, is_late: bool = True) -> bool:
        """Reads the queued check, and returns whether it reported the update.

        It is read at the next backward pass, when the GPU has work queued.
        """
        if self._last and self._last.measurement.is_pending:
            return False
        unread, self._unread = self._unread, None
        return bool(unread and unread(is_late))

    def _report_check(
        self,
        update: _Update,
        found: Callable[[], list[str]],
        buffers: Mapping[str, Tensor],
        segment: Segment,
        is_late: bool,
    ) -> bool:
        names = [name for name in found() if name not in (self._known_nonfinite or ())]
        is_new = not self.has_nonfinite_weights and any(name in update.checked for name in names)
        if is_new and (weights := self._newly_nonfinite(self._stack.values())):
            self._report_update(update, weights, has_its_gradient=not is_late)
            return True
        self._report_state(
            update.measurement, "buffer", buffers, [name for name in names if name in buffers], segment
        )
        return False

    def _names_to_check(self, measurement: events.Measurement) -> Sequence[str]:
        """The weights to check now: every nth of those with gradients, from an offset that rotates with each update."""
        names = measurement.figures.layout.names
        parts = min(
            _MOST_PARTS, (measurement.figures.total.numel + _TENSOR_COST * len(names)) // _PART_ELEMENTS + 1
        )
        return names[self._updates % parts :: parts]

    def _report_update(self, update: _Update, names: list[str], *, has_its_gradient: bool) -> None:
        """Reports an update that made these weights nonfinite, and undoes it if there is a backup."""
        optimizer, action = update.optimizer(), self._settings.on_nonfinite
        is_in_budget = self._reporter.budget.take(BAD_UPDATE)
        origin = self._origin(update, names, has_its_gradient=has_its_gradient) if is_in_budget else None
        self._last = None
        if not (has_its_gradient and optimizer and self._backup and self._backup.restore_update(optimizer)):
            action = {"skip": "warn", "stop": "spoiled"}.get(action, action)
            self.note_nonfinite_weights()
        incident = Incident(BAD_UPDATE, update.measurement.step, origin, action=action)
        has_reported = self._reporter.report(incident, (BAD_UPDATE, incident.step))
        self._bad_update = incident if has_reported and self.has_nonfinite_weights else None
        if self._settings.on_nonfinite == "stop":
            raise stop_error(incident)

    def _origin(self, update: _Update, names: list[str], *, has_its_gradient: bool) -> Origin:
        """Finds why the update made the first of these weights nonfinite."""
        name, optimizer, figures = names[0], update.optimizer(), update.measurement.figures
        weight = self._stack.weights[name]
        groups = optimizer.param_groups if optimizer else []
        group = next(
            (candidate for candidate in groups if any(held is weight for held in candidate["params"])), {}
        )
        row = figures.table.rows[figures.layout.names.index(name)] if name in figures.layout.names else None
        was_zero = row is not None and row[ZEROS] == row[NUMEL] > 0 and not self._stack.is_sharded
        gradient = torch.zeros_like(weight) if was_zero else weight.grad if has_its_gradient else None
        lines, within = lines_of(update.site), None
        # Only a custom optimizer has a line of the user's to trace.
        is_custom = not type(optimizer).__module__.startswith("torch.")
        may_run = not (self._reporter.obstacle or self._stack.is_sharded)
        if optimizer and group and is_custom and gradient is not None and may_run:
            within = origin_within_update(optimizer, group, weight, gradient, update.site)
        if within:
            lines = {key: getattr(within, key) for key in lines}
        cause = _cause_of_update(weight, group, optimizer.state.get(weight, {}) if optimizer else {})
        if has_its_gradient and count_nonfinite(weight.grad) and not within:
            cause = "edited"
        elif was_zero and (within or cause is None):
            cause = "zero_gradient"
        origin = _origin_in("optimizer", name, self._stack.values([name])[name], len(names), cause)
        return replace(origin, op=f"{type(optimizer).__name__}.step" if group else None, **lines)

    def _report_state(
        self,
        measurement: events.Measurement,
        cause: str,
        tensors: Mapping[str, Tensor],
        names: list[str],
        segment: Segment,
    ) -> None:
        """Reports nonfinite buffers or optimizer state, once for each of the two."""
        if not names:
            return
        self._reported.add(cause)
        taped = TapedStep(segment, self._models, measurement.losses)
        origin = _origin_in(
            "weights" if cause == "buffer" else "optimizer", names[0], tensors[names[0]], len(names), cause
        )
        culprit = None
        if cause == "buffer" and (huge := _huge_input(taped)):
            culprit, values = huge
            sample = int(values.abs().reshape(len(values), -1).amax(1).argmax())
            origin = replace(origin, inputs=(*origin.inputs, operand_of(values)), samples=(sample,))
        batch = self._reporter.batches.save_nonfinite(taped, measurement.step, culprit)
        self._reporter.report(Incident(BAD_STATE, measurement.step, origin, self._reporter.rank, batch=batch))


def stop_error(incident: Incident) -> NonfiniteError:
    what = headline(incident.origin) if incident.origin else f"NaN or Inf in the {incident.kind}"
    return NonfiniteError(f"step {incident.step}: {what}")


def _origin_in(phase: str, name: str, tensor: Tensor, count: int, cause: str | None) -> Origin:
    module, value = name.rpartition(" ")[2].rpartition(".")[0], count_nonfinite(tensor).value
    return Origin(
        phase=phase,
        module=module,
        name=name,
        value=value,
        inputs=(operand_of(tensor),),
        count=count,
        cause=cause,
    )


def _huge_input(taped: TapedStep) -> tuple[Call, Tensor] | None:
    """The largest input and its call, if it is NaN or large enough to overflow batch norm's running variance."""
    inputs = [
        (call, live.local(tensor)) for _, call, tensor in taped.inputs() if call.is_training is not False
    ]
    huge = [
        (call, values)
        for call, values in inputs
        if values.is_floating_point()
        and values.ndim
        and not (values.abs() < torch.finfo(values.dtype).max ** 0.4).all()
    ]
    return max(huge, key=lambda pair: float(pair[1].abs().max().nan_to_num(math.inf)), default=None)


def _cause_of_update(weight: Tensor, group: Mapping[str, Any], state: Mapping[str, Any]) -> str | None:
    """ "rate", "state" or "epsilon", if the learning rate, the optimizer's state or fp16's lost epsilon is to blame."""
    epsilon, rate = group.get("eps"), group.get("lr")
    if rate is not None and not math.isfinite(rate):
        return "rate"
    moments = {key: value for key, value in state.items() if has_float_values(value)}
    if any(
        count_nonfinite(value) or (key in _SECOND_MOMENT_KEYS and (real_entries(value) < 0).any())
        for key, value in moments.items()
    ):
        return "state"
    is_lost = isinstance(epsilon, float) and epsilon > 0 and not torch.tensor(epsilon, dtype=weight.dtype)
    return "epsilon" if is_lost and weight.dtype == torch.float16 else None
