"""Finds the origin of a nonfinite step, and reports it once for the whole job.

A replay runs the user's code again, and no sandbox undoes all its effects. So unless the user asks for it, a step
is replayed only once the run is lost, or after the script has ended.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

from gradtool.messages import say
from gradtool.recorder import exit_replays
from gradtool.recorder.batches import BatchWriter
from gradtool.recorder.folder import OutputFolder
from gradtool.recorder.hooks import private
from gradtool.recorder.journal import Journal
from gradtool.recorder.ranks import RankSync, Timeouts
from gradtool.recorder.settings import Settings
from gradtool.recorder.sharded_replay import ShardedReplay
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.trace.origins import Limit, inspected_origin, replayed_origin
from gradtool.recorder.trace.taped_step import TapedStep
from gradtool.recorder.warn_once import WarnOnce
from gradtool.report.origin import alarm_lines
from gradtool.runs.incidents import BAD_GRADIENTS, BAD_LOSS, OVERFLOW, Incident, Origin

# If ranks find different origins, the first phase here wins, since DDP broadcasts one rank's bad buffers.
_PHASES = ("forward", "input", "weights", "backward", "optimizer")
_STEPS_PER_EXTRA_REPORT = 500


class ReplayBudget:
    """Limits how many bad steps of a continuing run are replayed and reported. Every rank decides alike."""

    def __init__(self) -> None:
        self._used: Counter[Hashable] = Counter()
        self.steps = 0

    def take(self, symptom: Hashable, allowance: int = 3) -> bool:
        """Uses up one of the reports allowed for this symptom. Returns False if none is left."""
        is_allowed = self._used[symptom] < allowance + self.steps // _STEPS_PER_EXTRA_REPORT
        self._used[symptom] += is_allowed
        return is_allowed


@dataclass(eq=False)
class BadStep:
    """A nonfinite step that is waiting to be announced or replayed."""

    incident: Incident  # what is known without a replay
    taped: TapedStep
    replayers: Sequence[int]  # the ranks that replay it; the first announces it
    topic: Hashable = None  # the ranks' shared key for this step; None if only this rank knows of it
    may_be_harmless: bool = False  # it is reported only if its origin is found
    blames_inputs: bool = True  # if false, a NaN in the batch is assumed to be masked by the script
    is_announced: bool = False
    is_fatal: bool = False  # its NaN enters the weights
    was_late: bool = False  # it was seen only after its update


class IncidentReporter:
    """Replays bad steps, saves their batches, and writes the result to the journal and to stderr."""

    def __init__(
        self,
        stack: PlainStack,
        journal: Journal,
        batches: BatchWriter,
        folder: OutputFolder,
        ranks: RankSync,
        settings: Settings,
        warn: WarnOnce,
    ) -> None:
        self._journal, self._folder, self._ranks, self._warn = journal, folder, ranks, warn
        self._stack = stack
        self._last_lone_replay: ShardedReplay | None = None
        self.batches, self.budget = batches, ReplayBudget()
        self.harmless_buffers: Collection[str] = ()  # buffers that were nonfinite during a good step
        self._may_replay, self._has_repeated = settings.replay != "never", False

    @property
    def obstacle(self) -> str | None:
        """The reason why no step can be replayed, or None."""
        if not self._may_replay:
            return "never"
        return "old_torch" if private.lacking else None if self._stack.can_replay else "sharded"

    def prepare(self, bad: BadStep, topic: Hashable) -> None:
        """Attaches the weight copies and rank group that a replay needs. All ranks must pass the same `topic`."""
        stack, taped = self._stack, bad.taped
        if not self.obstacle and stack.moves_gradients:
            taped.rank_group = rank_group = ShardedReplay(
                stack, self._ranks, topic, "alone" if bad.topic is None else "absent"
            )
            # The other ranks do not know of this step. If they failed to come last time, do not wait again.
            if bad.topic is None:
                rank_group.obstacle, self._last_lone_replay = (
                    self._last_lone_replay.obstacle if self._last_lone_replay else None,
                    rank_group,
                )
        earlier = stack.earlier_weights()
        taped.copies, taped.obstacle = earlier or {}, "in_backward" if earlier is None else None
        taped.has_later_weights = earlier is None or bool(earlier)

    def any_rank(self, topic: Hashable, value: bool) -> bool:
        """Whether `value` is true on any of the ranks that hold this model."""
        return any(
            self._ranks.post(topic, value, self._stack.rank_group.ranks).collect(Timeouts.to_dump).values()
        )

    @property
    def rank(self) -> int | None:
        """This rank, or None in a job of one process."""
        return self._ranks.rank if self._ranks.rank_group.world > 1 else None

    def report(self, incident: Incident, topic: Hashable = None, bad: BadStep | None = None) -> bool:
        """Journals and prints an incident, and returns True, unless another rank has reported the same `topic`."""
        if topic is not None and not self._ranks.is_first_to(("report", topic)):
            return False
        self._journal.add_incident(incident)
        # By all recorders of this process.
        printed = bad.taped.shared.setdefault("said", set()) if bad else set()
        outcome = incident.origin and (incident.origin.is_located, incident.origin.obstacle)
        if (
            incident.kind != OVERFLOW
            and outcome not in printed
            and (incident.origin or self._is_first_repeat())
        ):
            is_follow_up, is_fatal = (bad.is_announced, bad.is_fatal) if bad else (False, False)
            say(*alarm_lines(incident, self._folder.path, is_follow_up=is_follow_up, is_fatal=is_fatal))
            printed.add(outcome)
        return True

    def _is_first_repeat(self) -> bool:
        """Whether this is the job's first incident beyond the budget. Later ones go only to the journal."""
        has_repeated, self._has_repeated = self._has_repeated, True
        return not has_repeated and self._ranks.is_first_to("repeat")

    def amend(self, incident: Incident) -> None:
        """Corrects an incident in the journal, where the later line counts. Prints nothing."""
        self._journal.add_incident(incident)

    def announce(self, bad: BadStep) -> None:
        """Reports a step that the run has survived, and keeps it for a replay at exit."""
        if not self.budget.take((bad.incident.kind, bad.incident.action)):
            if bad.replayers[0] == self._ranks.rank:
                self.report(bad.incident, bad=bad)
        else:
            obstacle = self.obstacle or (bad.taped.rank_group.obstacle if bad.taped.rank_group else None)
            obstacle = obstacle or ("untaped" if not bad.taped.calls else None)
            obstacle = obstacle or ("deferred" if self.hold(bad) else "not_replayed")
            if bad.replayers[0] == self._ranks.rank:
                origin = inspected_origin(bad.taped, obstacle, self.harmless_buffers)
                is_local = origin.phase != "backward" or self.rank is None
                bad.incident = self._with_batch(bad) if is_local else bad.incident
                self.report(
                    replace(bad.incident, origin=origin, rank=self.rank if is_local else None), bad=bad
                )
        bad.is_announced = True

    def hold(self, bad: BadStep, *, is_last: bool = False) -> bool:
        """Keeps a step for a replay at exit. Returns False if too many are kept already."""
        return exit_replays.hold(bad.taped, partial(self._explain_at_exit, bad), is_last=is_last)

    def _explain_at_exit(self, bad: BadStep, limit: Limit) -> None:
        with self._warn.on_errors():
            self.explain(bad, limit=limit)

    def _with_batch(self, bad: BadStep) -> Incident:
        batch = bad.incident.batch or self.batches.save_nonfinite(bad.taped, bad.incident.step)
        return replace(bad.incident, batch=batch)

    def explain(
        self, bad: BadStep, timeout: float = 0, limit: Limit = lambda _: nullcontext()
    ) -> Incident | None:
        """Replays the step now and reports it. Returns the best result of the ranks that answer within `timeout`."""
        exit_replays.release(bad.taped)
        local = None
        if self._ranks.rank in bad.replayers:
            local = bad.incident
            with self._warn.on_errors():  # post a result in any case, since other ranks may be waiting
                local = self._local_incident(bad, limit)
        posted = self._ranks.post(("origin", bad.topic), local, {*bad.replayers, self._ranks.rank})
        received = {rank: incident for rank, incident in posted.collect(timeout).items() if incident}
        if not received:
            return None
        rank, best = min(received.items(), key=lambda pair: _precedence(pair[1].origin))
        is_of_one_rank = self.rank is not None and (best.is_located or best.kind == BAD_LOSS)
        best = replace(best, rank=rank if is_of_one_rank else None)
        is_clean = bool(best.origin and best.origin.reproduced is False)
        if (
            best.origin
            and is_clean
            and best.kind == BAD_GRADIENTS
            and len(received) < self._ranks.rank_group.world
        ):
            best = replace(best, origin=replace(best.origin, reproduced=None, obstacle="unheard"))
        # No rank has to wait: one that finds the origin reports it, and otherwise the last to finish does.
        # If the store is gone, the first replayer reports for all, if its loss was bad or no rank could replay.
        is_for_all = best.kind == BAD_LOSS or bool(best.origin and best.origin.obstacle == "absent")
        is_alone = self._ranks.is_cut_off and is_for_all and rank == bad.replayers[0]
        if best.is_located or ((posted.is_complete or is_alone) and not bad.may_be_harmless):
            self.report(best, bad.topic, bad)
        elif posted.is_complete and is_clean and bad.taped.losses is not None:
            self.report(Incident(OVERFLOW, best.step), bad.topic)
        return best

    def _local_incident(self, bad: BadStep, limit: Limit) -> Incident:
        """The incident with the origin that this rank finds, and with its batch if that is relevant."""
        taped = bad.taped
        if obstacle := self.obstacle or taped.obstacle:
            origin = inspected_origin(taped, obstacle, self.harmless_buffers)
        else:
            origin = taped.shared.get("origin") or taped.shared.setdefault(
                "origin", replayed_origin(taped, limit)
            )
        if taped.losses is None and origin.is_located:  # the script gave up before any gradient was seen
            if bad.may_be_harmless and (
                origin.obstacle or (origin.phase == "input" and not bad.blames_inputs)
            ):
                return bad.incident
            bad.incident = replace(
                bad.incident, kind=BAD_GRADIENTS if origin.phase == "backward" else BAD_LOSS
            )
        # With several ranks, the batch of a rank whose replay found nothing is irrelevant.
        is_of_interest = origin.is_located or (
            not bad.may_be_harmless and (self.rank is None or len(bad.replayers) == 1)
        )
        return replace(self._with_batch(bad) if is_of_interest else bad.incident, origin=origin)


def _precedence(origin: Origin | None) -> tuple[bool, bool, int]:
    """A sort key that puts the most informative origin first."""
    if origin is None:
        return True, True, 0
    return not origin.is_located, origin.reproduced is False, _PHASES.index(origin.phase)
