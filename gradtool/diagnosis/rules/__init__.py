"""One file for each rule. Its `detect` takes RunFacts, and yields events or raises CannotRun. No rule reads a file.

In a rule's docstring, a paragraph that begins with a kind or a doubt in backticks and a colon is its entry in
docs/diagnosis.md. Run docs/make_reference.py after changing one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from gradtool.diagnosis.events import Event
from gradtool.diagnosis.facts import RunFacts
from gradtool.diagnosis.rules import (
    abandoned,
    attention_growth,
    audits,
    bad_rank,
    bad_state,
    coverage,
    crash,
    divergence,
    idle_tensors,
    incidents,
    large_update,
    learning,
    logit_drift,
    loss_rise,
    never_learned,
    nonfinite_gradients,
    nonfinite_signals,
    nonfinite_weights,
    rate_jump,
    restart,
    row_spike,
    runaway_norm,
    spike,
    stalled,
    survived_nonfinite,
)

Rules = Mapping[str, Callable[[RunFacts], Iterable[Event]]]

# The keys name the checks in a report's `skipped` list.
VERDICT_RULES: Rules = {
    "lost_progress": divergence.detect,
    "runaway_norm": runaway_norm.detect,
    "rate_jump": rate_jump.detect,
    "nonfinite_gradients": nonfinite_gradients.detect,
    "nonfinite_signals": nonfinite_signals.detect,
    "crash": crash.detect,
    "incidents": incidents.detect,
    "spoiled_weights": nonfinite_weights.detect,
    "stalled": stalled.detect,
    "coverage": coverage.detect,
    "never_learned": never_learned.detect,
    "learning": learning.detect,
}
# The recorder also runs these during training.
WARNING_RULES: Rules = {
    "attention_growth": attention_growth.detect,
    "logit_drift": logit_drift.detect,
    "large_update": large_update.detect,
}
# These run once the verdict is known, so that they can leave out its symptoms.
FINDING_RULES: Rules = {
    **WARNING_RULES,
    "spikes": spike.detect,
    "loss_rise": loss_rise.detect,
    "row_spikes": row_spike.detect,
    "survived_nonfinite": survived_nonfinite.detect,
    "idle_tensors": idle_tensors.detect,
    "bad_ranks": bad_rank.detect,
    "bad_state": bad_state.detect,
    "abandoned": abandoned.detect,
    "audits": audits.detect,
    "restarts": restart.detect,
}
