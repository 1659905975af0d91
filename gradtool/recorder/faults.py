"""Announces a miswired step, a divergence or a stall once for the whole job, and applies `on_fault`."""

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

# Updates between a fault and the stop. A rank that stopped at once would leave the others in a collective.
_STOP_DELAY = 2


class FaultPolicy:
    def __init__(self, journal: Journal, ranks: RankSync, settings: Settings) -> None:
        self._journal, self._ranks, self._stops = journal, ranks, settings.on_fault == "stop"
        self._updates = 0
        self.has_announced = False
        self._stop: tuple[int, str] | None = None  # the update count at which to stop, and the reason

    def report(self, fault: Fault) -> None:
        """Journals an audit's finding, and announces it unless the script may intend it."""
        if self._ranks.is_first_to(("fault", fault.cause, fault.is_certain)):
            self._journal.add_fault(fault)
            if fault.is_certain:
                lines = [fault.detail, quoted(fault.place) if fault.place else "", f"Try: {fault.advice}"]
                self.announce(f"step {fault.step}: {fault.summary}", lines)

    def announce(self, headline: str, lines: list[str]) -> None:
        """Prints a fault. With `on_fault="stop"`, the ranks also agree on the update at which to stop."""
        self.has_announced = True
        say(headline, *lines)
        if self._stops and not self._stop:
            delay = _STOP_DELAY if self._ranks.rank_group.world > 1 and self._updates else 0
            self._stop = self._ranks.decide("stop", (self._updates + delay, headline))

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
                say("stopping the training because of the fault above")
            raise TrainingFaultError(self._stop[1])
