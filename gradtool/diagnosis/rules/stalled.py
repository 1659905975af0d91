"""Detects that the weights are no longer being trained.

`stalled`: Until the end, the learning rate is 0, all gradients (or all weight matrices') are 0, a loss scaler skips
every step, or each group's rewards are equal.

A falling loss overrules most of these signs: logs round small rates to 0, and some log 0 for a norm that they
never computed.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradtool.diagnosis.events import CannotRun, Doubt, Event, SkipReason, Stalled
from gradtool.diagnosis.facts import RunFacts, lasting_from, longest_survived
from gradtool.series import final_stretch


def detect(facts: RunFacts) -> Iterator[Event]:
    run, limits, curve = facts.run, facts.limits, facts.curve
    if not (run.lr or run.norm or run.loss_scale or run.equal_rewards):
        raise CannotRun(SkipReason.RATE)
    reasons = {
        "rewards": (
            run.equal_rewards,
            lasting_from(run.equal_rewards, lambda shares: shares >= limits.equal_rewards_share),
        ),
        "lr": (run.lr, _zero_rate_from(facts)),
        "grad_norm": (run.norm, _zero_norm_from(facts)),
        "scaler": (run.norm or run.loss_scale, _skipping_from(facts)),
        "matrices": (run.norm, _zero_matrices_from(facts)),
    }
    for reason, (signal, step) in reasons.items():
        if signal is None or step is None:
            continue
        if reason != "matrices" and curve and curve.has_fallen(curve.signal.row_at(step)):
            continue
        # A policy that has learned its task gets the same reward for every answer, and so no gradient.
        if reason in ("rewards", "grad_norm") and curve and curve.name == "reward" and curve.has_fallen():
            continue
        # A scale that starts far too high takes some steps to come down.
        needed = limits.window if reason == "scaler" and step == run.axis[0] else limits.lasting_steps
        if len(signal) - signal.row_at(step) >= limits.lasting_steps and run.axis[-1] - step + 1 >= needed:
            scale = float(run.loss_scale.values[-1]) if reason == "scaler" and run.loss_scale else None
            yield Stalled(
                step=step,
                step_before=facts.step_before(step),
                reason=reason,
                last_step=int(signal.steps[-1]),
                final_scale=scale,
            )
        elif reason == "scaler" and not longest_survived(signal):
            yield Doubt(doubt="late_nonfinite", step=step)


def _zero_rate_from(facts: RunFacts) -> int | None:
    lr, step = facts.run.lr, lasting_from(facts.run.lr, lambda rates: rates == 0)
    if lr is None or step is None:
        return None
    before = lr.before(step).values
    if len(before) < 2 or before[-1] >= before.max() / 2:
        return step
    # A schedule may end at 0, and a rate that is logged with few digits steps down to 0 early.
    is_tail = lr.steps[-1] - step < facts.limits.level_share * (lr.steps[-1] - lr.steps[0])
    return None if is_tail or before[-1] == before[-2] else step


def _zero_norm_from(facts: RunFacts) -> int | None:
    step = lasting_from(facts.run.norm, lambda norms: norms == 0)
    if step is None or facts.has_converged(step):
        return None
    # Without a loss, a norm that faded gradually is taken for convergence.
    norms = facts.norm.before(step).values
    has_faded = len(norms) and norms[-1] * facts.limits.collapse_factor < norms.max()
    return None if has_faded and not facts.run.loss else step


def _zero_matrices_from(facts: RunFacts) -> int | None:
    """Returns the step from which only biases get gradients, as when all of a network's units have died."""
    gradients = facts.run.gradients
    if gradients is None or gradients.tensors.is_weight.sum() < 2 or not gradients.stored_norms[-1]:
        return None
    largest = gradients.table.norms.max(axis=1, initial=-np.inf, where=gradients.tensors.is_weight)
    if (row := final_stretch(largest == -np.inf)) is None or not gradients.finite[row:].all():
        return None
    step = int(gradients.steps[row])
    return None if facts.has_converged(step) else step


def _skipping_from(facts: RunFacts) -> int | None:
    """Returns the step from which a loss scaler skips every update, by the norm or else by a falling scale."""
    if facts.is_skipping:
        return facts.nonfinite_norm_from
    scale = facts.run.loss_scale
    if facts.run.norm or not scale or len(scale) < 2:
        return None
    row = final_stretch(np.append(False, (np.diff(scale.values) < 0) | (scale.values[1:] == 0)))
    return None if row is None or len(scale) - row < facts.limits.window else int(scale.steps[row])
