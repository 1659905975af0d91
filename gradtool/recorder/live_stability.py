"""Asks the rules of `diagnose` about the latest steps, to announce spikes and early warnings while the run is alive."""

from __future__ import annotations

import math
import os
from collections import deque
from itertools import islice
from typing import NamedTuple

import numpy as np

from gradtool.diagnosis.events import Spike
from gradtool.diagnosis.facts import RunFacts
from gradtool.diagnosis.rules import WARNING_RULES
from gradtool.diagnosis.rules.spike import spike_of
from gradtool.diagnosis.spikes import Episode, episodes_of
from gradtool.diagnosis.thresholds import Thresholds
from gradtool.examination import with_batch
from gradtool.inventory.file_names import journal_name
from gradtool.messages import say
from gradtool.recorder.faults import FaultPolicy
from gradtool.recorder.folder import OutputFolder
from gradtool.recorder.journal import Journal
from gradtool.recorder.live_diagnosis import is_rate_search
from gradtool.recorder.settings import Settings
from gradtool.report.wording import words_for
from gradtool.report.wording.early_warnings import HEADLINES
from gradtool.report.wording.phrases import Phrases
from gradtool.report.wording.spikes import announcement
from gradtool.runs.precision import precision_of
from gradtool.runs.run import Logging, Run
from gradtool.runs.snapshot import Snapshot
from gradtool.runs.spikes import HISTORY
from gradtool.runs.stability import Stability, StepStability
from gradtool.signals import Signal

_FIRST, _LATEST = 8, HISTORY + 32  # steps that are kept. The first show the logits that the run began with.
_LARGE, _FEW = 10.0, 4  # a spike's factor; samples
_GAP = 10  # steps between checks for a warning
_SPIKES = 2  # that are announced, of each blame. A later one must be twice as large as any before.


class _Step(NamedTuple):
    step: int
    loss: float | None
    norm: float
    lr: float | None
    stability: StepStability


class LiveStability:
    def __init__(
        self, folder: OutputFolder, journal: Journal, policy: FaultPolicy, settings: Settings
    ) -> None:
        self._folder, self._journal, self._policy = folder, journal, policy
        self._limits = Thresholds(spike_factor=settings.spike_factor)
        self._first: list[_Step] = []
        self._latest: deque[_Step] = deque(maxlen=_LATEST)
        self._rules, self._steps = dict(WARNING_RULES), 0
        self._announced: dict[str | None, list[float]] = {}  # by blame, their factors
        self._quiet_until = -math.inf

    @np.errstate(all="ignore")
    def add(self, snapshot: Snapshot) -> None:
        stability = snapshot.stability
        if stability is None or (self._latest and snapshot.step <= self._latest[-1].step):
            return
        if len(self._latest) == _LATEST and len(self._first) < _FIRST:
            self._first.append(self._latest[0])
        self._latest.append(_Step(snapshot.step, snapshot.loss, snapshot.norm, snapshot.lr, stability))
        self._steps += 1
        if self._policy.has_announced:  # what follows is its symptom
            return
        # The step after a rise may show that its batch was to blame.
        if (
            any(one.stability.spike for one in islice(reversed(self._latest), 2))
            and snapshot.step >= self._quiet_until
        ):
            self._announce_spike(snapshot.step)
        if self._rules and self._steps % _GAP == 1:
            self._warn(snapshot.step)

    def latest(self) -> Stability:
        steps = ((one.step, one.stability) for one in (*self._first, *self._latest))
        return Stability(steps, os.path.join(self._folder.path, journal_name(None)))

    def _facts(self, *, with_loss_and_norm: bool) -> RunFacts:
        def signal(field: str) -> Signal | None:
            known = {one.step: value for one in self._latest if (value := getattr(one, field)) is not None}
            return Signal(np.array(list(known), np.int64), np.array(list(known.values())), "") or None

        loss, norm = (signal("loss"), signal("norm")) if with_loss_and_norm else (None, None)
        logging = Logging().marked(self._journal.marks)
        run = Run(
            loss, norm, signal("lr"), None, None, precision_of(None, None), logging, stability=self.latest()
        )
        return RunFacts(run, self._limits)

    def _announce_spike(self, step: int) -> None:
        facts = self._facts(with_loss_and_norm=True)
        if facts.run.logging.has_moving_target or is_rate_search(facts.run):
            return
        episode = next(
            (one for one in episodes_of(facts) if one.steps[-1].step >= facts.run.axis[-2:][0]), None
        )
        if episode is None or not self._should_announce(event := spike_of(facts, episode), episode, step):
            return
        self._quiet_until = step + self._limits.window
        earlier = self._announced.setdefault(event.blame, [])
        if len(earlier) < _SPIKES or episode.peak.factor > 2 * max(earlier):
            earlier.append(episode.peak.factor)
            headline, lines = announcement(Phrases(facts.run, can_resume=False), with_batch(facts.run, event))
            say(headline, *lines)

    def _should_announce(self, event: Spike, episode: Episode, step: int) -> bool:
        """A sound run has hard batches too, above all a classifier's. Those are left to `diagnose`."""
        if episode.factor > _LARGE or event.blame in ("optimizer", "attention"):
            return True
        is_over = event.blame == "data" and episode.steps[-1].step == event.step == event.last_step < step
        gives_most = event.stands_out and (event.share or 0) > 0.5
        if episode.factor > self._limits.spike_factor:
            return is_over or (gives_most and len(event.samples) <= _FEW)
        return is_over and gives_most and len(event.samples) == 1

    def _warn(self, step: int) -> None:
        facts = self._facts(with_loss_and_norm=False)
        if is_rate_search(facts.run):  # it is meant to blow up
            self._latest.clear()
            return
        for kind, detect in list(self._rules.items()):
            for event in detect(facts):
                del self._rules[kind]
                evidence, advice = words_for(event, facts.run)
                say(f"step {step}: {HEADLINES[kind]}", evidence, f"Try: {advice}")
