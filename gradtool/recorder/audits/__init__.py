"""The audits, which find bugs in a training step that cause no NaN. A new one is a file and a line in `AUDITS`."""

from __future__ import annotations

from gradtool.recorder.audits.audit import Audit
from gradtool.recorder.audits.cleared_early import ClearedEarly
from gradtool.recorder.audits.clip_misplaced import ClipMisplaced
from gradtool.recorder.audits.eval_mode import EvalMode
from gradtool.recorder.audits.frozen_moves import FrozenMoves
from gradtool.recorder.audits.loss_input import LossInput
from gradtool.recorder.audits.no_gradient import NoGradient
from gradtool.recorder.audits.no_optimizer import NoOptimizer
from gradtool.recorder.audits.not_cleared import NotCleared
from gradtool.recorder.audits.replicas_differ import ReplicasDiffer
from gradtool.recorder.audits.rounded_away import RoundedAway
from gradtool.recorder.audits.same_batches import SameBatches
from gradtool.recorder.audits.schedule import Schedule
from gradtool.recorder.audits.stale_weights import StaleWeights
from gradtool.recorder.audits.state_lost import StateLost
from gradtool.recorder.audits.untied import Untied

AUDITS: tuple[type[Audit], ...] = (
    NoGradient,
    NoOptimizer,
    RoundedAway,
    NotCleared,
    ClearedEarly,
    ClipMisplaced,
    StaleWeights,
    ReplicasDiffer,
    SameBatches,
    FrozenMoves,
    Untied,
    Schedule,
    EvalMode,
    LossInput,
    StateLost,
)
