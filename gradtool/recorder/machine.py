"""The StepMachine follows one model through each step, measures its gradients, and sends events to its listeners.

    IDLE --backward--> ACCUMULATING --first read--> MEASURED --update starts--> COMMITTED --> UPDATING --> IDLE

The gradients are measured when anything first reads them, which is before any clipping. Another backward pass leads
from MEASURED back to ACCUMULATING. Clearing the gradients without an update leads to IDLE. When several optimizers
update in turn, as in a GAN, their updates make one step. `Recorder.record` goes straight to COMMITTED, and in that
manual mode nothing else is measured.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, partial
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer

from gradtool.recorder import events
from gradtool.recorder.hooks import events as hooks
from gradtool.recorder.late_figures import LateFigures, LateReader
from gradtool.recorder.ranks import PostedValues, RankSync, Shard, StepReport, Timeouts
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.stage_names import RankChecksums, rank_checksums
from gradtool.recorder.step_count import StepCount
from gradtool.recorder.trace.operands import real_entries
from gradtool.recorder.warn_once import WarnOnce
from gradtool.training import live
from gradtool.training.gradient_stats import GradientStats, layout_of
from gradtool.training.gradients import with_loss_scale
from gradtool.training.loss_scale import scale_of
from gradtool.training.modules import weights_of

# A late measurement is read back at these events. By then the GPU has the update queued, so waiting does not idle it.
_READ_BACK_EVENTS = (
    hooks.ForwardStarted,
    hooks.NonfiniteLossRead,
    hooks.ProcessGroupEnding,
    hooks.TrainingEnded,
)


# A late measurement, and the functions that read back its statistics and its loss.
_Pending = tuple[events.Measurement, Callable[[], LateFigures], Callable[[], float | None]]


class State(Enum):
    IDLE = auto()
    ACCUMULATING = auto()
    MEASURED = auto()
    COMMITTED = auto()
    UPDATING = auto()


@dataclass(frozen=True)
class RecordCalled(hooks.Event):
    """The loop has called `Recorder.record`."""

    step: int
    loss: float | None
    lr: float | None
    scaler: Any


class StepMachine:
    def __init__(
        self,
        stack: PlainStack,
        ranks: RankSync,
        listeners: Iterable[hooks.Listener],
        warn: WarnOnce,
        count: StepCount,
        optimizers: Iterable[Optimizer] | None,
    ) -> None:
        """With `optimizers=None` the machine is in manual mode, and measures only when `record` is called."""
        self.stack, self.count, self.listeners = stack, count, list(listeners)
        self.optimizers: WeakSet[Optimizer] = WeakSet(optimizers or ())
        self.state, self.steps = State.IDLE, 0  # `steps` counts those that have ended
        self.has_other_models = False  # their backward passes must be told from this model's
        self._ranks, self._warn, self._is_manual = ranks, warn, optimizers is None
        self._measurement: events.Measurement | None = None
        self._commit: events.Committed | None = None
        self._last_commit: events.Committed | None = None  # a second optimizer may use the same gradients
        self._losses: list[Tensor] = []  # since the last update
        self._autograd_losses: list[Tensor] | None = None  # passed to `autograd.grad` since the last backward
        self._scaler: Any = None
        self._stamps: dict[int, Hashable] | None = None  # the gradients' versions before the backward passes
        # Ids of those that have used the current gradients; None if there are no gradients.
        self._stepped_optimizers: set[int] | None = None
        self._updated_weights: set[int] = set()  # ids, in this step
        # Optimizer updates, backward passes and commits in this step.
        self._turn = self._passes = self._commits = 0
        self._was_read = self._has_committed = self._lacks_backward = False
        self._waits_for_update = False  # to measure assigned gradients, instead of at their clip
        self._late_reader = LateReader()
        self._figures: GradientStats | None = None  # of the latest measurement
        self._pending: _Pending | None = None
        self._held_events: list[hooks.Event] = []  # sent once the pending measurement is read back

    @property
    def next_step(self) -> int:
        return self.count.step + bool(self._turn)

    def handle(self, event: hooks.Event) -> None:
        if self._pending and isinstance(event, _READ_BACK_EVENTS):
            self._read_late()
        match event:
            case hooks.BackwardStarted():
                self._before_backward()
            case hooks.BackwardFinished():
                self._after_backward(event)
            case hooks.AutogradGradCalled(losses) if self.state is not State.ACCUMULATING:
                self._on_autograd_grad(losses)
            case hooks.GradientsRead() if self._is_manual:
                self._was_read = True
            case hooks.GradientsRead() if not self.stack.owns_update:
                self._on_read(event)
            case hooks.Clipping(weights) if self.state is State.IDLE and not self._is_manual:
                self._before_clip(weights)
            case RecordCalled():
                self._on_record(event)
            case hooks.UpdateStarted(optimizer) if not self._is_manual:
                self._before_update(optimizer)
            case hooks.UpdateStarted(optimizer) if self.stack.owns_update and self._trains(optimizer):
                # Cache the gradients for the audits, even if this step is not recorded.
                self.stack.gradients()
            case hooks.OptimizerRuns(optimizer, running) if self._trains(optimizer):
                running = running if self.stack.owns_update else optimizer
                self._emit(events.WeightsWillChange(running, self._commit_for(optimizer)))
            case hooks.UpdateFinished(optimizer):
                self._losses, self._autograd_losses, self._waits_for_update = [], None, False
                if self._trains(optimizer):
                    self._after_update(optimizer)
            case hooks.ProcessGroupEnding():
                self._at_end(Timeouts.brief)
            case hooks.TrainingEnded():
                self._at_end(0)
                self.stack.close()
            case hooks.ForwardStarted() | hooks.NonfiniteLossRead() | hooks.LossSkipped():
                self.count.follow(self.optimizers, self.stack.updates_of)
        self._emit(events.Observed(event, self.count.step))
        if isinstance(event, hooks.UpdateStarted | RecordCalled):
            self.stack.release_gradients()

    def _emit(self, event: hooks.Event) -> None:
        if self._pending and isinstance(event, events.Committed | events.StepEnded):
            self._held_events.append(event)
            return
        if isinstance(event, events.Committed):
            event.post()
        for listener in self.listeners:
            with self._warn.on_errors():
                listener.handle(event)

    def _trains(self, optimizer: Optimizer) -> bool:
        """Whether this optimizer updates the model. In manual mode, optimizers are discovered here."""
        if self._is_manual and optimizer not in self.optimizers:
            held = weights_of([optimizer])
            if any(id(weight) in held for weight in self.stack.weights.values()):
                self.optimizers.add(optimizer)
        return optimizer in self.optimizers

    def _before_backward(self) -> None:
        self._last_commit = None
        if self._is_manual:
            if self.state is not State.ACCUMULATING:
                self._losses, self._commit = [], None
        elif self._measurement and (self.state is State.UPDATING or not self._has_gradients()):
            self._discard()
        if self._stamps is None and (self._turn or self.has_other_models) and not self.stack.owns_update:
            self._stamps = self.stack.stamps()

    def _on_autograd_grad(self, losses: list[Tensor]) -> None:
        """Drops a measurement of assigned gradients that no update has used, since the loop is computing new ones."""
        if self._measurement and not (self._passes or self._is_manual or self.state is State.UPDATING):
            # Gradients that were kept may be parts of a sum, as with per-sample clipping. Only the update sees that.
            self._waits_for_update = not self._measurement.is_bad and self._has_gradients()
            self._discard()
        self._autograd_losses = (
            [*(self._autograd_losses or ()), *losses] if self._waits_for_update else losses
        )

    def _has_gradients(self) -> bool:
        return any(bool(real_entries(gradient).any()) for gradient in self.stack.gradients().values())

    def _discard(self) -> None:
        """Handles gradients cleared without an update: a step only if they are nonfinite, or no optimizer exists."""
        self._read_late()
        if self.state is not State.UPDATING and (
            self._commit or self._commit_measurement(only_if_bad=bool(self.optimizers))
        ):
            self._end_step()
        self.state, self._measurement, self._commit, self._losses = State.IDLE, None, None, []
        if not self.has_other_models:
            self._emit(events.GradientsDiscarded())

    def _after_backward(self, event: hooks.BackwardFinished) -> None:
        self.count.follow(self.optimizers, self.stack.updates_of)
        self.count.look_up_weights()
        self._losses += event.losses
        self._scaler, self._autograd_losses, self._stepped_optimizers = event.scaler, None, set()
        self._passes += 1
        self._was_read = self._lacks_backward = False
        # An early commit means that the gradients are nonfinite already.
        if self._is_manual or self.state is not State.COMMITTED:
            self.state = State.ACCUMULATING

    def _on_read(self, read: hooks.GradientsRead) -> None:
        """Measures the gradients at their first read after a backward pass."""
        if self.state is State.ACCUMULATING:
            before, self._stamps = self._stamps, None
            fresh = (
                set() if before is None else {key for key, _ in self.stack.stamps().items() - before.items()}
            )
            if self.has_other_models and before is not None and not fresh:
                self.state = State.MEASURED if self._measurement else State.IDLE
                return
            if (
                self._turn
                and not self.count.is_given
                and not (fresh & weights_of(self.optimizers).keys()) - self._updated_weights
            ):
                self._end_step()  # no optimizer that has yet to step has new gradients
            self._measure(is_on_every_rank=read.is_on_every_rank)
            if not self._measurement:  # the loop may still copy gradients in, as to master weights
                self._stepped_optimizers, self._lacks_backward = None, True
        elif (
            self.state is State.IDLE
            and read.by == "clip"
            and self._lacks_backward
            and not self._waits_for_update
        ):
            self._measure(is_on_every_rank=True)
        elif self.state is State.MEASURED and read.is_on_every_rank:
            self._emit(events.AllRanksWillRead())
        # Commit a bad step now: the reader may raise, or update the weights by hand. Several ranks must commit
        # together.
        if (
            self.state is State.MEASURED
            and self._ranks.rank_group.world == 1
            and self._measurement
            and self._measurement.is_bad
        ):
            self._commit_measurement()

    def _before_clip(self, weights: Iterable[Tensor]) -> None:
        """Measures gradients that the loop has assigned, as from `torch.autograd.grad`, before they are clipped."""
        are_new = self._autograd_losses is not None or not (self._has_committed or self._passes)
        trained = {key for key, weight in weights_of(self.optimizers).items() if weight.requires_grad}
        # After a clip of only some weights, the loop may still assign the others' gradients.
        if (
            are_new
            and not (self.stack.owns_update or self._waits_for_update)
            and trained.issubset(map(id, weights))
        ):
            self._measure(is_on_every_rank=True)

    def _on_record(self, event: RecordCalled) -> None:
        # If a step is recorded twice, each commit needs its own key in the ranks' store.
        self._commits = self._commits if event.step == self.count.step - 1 else 0
        self.count.step, self._commit, self._last_commit, self._stepped_optimizers = (
            event.step,
            None,
            None,
            set(),
        )
        self._scaler = self._scaler if event.scaler is None else event.scaler
        self._measure(is_on_every_rank=True, record=event)
        if self.state is State.MEASURED:
            self._commit_measurement(lr=event.lr)
        else:
            self._warn(
                "a step was not recorded, since no parameter has a gradient; "
                "call record() after backward() and before zero_grad()"
            )
        self._losses, self._scaler, self._passes = [], None, 0
        self._emit(events.StepEnded())
        self.count.advance()

    def _measure(self, *, is_on_every_rank: bool, record: RecordCalled | None = None) -> None:
        """Measures the gradients, now or late, and goes to MEASURED. Goes to IDLE if there are none."""
        self._read_late()
        self.state, self._measurement = State.IDLE, None
        if self.count.has_moved():
            self.steps += bool(self._turn)
            self._end_turns()
        stack, step = self.stack, self.count.step
        scaler = stack.scaler(self._scaler)
        gradients, scale = with_loss_scale(stack.gradients(), stack.weights, scaler)
        if not gradients:
            return
        has_scaler = scaler.is_enabled() if hasattr(scaler, "is_enabled") else scale not in (None, 1)
        scaler_scale = (scale_of(scaler) or 0.0) if has_scaler else None
        losses = list(self._losses or self._autograd_losses or [])
        copies = [live.host_copy(real_entries(loss)) for loss in losses]

        def read_loss() -> float | None:
            return sum(float(copy().sum()) for copy in copies) / (scaler_scale or 1) if losses else None

        # A scaler syncs with the GPU anyway.
        late = None if has_scaler else self._launch_late(gradients, losses)
        figures = self._figures if late and self._figures else stack.measure(gradients)
        unreduced = stack.unreduced_figures(gradients, figures)
        loss = record.loss if record else None if late else read_loss()
        measurement = events.Measurement(
            step, self._turn, figures, None, unreduced, losses, loss, scale, scaler_scale, self._was_read
        )
        self.state, self._measurement, self._figures = State.MEASURED, measurement, figures
        if late:
            measurement.is_late = measurement.is_pending = True
            self._pending = measurement, late, read_loss
            return
        if stack.is_sharded:
            topic = "shards", step, self._commits, self._passes
            measurement.shards = self._ranks.post(
                topic, Shard(figures, measurement.is_bad), stack.rank_group.ranks
            )
        self._emit(events.Measured(measurement, gradients, is_on_every_rank))

    def _launch_late(
        self, gradients: Mapping[str, Tensor], losses: list[Tensor]
    ) -> Callable[[], LateFigures] | None:
        """Starts a late measurement, if there is one GPU, one optimizer, and the same gradients as last time."""
        last, stack = self._figures, self.stack
        if not (last and live.is_queued(next(iter(gradients.values())).device)) or last.total.nonfinite:
            return None
        if self._is_manual or self.has_other_models or len(self.optimizers) != 1 or stack.moves_gradients:
            return None
        # Other ranks could not know how long to wait for a late report, which may come only after an evaluation.
        if stack.rank_group.world > 1 or layout_of(gradients) != last.layout:
            return None
        trained = {id(weight): weight for weight in map(stack.weights.__getitem__, gradients)}
        self._emit(request := events.WillMeasure(self.count.step, weights=trained))
        weights = list(request.weights.values())
        return (
            None
            if request.is_needed_now
            else self._late_reader.launch(gradients, weights, losses, request.spike_above)
        )

    def _read_late(self) -> None:
        """Reads the pending measurement back from the GPU, and sends the events that were delayed until then."""
        if not self._pending:
            return
        (measurement, read, read_loss), held, self._pending, self._held_events = (
            self._pending,
            self._held_events,
            None,
            [],
        )
        late = read()
        measurement.figures = self._figures = replace(measurement.figures, table=late.table)
        measurement.loss, measurement.is_pending = read_loss(), False
        measurement.earlier_weights = late.weights if measurement.is_bad else {}
        for event in (events.Measured(measurement, late.gradients, True), *held):
            self._emit(event)

    def _commit_measurement(
        self,
        lr: float | None = None,
        *,
        only_if_bad: bool = False,
        timeout: float = Timeouts.brief,
        is_last: bool = False,
    ) -> bool:
        """Makes the measurement final, and posts it to the other ranks. Returns whether it did."""
        measurement, rank_group = self._measurement, self.stack.rank_group
        if measurement is None:
            return False
        self._emit(events.AllRanksWillRead())
        checksums, topic = None, ("step", measurement.step, self._commits)
        if rank_group.world > 1 and not self._has_committed:
            checksums = rank_checksums(self.stack, measurement.figures)
        post = cache(partial(_post_report, self._ranks, topic, measurement, checksums))
        self._commits += 1
        lr = _learning_rate(next(iter(self.optimizers), None)) if lr is None and not self._is_manual else lr
        names = (name for name, weight in self.stack.weights.items() if id(weight) in self._updated_weights)
        commit = events.Committed(
            measurement, lr, post, frozenset(names if self._turn else ()), not self._is_manual, is_last
        )
        if only_if_bad and not commit.result(timeout).is_bad:  # all ranks must count the step, or none
            return False
        self.state, self._commit, self._has_committed = State.COMMITTED, commit, True
        self._emit(commit)
        return True

    def _before_update(self, optimizer: Optimizer) -> None:
        if self.state is State.ACCUMULATING and (optimizer in self.optimizers or not self.stack.owns_update):
            self._on_read(hooks.GradientsRead("update"))
        if optimizer not in self.optimizers or self.state is State.UPDATING:
            return
        has_had_turn = (
            self._turn
            and not self.count.is_given
            and self._updated_weights.issuperset(weights_of([optimizer]))
        )
        is_new = (
            self._stepped_optimizers is None
            or id(optimizer) in self._stepped_optimizers
            or self._autograd_losses is not None
        )
        # An update with no backward pass: the loop assigns its gradients, or replays a CUDA graph.
        # Ignore a checkpoint loader's update on zero gradients, which only creates the optimizer's state.
        if self.state is State.IDLE and is_new and (self._has_committed or self._has_gradients()):
            self.count.follow(self.optimizers, self.stack.updates_of)
            if has_had_turn:
                self._end_step()
            self._stepped_optimizers, self._lacks_backward = set(), self._autograd_losses is None
            self._measure(is_on_every_rank=True)
        if self.state is State.MEASURED:
            if has_had_turn and self._turn and self._measurement:
                self._end_step()
                self._measurement.step, self._measurement.turn = self.count.step, 0
            self._commit_measurement(_learning_rate(optimizer))
        self.state = State.UPDATING

    def _commit_for(self, optimizer: Optimizer) -> events.Committed | None:
        """The final measurement of the gradients that this optimizer uses. In manual mode, None if it has used them."""
        return (
            None
            if self._is_manual and id(optimizer) in (self._stepped_optimizers or ())
            else self._commit or self._last_commit
        )

    def _after_update(self, optimizer: Optimizer) -> None:
        commit = self._commit_for(optimizer)
        self.state, self._measurement, self._commit, self._last_commit = State.IDLE, None, None, commit
        self._stepped_optimizers = {id(optimizer), *(self._stepped_optimizers or ())}
        if not self._is_manual and self._has_committed:
            self._updated_weights.update(weights_of([optimizer]))
            self._turn += 1
            if len(self.optimizers) == 1 or self._updated_weights.issuperset(weights_of(self.optimizers)):
                self._end_step()
        self.count.note_update(is_counted=self._has_committed)
        self._emit(events.Updated(optimizer, commit))

    def _end_turns(self) -> None:
        """Resets the per-step state and sends StepEnded, without advancing the step number."""
        self._updated_weights, self._turn, self._passes, self._commits = set(), 0, 0, 0
        weights = self.count.new_weights()
        self._emit(events.StepEnded(weights, bool(weights) and self.stack.is_queued))

    def _end_step(self) -> None:
        self._end_turns()
        self.count.advance()
        self.steps += 1

    def _at_end(self, timeout: float) -> None:
        """Commits a last measurement that no update has used."""
        if self._measurement and not (self._commit or self._is_manual):
            self._commit_measurement(only_if_bad=bool(self.optimizers), timeout=timeout, is_last=True)


def _post_report(
    ranks: RankSync, topic: Hashable, measurement: events.Measurement, checksums: RankChecksums | None
) -> PostedValues[StepReport]:
    """Posts this rank's StepReport to the other ranks."""
    is_nonfinite, rank_group = measurement.figures.total.nonfinite > 0, ranks.rank_group
    copy = measurement.figures if is_nonfinite and not (rank_group.is_first or measurement.shards) else None
    sums = measurement.sums
    # The other ranks hold replicas, so they do not need the weights' sums.
    if sums and not measurement.shards:
        sums = replace(sums, weights=None, start=None, edited=None)
    report = StepReport(
        rank_group.first, measurement.loss, is_nonfinite, copy, checksums, sums, measurement.spike
    )
    return ranks.post(topic, report)


def _learning_rate(optimizer: Optimizer | None) -> float | None:
    rate = optimizer.param_groups[0].get("lr") if optimizer else None
    return None if rate is None else float(rate)
