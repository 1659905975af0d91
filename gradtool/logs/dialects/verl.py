"""verl's `step:3 - actor/pg_loss:0.01 - critic/rewards/mean:0.2` lines, and the same names in a tracker.

The actor's metrics are read. The critic's loss, gradient norm and learning rate are ignored.
"""

from __future__ import annotations

from gradtool.logs.columns import ENTROPY, GRAD_NORM, KL, LOSS, LR, REWARD
from gradtool.logs.dialects.hints import DialectHints
from gradtool.logs.table import Table

# Candidate columns, best first. The score is the reward before a KL penalty.
_NAMES = {
    LOSS: ("actor/pg_loss",),
    GRAD_NORM: ("actor/grad_norm",),
    LR: ("actor/lr",),
    REWARD: ("critic/rewards/mean", "critic/score/mean"),
    KL: ("actor/kl_loss", "actor/reward_kl_penalty", "critic/kl", "actor/ppo_kl"),
    ENTROPY: ("actor/entropy", "actor/entropy_loss"),
}


def read(table: Table) -> DialectHints | None:
    if "actor/pg_loss" not in table.columns:
        return None
    columns = {
        quantity: name for quantity, names in _NAMES.items() for name in names[::-1] if name in table.columns
    }
    critics = [name for name in table.names_of(LR, GRAD_NORM) if name not in columns.values()]
    return DialectHints(table.with_columns(dict.fromkeys(critics)), columns)
