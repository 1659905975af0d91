"""Turns each kind of event into sentences: the evidence, and advice that fits the run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradtool.diagnosis import events
from gradtool.report.wording import divergence, early_warnings, faults, findings, incidents, no_cause, spikes
from gradtool.report.wording.phrases import Phrases, Words
from gradtool.runs.run import Run

_WORDS: dict[type[events.Event], Callable[[Phrases, Any], Words]] = {
    events.Healthy: no_cause.healthy,
    events.Doubt: no_cause.doubt,
    events.Crash: no_cause.crash,
    events.ReportedNan: faults.reported_nan,
    events.Diverged: divergence.diverged,
    events.NanBackward: faults.nan_backward,
    events.NanForward: faults.nan_forward,
    events.NanEverywhere: faults.nan_everywhere,
    events.NanUpdate: faults.nan_update,
    events.NonfiniteState: faults.nan_update,
    events.Nonfinite: faults.nonfinite,
    events.Stalled: faults.stalled,
    events.NeverLearned: faults.never_learned,
    events.LossRise: findings.loss_rise,
    events.Spike: spikes.spike,
    events.AttentionGrowth: early_warnings.attention_growth,
    events.LogitDrift: early_warnings.logit_drift,
    events.LargeUpdate: early_warnings.large_update,
    events.RowSpike: findings.row_spike,
    events.ScalerOverflow: findings.scaler_overflow,
    events.NanLoss: findings.nan_loss,
    events.Dead: findings.dead,
    events.Vanishing: findings.vanishing,
    events.BadRank: findings.bad_rank,
    events.BadState: findings.bad_state,
    events.Abandoned: findings.abandoned,
    events.JumpAtRestart: findings.jump_at_restart,
    **dict.fromkeys((events.Audited, events.Miswired), incidents.audited),
    **dict.fromkeys(
        (
            events.RecordedNanUpdate,
            events.EndedAtNanLoss,
            events.EndedAtNanGradients,
            events.RecordedBadState,
        ),
        incidents.unexplained,
    ),
}


def words_for(event: events.Event, run: Run, *, can_resume: bool = False) -> Words:
    """Returns the evidence and advice for an event. `can_resume` says that a good checkpoint exists."""
    phrases = Phrases(run, can_resume=can_resume)
    words = _WORDS[type(event)](phrases, event)
    if run.loss and run.loss.derivation and "loss" in words.evidence:
        words = words._replace(evidence=f"{words.evidence} The loss is {run.loss.derivation}.")
    return incidents.with_origin(phrases, event, event.incident, words) if event.incident else words
