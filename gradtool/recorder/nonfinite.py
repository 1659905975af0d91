"""Handles a nonfinite loss or gradient: decides when to replay the step, and applies `on_nonfinite`.

By default a bad step is announced at once, but replayed only when the run is lost: when the NaN reaches the
weights, or after 50 bad steps in a row. Otherwise the replay waits for the script's exit. Under a loss scaler,
nonfinite gradients of a finite loss count as an overflow until the scale is down to 1.
"""

from __future__ import annotations

import math
import re
import traceback
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradtool.messages import say
from gradtool.recorder import events, exit_replays
from gradtool.recorder.backup import Backup
from gradtool.recorder.hooks import events as hooks
from gradtool.recorder.hooks.frames import is_in_checkpoint
from gradtool.recorder.incidents import BadStep, IncidentReporter
from gradtool.recorder.process import process_hooks
from gradtool.recorder.ranks import AllRanksResult, Timeouts
from gradtool.recorder.settings import Settings
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.trace.calls import Segment
from gradtool.recorder.trace.operands import count_nonfinite
from gradtool.recorder.trace.taped_step import TapedStep
from gradtool.recorder.updates import UpdateCheck, stop_error
from gradtool.runs.incidents import BAD_GRADIENTS, BAD_LOSS, Incident
from gradtool.training.modules import optimizer_params

_LOST_AFTER = 50  # nonfinite steps in a row
_OVERFLOW_REPLAYS = 12
_SKIP_WARNINGS_AT = (10, 100, 1000, 10_000)
# Matches the errors that torch and scripts raise at a NaN.
_NAN_ERROR = re.compile(
    r"\b(is)?nans?\b|isinf|\binfs?\b|finite|between 0 and 1|invalid values", re.IGNORECASE
)


