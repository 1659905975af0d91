"""Runs the rules of `diagnose` during training, to announce spikes, early warnings, a divergence or a stall."""

from __future__ import annotations

import math
import os
from array import array
from collections import deque
from dataclasses import replace
from itertools import islice

import numpy as np

from gradtool.diagnosis.events import Spike
from gradtool.diagnosis.facts import RunFacts
from gradtool.diagnosis.rules import WARNING_RULES
from gradtool.diagnosis.rules.spike import spike_of
from gradtool.diagnosis.spikes import Episode, episodes_of
from gradtool.diagnosis.thresholds import Thresholds
from gradtool.examination import examine, with_batch
from gradtool.inventory.file_names import journal_name
from gradtool.messages import say
from gradtool.recorder.batches import protect_batch
from gradtool.recorder.faults import FaultPolicy
from gradtool.recorder.folder import OutputFolder
from gradtool.recorder.journal import Journal
from gradtool.recorder.settings import Settings
from gradtool.report.wording import words_for
from gradtool.report.wording.early_warnings import HEADLINES
from gradtool.report.wording.phrases import Phrases
from gradtool.report.wording.spikes import announcement
from gradtool.runs.gradients import Gradients
from gradtool.runs.precision import precision_of
from gradtool.runs.run import Logging, Run
from gradtool.runs.snapshot import Snapshot
from gradtool.runs.spikes import HISTORY
from gradtool.runs.stability import STABILITY, Stability, StepStability, stability_in
from gradtool.series import median
from gradtool.signals import Signal

_FIRST_STEPS, _RECENT_STEPS = 8, HISTORY + 32  # the first steps give the baseline of the logits
# Steps between checks. The gap between verdicts grows with the run, since each one reads the whole history.
_SHORTEST_GAP, _USUAL_GAP = 10, 200
# Steps that a verdict must have lasted. A spike looks like a divergence until it ends, and a warm-up like a stall.
_MIN_DURATION = {"diverged": 20, "stalled": 50}
_LARGE_FACTOR, _FEW_SAMPLES = 10.0, 4
_SPIKES_PER_BLAME = 2  # after these, a spike is announced only if it is twice as large as any before
_MISSING = -math.inf


