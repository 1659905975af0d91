"""Announces a miswired step, a divergence or a stall once for the whole job, and stops the job if asked to."""

from __future__ import annotations

from gradtool.errors import TrainingFaultError
from gradtool.messages import say
from gradtool.recorder import events
from gradtool.recorder.hooks import events as hooks
from gradtool.recorder.journal import Journal
from gradtool.recorder.ranks import RankSync
from gradtool.recorder.settings import Settings
from gradtool.report.origin import quoted
from gradtool.runs.faults import Fault

# A rank that stopped alone would leave the others waiting in a collective. By this many updates later, all have heard.
_NOTICE = 2


class FaultPolicy:
    def __init__(self, journal: Journal, ranks: RankSync, settings: Settings) -> None:
        self._journal, self._ranks, self._stops = journal, ranks, settings.on_fault == "stop"
        self._updates = 0
        self.has_announced = False
        self._stop: tuple[int, str] | None = None  # after how many updates, and why

    def report(self, fault: Fault) -> None:
        """A fault that may be meant goes only into the journal."""
        if self._ranks.is_first_to(("fault", fault.cause, fault.is_certain)):
            self._journal.add_fault(fault)
            if fault.is_certain:
                lines = [fault.detail, quoted(fault.place) if fault.place else "", f"Try: {fault.advice}"]
                self.announce(f"step {fault.step}: {fault.summary}", lines)

    def announce(self, headline: str, lines: list[str]) -> None:
        self.has_announced = True
        say(headline, *lines)
        if self._stops and not self._stop:
            notice = _NOTICE if self._ranks.team.world > 1 and self._updates else 0
            self._stop = self._ranks.decide("stop", (self._updates + notice, headline))

    def handle(self, event: hooks.Event) -> None:
        if not (self._stops and isinstance(event, events.Observed)):
            return
        if isinstance(event.event, hooks.UpdateFinished):
            self._updates += 1
        elif self._updates or not isinstance(event.event, hooks.BackwardFinished):
            return
        self._stop = self._stop or self._ranks.decision_on("stop")
        if self._stop and self._updates >= self._stop[0]:
            self._stops = False  # a script that catches the error may go on
            if self._ranks.rank == 0:
                say("training is stopped here, for that fault")
            raise TrainingFaultError(self._stop[1])