class NonfinitePolicy:
    def __init__(
        self,
        stack: PlainStack,
        models: Sequence[nn.Module],
        settings: Settings,
        reporter: IncidentReporter,
        updates: UpdateCheck,
        backup: Backup | None,
    ) -> None:
        self._stack, self._models, self._settings = stack, models, settings
        self._reporter, self._updates, self._backup = reporter, updates, backup
        self._bad: BadStep | None = None  # the first of the current bad steps, until it is explained
        # A step whose NaN loss the script has seen, and may still skip.
        self._checked_loss: BadStep | None = None
        self._symptom: object = None  # of the last step: (bad loss, bad gradients), "dropped" or None
        self._first_step: int | None = None  # the first step with that symptom
        self._skipped: events.Committed | None = None
        self._withheld: list[tuple[Tensor, Tensor | None]] = []  # master weights and their hidden gradients
        self._segment = Segment()  # the calls of a step that is measured late
        self._polls = 0  # questions to the other ranks since the last commit
        self._in_a_row = 0  # bad steps
        self._has_reached_optimizer = False  # one of those steps gave the optimizer nonfinite gradients

    def handle(self, event: hooks.Event) -> None:
        match event:
            case events.Committed() | events.WeightsWillChange() if self._checked_loss:
                self._on_skipped_loss()  # the script updates without that loss
                self.handle(event)
            case events.WillMeasure():
                event.is_needed_now |= bool(
                    self._settings.replays_at_once
                    or self._settings.intervenes
                    or self._in_a_row
                    or self._checked_loss
                )
                self._segment = process_hooks().tape.segment
                # Copy frozen weights too, since a moving average passes a NaN on to a teacher.
                modules = {
                    id(function): function
                    for call in self._segment.calls
                    if isinstance(function := call.function, nn.Module)
                }
                event.weights |= {
                    id(weight): weight for module in modules.values() for weight in module.parameters()
                }
            case events.Committed():
                self._on_commit(event)
            case events.WeightsWillChange(optimizer, commit):
                self._before_update(optimizer, commit)
            case events.Updated(_, commit):
                self._after_update(commit)
            case events.Observed(hooks.BackwardStarted()):
                self._checked_loss = None
                self._replay_or_announce()
            case events.Observed(hooks.ForwardStarted()):
                # Replay before this pass, which NaN weights may end in a device assertion. A replay within activation
                # checkpointing would disturb its recomputation.
                is_urgent = bool(self._bad and self._bad.was_late) and not is_in_checkpoint()
                self._replay_or_announce(may_replay=is_urgent)
            case events.Observed(hooks.NonfiniteLossRead(), step):
                self._on_loss_checked(step)
            case events.Observed(hooks.LossSkipped()):
                self._on_skipped_loss()
            case events.GradientsDiscarded():
                process_hooks().tape.forget_backward_passes()
            case events.Observed(hooks.TrainingEnded() as ending, step):
                self._at_end(step, ending)

    def _taped(self, measurement: events.Measurement | None) -> TapedStep:
        segment = self._segment if measurement and measurement.is_late else process_hooks().tape.segment
        if measurement is None:
            return TapedStep(segment, self._models, None)
        losses = measurement.losses
        # Without patches, the only known loss is the number passed to `record`.
        if not losses and not math.isfinite(measurement.loss or 0):
            losses = [torch.tensor(measurement.loss)]
        return TapedStep(segment, self._models, losses, measurement.scaler_scale or 1, measurement.was_edited)

    def _on_commit(self, commit: events.Committed) -> None:
        measurement, settings, reporter = commit.measurement, self._settings, self._reporter
        self._replay_or_announce()
        reporter.budget.steps, self._polls = reporter.budget.steps + 1, 0
        intervenes = settings.intervenes and not commit.is_last
        result = None
        if intervenes or measurement.is_bad:
            result = commit.result(
                Timeouts.to_intervene if intervenes else 0 if commit.is_last else Timeouts.brief
            )
        if not (result and result.is_bad):
            self._bad, self._symptom, self._in_a_row, self._has_reached_optimizer = None, None, 0, False
            return
        self._in_a_row += 1
        incident = self._on_bad(commit, result)
        if intervenes and self._backup and incident:
            self._intervene(commit, incident, self._backup)

    def _on_bad(self, commit: events.Committed, result: AllRanksResult) -> Incident | None:
        """Handles a bad step. Returns its incident, or None for a loss scaler's overflow."""
        measurement = commit.measurement
        symptom = bool(result.bad_loss_ranks), bool(result.bad_gradient_ranks)
        action = "exit" if commit.is_last else self._settings.on_nonfinite
        incident = Incident(BAD_LOSS if symptom[0] else BAD_GRADIENTS, measurement.step, action=action)
        if symptom == self._symptom or self._updates.has_nonfinite_weights:
            self._symptom = symptom
            return incident
        bad = BadStep(incident, self._taped(measurement), self._replayers(result), commit.reports.topic)
        self._reporter.prepare(bad, (commit.reports.topic, self._has_reached_optimizer))
        bad.taped.copies, bad.was_late = bad.taped.copies | measurement.earlier_weights, measurement.is_late
        self._first_step = measurement.step
        found = self._on_first_bad(bad, measurement, symptom)
        self._symptom = symptom if found else self._symptom
        return found

    def _replayers(self, result: AllRanksResult) -> list[int]:
        """The ranks that must replay the step.

        A bad loss identifies the rank, except on a pipeline's last stage. Bad gradients do not, after an
        all-reduce.
        """
        if self._stack.is_sharded:
            return list(
                dict.fromkeys(
                    [*result.bad_loss_ranks, *result.bad_gradient_ranks, *self._stack.rank_group.ranks]
                )
            )
        if result.bad_loss_ranks and self._stack.rank_group.label is None:
            return result.bad_loss_ranks[:1]
        return list(dict.fromkeys([*result.bad_loss_ranks, *result.bad_gradient_ranks]))

    def _on_first_bad(
        self, bad: BadStep, measurement: events.Measurement, symptom: object
    ) -> Incident | None:
        """Replays a step with a new symptom, or keeps it for later. Returns None for a loss scaler's overflow."""
        reporter, settings = self._reporter, self._settings
        may_be_overflow = bad.incident.kind == BAD_GRADIENTS and (measurement.scaler_scale or 0) > 1
        timeout = Timeouts.for_a_replay if settings.intervenes and bad.incident.action != "exit" else 0
        if may_be_overflow and settings.replays_at_once and not reporter.obstacle:
            # A scale that is too high overflows until it has been halved enough, so replay only the 1st, 2nd, 4th...
            if self._in_a_row.bit_count() > 1 or not reporter.budget.take("overflow", _OVERFLOW_REPLAYS):
                return None
            found = reporter.explain(replace(bad, may_be_harmless=True), timeout)
            return found if found and found.is_located else None
        # Without a replay, assume an overflow: a real one often leaves NaN and no Inf, just as a bug does.
        if may_be_overflow:
            return None
        if settings.replays_at_once or settings.intervenes or reporter.obstacle:
            if reporter.budget.take(symptom):
                return reporter.explain(bad, timeout) or bad.incident
            reporter.report(bad.incident, bad.topic)
        elif (self._stack.rank_group.rank or 0) in bad.replayers:
            self._bad = bad
            bad.taped.save_variables()
            bad.taped.save_tensors(exit_replays.MOST_BYTES)
        return bad.incident

    def _intervene(self, commit: events.Committed, incident: Incident, backup: Backup) -> None:
        """Restores the buffers, and then raises for "stop" or prepares to skip the update."""
        backup.restore_buffers()
        self._skipped = commit
        if self._settings.on_nonfinite == "stop":
            raise stop_error(incident)
        if self._in_a_row in _SKIP_WARNINGS_AT and not self._stack.rank_group.rank:
            say(
                f"step {commit.measurement.step}: {self._in_a_row:,} updates in a row have been skipped, "
                "so the model is not being trained."
            )
        # Zero the gradients, for a clip that would raise or an update by hand. A scaler must see them to lower its
        # scale.
        if commit.measurement.scaler_scale is None:
            with torch.no_grad():
                for weight in self._stack.weights.values():
                    if weight.grad is not None:
                        weight.grad.zero_()

    def _before_update(self, optimizer: Optimizer, commit: events.Committed | None) -> None:
        """Hides the gradients of a skipped step, makes a backup, or replays before a NaN reaches the weights."""
        if commit and commit is self._skipped:
            for weight in optimizer_params(optimizer):
                if self._stack.owns_update:  # the framework may use the buffer again
                    self._withheld.append((weight, weight.grad))
                weight.grad = None  # with a zero gradient, momentum and decay would still move it
        elif self._backup:
            self._backup.save_update(optimizer)
        elif (
            commit
            and self._symptom
            and not self._has_reached_optimizer
            and self._on_any_rank(commit, _receives_nonfinite(optimizer))
        ):
            self._has_reached_optimizer = True
            # The earlier bad steps may have had another cause.
            if self._first_step != commit.measurement.step:
                self._symptom = None
                self._on_bad(commit, commit.result(0))
            # With a copy of the weights, the replay can wait to see whether the update corrupts them.
            if self._bad and not self._bad.taped.copies:
                self._bad.is_fatal = True
                self._explain()

    def _on_any_rank(self, commit: events.Committed, value: bool) -> bool:
        """Whether `value` is true on any rank of a sharded model. Each sees only its shard, but all replay together."""
        if not self._stack.is_sharded:
            return value
        self._polls += 1
        return self._reporter.any_rank(("poll", commit.reports.topic, self._polls), value)

    def _after_update(self, commit: events.Committed | None) -> None:
        while self._withheld:
            weight, gradient = self._withheld.pop()
            weight.grad = gradient
        if commit and self._bad and self._on_any_rank(commit, self._updates.note_nonfinite_weights()):
            self._updates.has_nonfinite_weights = True
        self._checked_loss = None
        self._replay_or_announce()

    def _replay_or_announce(self, *, may_replay: bool = True) -> None:
        """Replays the pending bad step if the run is lost, and otherwise announces it."""
        if not (bad := self._bad):
            return
        are_weights_bad = self._updates.note_nonfinite_weights()
        if are_weights_bad or self._in_a_row >= _LOST_AFTER or self._settings.replays_at_once:
            bad.is_fatal, bad.taped.has_later_weights = (
                are_weights_bad,
                are_weights_bad and not bad.taped.copies,
            )
            if may_replay:
                self._explain()
        elif not bad.is_announced:
            self._reporter.announce(bad)

    def _explain(self) -> None:
        bad, self._bad = self._bad, None
        if bad:
            self._reporter.explain(bad)

    def _local_bad_step(self, step: int) -> BadStep:
        """A bad step that never reached a commit, so that no other rank knows of it."""
        incident = Incident(BAD_LOSS, step, rank=self._reporter.rank, action="exit")
        bad = BadStep(incident, self._taped(None), [self._stack.rank_group.rank or 0])
        self._reporter.prepare(bad, ("unfinished", step))
        return bad

    def _on_loss_checked(self, step: int) -> None:
        self._replay_or_announce()
        if (
            self._symptom != "dropped"
            and not self._updates.has_nonfinite_weights
            and not self._updates.check_last_update()
        ):
            self._checked_loss = self._local_bad_step(step)
            self._checked_loss.taped.save_variables()  # before the loop advances its counters

    def _on_skipped_loss(self) -> None:
        bad, self._checked_loss = self._checked_loss, None
        self._in_a_row += 1
        if bad:
            self._bad, self._symptom, bad.incident = None, "dropped", replace(bad.incident, action="dropped")
            if self._reporter.obstacle:
                self._reporter.announce(bad)
            elif self._settings.replays_at_once and not self._reporter.budget.take("dropped"):
                self._reporter.report(bad.incident)
            else:
                self._bad = bad
                bad.taped.save_tensors(exit_replays.MOST_BYTES)
                self._replay_or_announce(may_replay=False)

    def _at_end(self, step: int, ending: hooks.TrainingEnded) -> None:
        """Explains the bad step at which the script gave up, if there is one."""
        tape, error = process_hooks().tape, ending.error
        # An announced step counts too, if every step since then was bad until the script gave up.
        has_given_up = error or tape.segment.bad_loss
        bad = self._bad if self._bad and (has_given_up or not self._bad.is_announced) else self._checked_loss
        if self._bad and not bad and ending.is_exiting and not exit_replays.is_held(self._bad.taped):
            self._reporter.hold(self._bad, is_last=True)  # even beyond the budget, since the verdict names it
        self._bad = self._checked_loss = None
        is_about_a_nan = bool(error and _NAN_ERROR.search(_error_text(error)))
        # A NaN can fail any assertion, whatever its message.
        is_suspect = tape.is_open and (
            is_about_a_nan or (isinstance(error, AssertionError) and tape.has_graph)
        )
        is_known = bad or self._symptom or self._updates.has_nonfinite_weights
        if is_suspect and not is_known and not self._updates.check_last_update():
            bad = replace(self._local_bad_step(step), may_be_harmless=True, blames_inputs=is_about_a_nan)
        if bad is None:
            return
        if bad.incident.action in ("warn", "dropped") and not self._updates.note_nonfinite_weights():
            bad.incident = replace(bad.incident, action="exit")
        if ending.is_exiting:
            self._reporter.hold(bad, is_last=True)
        elif error or self._settings.replays_at_once or self._updates.has_nonfinite_weights:
            self._reporter.explain(bad)
        else:
            if not bad.taped.copies:
                bad.taped.save_tensors(exit_replays.MOST_BYTES)
            self._reporter.announce(bad)


def _receives_nonfinite(optimizer: Optimizer) -> bool:
    """Whether the optimizer will apply a nonfinite gradient. False for a fused one that `found_inf` makes skip."""
    gradients = (weight.grad for weight in optimizer_params(optimizer))
    return getattr(optimizer, "found_inf", None) is None and any(map(count_nonfinite, gradients))


def _error_text(error: BaseException) -> str:
    """The error's message. For an `assert`, which may have none, also its source line."""
    lines = traceback.extract_tb(error.__traceback__)[-1:] if isinstance(error, AssertionError) else []
    return " ".join([str(error), *(frame.line or "" for frame in lines)])