class LiveDiagnosis:
    """Keeps the history of the steps that the journal writes, and checks it. Only rank 0 gives a verdict."""

    def __init__(
        self, folder: OutputFolder, journal: Journal, policy: FaultPolicy, settings: Settings, rank: int
    ) -> None:
        self._folder, self._journal, self._policy = folder, journal, policy
        self._thresholds = Thresholds(spike_factor=settings.spike_factor)
        self._steps, self._values = array("q"), array("d")  # each step's loss, norm and learning rate
        self._first: list[tuple[int, StepStability]] = []
        self._recent: deque[tuple[int, StepStability]] = deque(maxlen=_RECENT_STEPS)
        self._dead_steps: deque[Snapshot] = deque(maxlen=2 * _USUAL_GAP)  # in a row, with no matrix gradient
        self._warning_rules = dict(WARNING_RULES)  # those that have not fired yet
        self._announced_factors: dict[str | None, list[float]] = {}  # of spikes, by blame
        self._quiet_until = -math.inf
        self._verdict_due = math.inf if rank else 2 * _SHORTEST_GAP  # a number of steps
        self._last_verdict: str | None = None

    @np.errstate(all="ignore")
    def add(self, snapshot: Snapshot) -> None:
        step = snapshot.step
        if self._steps and step <= self._steps[-1]:
            return
        self._remember(snapshot)
        if not self._policy.has_announced:  # after a fault, spikes and warnings are only its symptoms
            # The step after a rise may show that its batch was to blame.
            has_risen = any(stability.spike for _, stability in islice(reversed(self._recent), 2))
            if has_risen and step >= self._quiet_until:
                self._check_spike(step)
            if self._warning_rules and len(self._steps) % _SHORTEST_GAP == 1:
                self._check_warnings(step)
        if (count := len(self._steps)) >= self._verdict_due:
            self._check_verdict(snapshot)
            gap = max(2 * _SHORTEST_GAP, min(count // 4, _USUAL_GAP), count // 100)
            self._verdict_due += _SHORTEST_GAP if self._last_verdict else gap

    def _remember(self, snapshot: Snapshot) -> None:
        if not self._steps:
            self._first = self._start_of_resumed_run(snapshot.step)
        self._steps.append(snapshot.step)
        values = snapshot.loss, snapshot.norm, snapshot.lr
        self._values.extend(_MISSING if value is None else value for value in values)
        if len(self._recent) == _RECENT_STEPS and len(self._first) < _FIRST_STEPS:
            self._first.append(self._recent[0])
        self._recent.append((snapshot.step, snapshot.stability or StepStability()))
        if _has_no_matrix_gradient(snapshot):
            self._dead_steps.append(snapshot)
        else:
            self._dead_steps.clear()

    def _start_of_resumed_run(self, step: int) -> list[tuple[int, StepStability]]:
        """The journal's first steps, if this attempt resumes at a later one."""
        earlier = self._journal.earlier
        if (first := earlier.first_step) is None or step < first + _FIRST_STEPS:
            return []
        return [
            (line["step"], stability_in(line.get(STABILITY, {})))
            for line in earlier.lines(first, _FIRST_STEPS)
        ]

    def _run(self, count: int) -> Run:
        """The last `count` steps as a Run."""
        steps = np.array(self._steps[-count:])
        loss, norm, lr = (
            Signal(steps, values, "").where(values != _MISSING) or None
            for values in np.array(self._values[-3 * count :]).reshape(-1, 3).T
        )
        stability = Stability(
            [*self._first, *self._recent], os.path.join(self._folder.path, journal_name(None))
        )
        logging = Logging().marked(self._journal.marks)
        return Run(loss, norm, lr, None, None, precision_of(None, None), logging, stability=stability)

    def _check_spike(self, step: int) -> None:
        run = self._run(len(self._recent))
        if run.logging.has_moving_target or _is_lr_search(run):
            return
        facts = RunFacts(run, self._thresholds)
        current = (episode for episode in episodes_of(facts) if episode.steps[-1].step >= run.axis[-2:][0])
        episode = next(current, None)
        if episode is None or not self._is_notable(spike := spike_of(facts, episode), episode, step):
            return
        self._quiet_until = step + self._thresholds.window
        factors = self._announced_factors.setdefault(spike.blame, [])
        if len(factors) < _SPIKES_PER_BLAME or episode.peak.factor > 2 * max(factors):
            factors.append(episode.peak.factor)
            spike = with_batch(run, spike)
            if spike.batch:
                protect_batch(spike.batch)
            headline, lines = announcement(Phrases(run, can_resume=False), spike)
            say(headline, *lines)

    def _is_notable(self, spike: Spike, episode: Episode, step: int) -> bool:
        """Whether to announce a spike. A healthy run has hard batches too, and those are left to `diagnose`."""
        if episode.factor > _LARGE_FACTOR or spike.blame in ("optimizer", "attention"):
            return True
        lasted_one_step = (
            spike.blame == "data" and episode.steps[-1].step == spike.step == spike.last_step < step
        )
        samples_dominate = spike.stands_out and (spike.share or 0) > 0.5
        if episode.factor > self._thresholds.spike_factor:
            return lasted_one_step or (samples_dominate and len(spike.samples) <= _FEW_SAMPLES)
        return lasted_one_step and samples_dominate and len(spike.samples) == 1

    def _check_warnings(self, step: int) -> None:
        run = replace(self._run(len(self._recent)), loss=None, norm=None)
        if _is_lr_search(run):  # the search is meant to blow up
            self._recent.clear()
            return
        facts = RunFacts(run, self._thresholds)
        for kind, detect in list(self._warning_rules.items()):
            for event in detect(facts):
                del self._warning_rules[kind]
                evidence, advice = words_for(event, run)
                say(f"step {step}: {HEADLINES[kind]}", evidence, f"Try: {advice}")

    def _check_verdict(self, last: Snapshot) -> None:
        """Announces a divergence or a stall, once two checks in a row have found it."""
        # Only the rule for dead units needs per-tensor statistics, which are slow to go through.
        gradients = Gradients(list(self._dead_steps), None) if self._dead_steps else None
        precision = replace(precision_of(gradients, None), has_scaler=last.has_scaler)
        run = replace(self._run(len(self._steps)), gradients=gradients, precision=precision)
        verdict = examine(run).verdict
        is_bad = verdict.kind == "stalled" or (verdict.kind == "diverged" and not _may_rise_on_purpose(run))
        earlier, self._last_verdict = self._last_verdict, verdict.kind if is_bad else None
        if verdict.kind == earlier and is_bad and last.step - (verdict.step or 0) >= _MIN_DURATION[earlier]:
            self._verdict_due = math.inf
            evidence, advice = words_for(verdict, run)
            headline = f"step {last.step}: the run {verdict.kind} at step {verdict.step}"
            self._policy.announce(headline, [evidence, f"Try: {advice}" if advice else ""])


def _has_no_matrix_gradient(snapshot: Snapshot) -> bool:
    if 2 * snapshot.total.zeros < snapshot.total.numel:  # the usual case
        return False
    return not np.array(snapshot.columns()["max_abs"])[snapshot.layout.is_matrix].any()


def _may_rise_on_purpose(run: Run) -> bool:
    """Whether the loss may be a policy loss that rises to 0, that of a new task, or that of a learning rate search."""
    losses, window = run.loss.values if run.loss else np.zeros(0), _SHORTEST_GAP
    if len(losses) < 3 * window or not np.isfinite(losses[-1]):
        return False
    # After a blow-up the loss falls too, but from far above its start.
    is_falling = median(losses[-window:]) < min(0.9 * median(losses[-3 * window : -window]), 2 * losses[0])
    return bool(median(losses[:window]) < 0 or is_falling or _is_lr_search(run))


def _is_lr_search(run: Run) -> bool:
    """Whether the learning rate grows by the same factor at each step, as in a learning rate range test."""
    rates = run.lr.values[-_SHORTEST_GAP:] if run.lr else np.zeros(0)
    growth = np.diff(np.log(rates)) if len(rates) > 2 and rates.min() > 0 else np.zeros(1)
    return bool(growth.min() > 0.999 * growth.max() > 0)
