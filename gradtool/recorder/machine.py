"""The StepMachine: it follows one model through each step, measures its gradients, and tells its listeners.

    IDLE --backward--> ACCUMULATING --first read--> MEASURED --update starts--> COMMITTED --> UPDATING --> IDLE

The first read comes before any clipping. Another backward pass leads from MEASURED back to ACCUMULATING. Gradients
that are cleared with no update lead to IDLE. The updates of several optimizers, each taking its turn, are one step.
`Recorder.record` goes to COMMITTED at once, and then nothing else is measured.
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
from gradtool.recorder.ranks import Patience, Posted, RankSync, Shard, StepReport
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.stage_names import RankChecksums, rank_checksums
from gradtool.recorder.step_count import StepCount
from gradtool.recorder.trace.operands import numbers_of
from gradtool.recorder.warn_once import WarnOnce
from gradtool.training import live
from gradtool.training.figures import Figures, layout_of
from gradtool.training.gradients import with_scale
from gradtool.training.loss_scale import scale_of
from gradtool.training.modules import weights_of

# By the next forward pass a GPU has the update queued, so that waiting for the figures leaves it with work.
_NEED_FIGURES = hooks.ForwardStarted, hooks.NonfiniteLossRead, hooks.ProcessGroupEnding, hooks.TrainingEnded


class State(Enum):
    IDLE = auto()
    ACCUMULATING = auto()
    MEASURED = auto()
    COMMITTED = auto()
    UPDATING = auto()


@dataclass(frozen=True)
class RecordCalled(hooks.Event):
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
        """With `optimizers` None, it measures only when `record` is called."""
        self.stack, self.count, self.listeners = stack, count, list(listeners)
        self.optimizers: WeakSet[Optimizer] = WeakSet(optimizers or ())
        self.state, self.steps = State.IDLE, 0  # the steps that have ended
        self.has_rivals = False  # other models are being trained, whose backward passes are not this one's
        self._ranks, self._warn, self._is_manual = ranks, warn, optimizers is None
        self._measurement: events.Measurement | None = None
        self._commit: events.Committed | None = None
        self._used: events.Committed | None = None  # by the last update; another optimizer may use it too
        self._losses: list[Tensor] = []  # since the last update
        self._differentiated: list[Tensor] | None = None  # by `autograd.grad`, with no backward pass since
        self._scaler: Any = None
        self._stamps: dict[int, Hashable] | None = None  # of the gradients, before the backward passes
        self._stepped: set[int] | None = None  # the optimizers that have used the gradients, if there are any
        self._updated: set[int] = set()  # the weights that have had their turn in this step
        self._turn = self._passes = self._commits = 0  # in this step
        self._was_read = self._has_posted = self._lacks_backward = False
        self._late = LateReader()
        self._figures: Figures | None = None  # the latest
        self._pending: (
            tuple[events.Measurement, Callable[[], LateFigures], Callable[[], float | None]] | None
        ) = None
        self._held: list[hooks.Event] = []  # until the pending figures are read

    @property
    def next_step(self) -> int:
        return self.count.step + bool(self._turn)

    def handle(self, event: hooks.Event) -> None:
        if self._pending and isinstance(event, _NEED_FIGURES):
            self._read_late()
        match event:
            case hooks.BackwardStarted():
                self._before_backward()
            case hooks.BackwardFinished():
                self._after_backward(event)
            case hooks.AutogradGradCalled(losses) if self.state is not State.ACCUMULATING:
                self._differentiated = losses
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
                self.stack.gradients()  # for the audits, whether or not this step was recorded
            case hooks.OptimizerRuns(optimizer, running) if self._trains(optimizer):
                running = running if self.stack.owns_update else optimizer
                self._emit(events.WeightsWillChange(running, self._commit_for(optimizer)))
            case hooks.UpdateFinished(optimizer):
                self._losses, self._differentiated = [], None
                if self._trains(optimizer):
                    self._after_update(optimizer)
            case hooks.ProcessGroupEnding():
                self._at_end(Patience.brief)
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
            self._held.append(event)
            return
        if isinstance(event, events.Committed):
            event.post()
        for listener in self.listeners:
            with self._warn.on_errors():
                listener.handle(event)

    def _trains(self, optimizer: Optimizer) -> bool:
        if self._is_manual and optimizer not in self.optimizers:
            held = weights_of([optimizer])
            if any(id(weight) in held for weight in self.stack.weights.values()):
                self.optimizers.add(optimizer)
        return optimizer in self.optimizers

    def _before_backward(self) -> None:
        self._used = None
        if self._is_manual:
            if self.state is not State.ACCUMULATING:
                self._losses, self._commit = [], None
        elif self._measurement and (self.state is State.UPDATING or not self._has_gradients()):
            self._discard()
        if self._stamps is None and (self._turn or self.has_rivals) and not self.stack.owns_update:
            self._stamps = self.stack.stamps()

    def _has_gradients(self) -> bool:
        return any(bool(numbers_of(gradient).any()) for gradient in self.stack.gradients().values())

    def _discard(self) -> None:
        """Gradients that were cleared with no update are a step if they were bad, or if the loop updates by hand."""
        self._read_late()
        if self.state is not State.UPDATING and (
            self._commit or self._finalise(only_if_bad=bool(self.optimizers))
        ):
            self._end_step()
        self.state, self._measurement, self._commit, self._losses = State.IDLE, None, None, []
        if not self.has_rivals:
            self._emit(events.GradientsDiscarded())

    def _after_backward(self, event: hooks.BackwardFinished) -> None:
        self.count.follow(self.optimizers, self.stack.updates_of)
        self.count.look_up_weights()
        self._losses += event.losses
        self._scaler, self._differentiated, self._stepped = event.scaler, None, set()
        self._passes += 1
        self._was_read = self._lacks_backward = False
        if self._is_manual or self.state is not State.COMMITTED:  # else the gradients are bad already
            self.state = State.ACCUMULATING

    def _on_read(self, read: hooks.GradientsRead) -> None:
        if self.state is State.ACCUMULATING:
            before, self._stamps = self._stamps, None
            fresh = (
                set() if before is None else {key for key, _ in self.stack.stamps().items() - before.items()}
            )
            if self.has_rivals and before is not None and not fresh:
                self.state = State.MEASURED if self._measurement else State.IDLE
                return
            if (
                self._turn
                and not self.count.is_given
                and not (fresh & weights_of(self.optimizers).keys()) - self._updated
            ):
                self._end_step()  # no optimizer that is waiting for its turn has new gradients
            self._measure(is_on_every_rank=read.is_on_every_rank)
            if not self._measurement:  # the loop may yet hand gradients on, as to master weights
                self._stepped, self._lacks_backward = None, True
        elif self.state is State.IDLE and read.by == "clip" and self._lacks_backward:
            self._measure(is_on_every_rank=True)
        elif self.state is State.MEASURED and read.is_on_every_rank:
            self._emit(events.EveryRankReads())
        # The reader may be about to raise, or to update the weights by hand. Several ranks commit together.
        if (
            self.state is State.MEASURED
            and self._ranks.team.world == 1
            and self._measurement
            and self._measurement.is_bad
        ):
            self._finalise()

    def _before_clip(self, weights: Iterable[Tensor]) -> None:
        """Measures gradients that the loop has assigned, as from `torch.autograd.grad`, before they are clipped."""
        are_new = self._differentiated is not None or not (self._has_posted or self._passes)
        trained = {key for key, weight in weights_of(self.optimizers).items() if weight.requires_grad}
        # After a clip of only some weights, the loop may still assign the others' gradients.
        if are_new and not self.stack.owns_update and trained.issubset(map(id, weights)):
            self._measure(is_on_every_rank=True)

    def _on_record(self, event: RecordCalled) -> None:
        # The same step again is another topic for the ranks.
        self._commits = self._commits if event.step == self.count.step - 1 else 0
        self.count.step, self._commit, self._used, self._stepped = event.step, None, None, set()
        self._scaler = self._scaler if event.scaler is None else event.scaler
        self._measure(is_on_every_rank=True, record=event)
        if self.state is State.MEASURED:
            self._finalise(lr=event.lr)
        else:
            self._warn("no parameter has a gradient; call record after backward and before zero_grad")
        self._losses, self._scaler, self._passes = [], None, 0
        self._emit(events.StepEnded())
        self.count.advance()

    def _measure(self, *, is_on_every_rank: bool, record: RecordCalled | None = None) -> None:
        self._read_late()
        self.state, self._measurement = State.IDLE, None
        if self.count.has_moved():
            self.steps += bool(self._turn)
            self._end_turns()
        stack, step = self.stack, self.count.step
        scaler = stack.scaler(self._scaler)
        gradients, scale = with_scale(stack.gradients(), stack.weights, scaler)
        if not gradients:
            return
        has_scaler = scaler.is_enabled() if hasattr(scaler, "is_enabled") else scale not in (None, 1)
        scaler_scale = (scale_of(scaler) or 0.0) if has_scaler else None
        losses = list(self._losses or self._differentiated or [])
        copies = [live.host_copy(numbers_of(loss)) for loss in losses]

        def read_loss() -> float | None:
            return sum(float(copy().sum()) for copy in copies) / (scaler_scale or 1) if losses else None

        late = None if has_scaler else self._launch_late(gradients, losses)  # a scaler waits for a GPU anyway
        figures = self._figures if late and self._figures else stack.measure(gradients)
        own = stack.own_figures(gradients, figures)
        loss = record.loss if record else None if late else read_loss()
        measurement = events.Measurement(
            step, self._turn, figures, None, own, losses, loss, scale, scaler_scale, self._was_read
        )
        self.state, self._measurement, self._figures = State.MEASURED, measurement, figures
        if late:
            measurement.is_late = measurement.is_pending = True
            self._pending = measurement, late, read_loss
            return
        if stack.is_sharded:
            topic = "shards", step, self._commits, self._passes
            measurement.shards = self._ranks.post(topic, Shard(figures, measurement.is_bad), stack.team.ranks)
        self._emit(events.Measured(measurement, gradients, is_on_every_rank))

    def _launch_late(
        self, gradients: Mapping[str, Tensor], losses: list[Tensor]
    ) -> Callable[[], LateFigures] | None:
        """For the plain steps of one optimizer, with the gradients that the last one had."""
        last, stack = self._figures, self.stack
        if not (last and live.is_queued(next(iter(gradients.values())).device)) or last.total.nonfinite:
            return None
        if self._is_manual or self.has_rivals or len(self.optimizers) != 1 or stack.takes_gradients:
            return None
        # Other ranks could not know how long to wait for this one's report, which would follow any evaluation.
        if stack.team.world > 1 or layout_of(gradients) != last.layout:
            return None
        trained = {id(weight): weight for weight in map(stack.weights.__getitem__, gradients)}
        self._emit(question := events.WillMeasure(self.count.step, weights=trained))
        weights = list(question.weights.values())
        return (
            None
            if question.is_needed_now
            else self._late.launch(gradients, weights, losses, question.spike_above)
        )

    def _read_late(self) -> None:
        if not self._pending:
            return
        (measurement, read, read_loss), held, self._pending, self._held = self._pending, self._held, None, []
        late = read()
        measurement.figures = self._figures = replace(measurement.figures, table=late.table)
        measurement.loss, measurement.is_pending = read_loss(), False
        measurement.earlier_weights = late.weights if measurement.is_bad else {}
        for event in (events.Measured(measurement, late.gradients, True), *held):
            self._emit(event)

    def _finalise(
        self,
        lr: float | None = None,
        *,
        only_if_bad: bool = False,
        patience: float = Patience.brief,
        is_last: bool = False,
    ) -> bool:
        """Commits the measurement, and says whether it did."""
        measurement, team = self._measurement, self.stack.team
        if measurement is None:
            return False
        self._emit(events.EveryRankReads())
        checksums, topic = None, ("step", measurement.step, self._commits)
        if team.world > 1 and not self._has_posted:
            checksums = rank_checksums(self.stack, measurement.figures)
        post = cache(partial(_post_report, self._ranks, topic, measurement, checksums))
        self._commits += 1
        lr = _rate(next(iter(self.optimizers), None)) if lr is None and not self._is_manual else lr
        names = (name for name, one in self.stack.weights.items() if id(one) in self._updated)
        commit = events.Committed(
            measurement, lr, post, frozenset(names if self._turn else ()), not self._is_manual, is_last
        )
        if only_if_bad:  # all ranks must count the step, or none
            result = commit.result(patience)
            if not (result.bad_loss_ranks or result.bad_gradient_ranks):
                return False
        self.state, self._commit, self._has_posted = State.COMMITTED, commit, True
        self._emit(commit)
        return True

    def _before_update(self, optimizer: Optimizer) -> None:
        if self.state is State.ACCUMULATING and (optimizer in self.optimizers or not self.stack.owns_update):
            self._on_read(hooks.GradientsRead("update"))
        if optimizer not in self.optimizers or self.state is State.UPDATING:
            return
        has_had_turn = (
            self._turn and not self.count.is_given and self._updated.issuperset(weights_of([optimizer]))
        )
        is_new = self._stepped is None or id(optimizer) in self._stepped or self._differentiated is not None
        # With no backward pass since it last ran: the loop assigns its gradients, or replays a CUDA graph.
        # A checkpoint's loader runs an optimizer on zeros, only to make its state.
        if self.state is State.IDLE and is_new and (self._has_posted or self._has_gradients()):
            self.count.follow(self.optimizers, self.stack.updates_of)
            if has_had_turn:
                self._end_step()
            self._stepped, self._lacks_backward = set(), self._differentiated is None
            self._measure(is_on_every_rank=True)
        if self.state is State.MEASURED:
            if has_had_turn and self._turn and self._measurement:
                self._end_step()
                self._measurement.step, self._measurement.turn = self.count.step, 0
            self._finalise(_rate(optimizer))
        self.state = State.UPDATING

    def _commit_for(self, optimizer: Optimizer) -> events.Committed | None:
        """An optimizer that runs twice on one measurement runs the second time on gradients that were not seen."""
        return (
            None if self._is_manual and id(optimizer) in (self._stepped or ()) else self._commit or self._used
        )

    def _after_update(self, optimizer: Optimizer) -> None:
        commit = self._commit_for(optimizer)
        self.state, self._measurement, self._commit, self._used = State.IDLE, None, None, commit
        self._stepped = {id(optimizer), *(self._stepped or ())}
        if not self._is_manual and self._has_posted:
            self._updated.update(weights_of([optimizer]))
            self._turn += 1
            if len(self.optimizers) == 1 or self._updated.issuperset(weights_of(self.optimizers)):
                self._end_step()
        self.count.note_update(is_counted=self._has_posted)
        self._emit(events.Updated(optimizer, commit))

    def _end_turns(self) -> None:
        self._updated, self._turn, self._passes, self._commits = set(), 0, 0, 0
        weights = self.count.new_weights()
        self._emit(events.StepEnded(weights, bool(weights) and self.stack.is_queued))

    def _end_step(self) -> None:
        self._end_turns()
        self.count.advance()
        self.steps += 1

    def _at_end(self, patience: float) -> None:
        if self._measurement and not (self._commit or self._is_manual):
            self._finalise(only_if_bad=bool(self.optimizers), patience=patience, is_last=True)


def _post_report(
    ranks: RankSync, topic: Hashable, measurement: events.Measurement, checksums: RankChecksums | None
) -> Posted[StepReport]:
    is_spoiled, team = measurement.figures.total.nonfinite > 0, ranks.team
    copy = measurement.figures if is_spoiled and not (team.is_first or measurement.shards) else None
    sums = measurement.sums
    if sums and not measurement.shards:  # only this rank needs them
        sums = replace(sums, weights=None, start=None, edited=None)
    report = StepReport(team.first, measurement.loss, is_spoiled, copy, checksums, sums, measurement.spike)
    return ranks.post(topic, report)


def _rate(optimizer: Optimizer | None) -> float | None:
    rate = optimizer.param_groups[0].get("lr") if optimizer else None
    return None if rate is None else float(rate)
