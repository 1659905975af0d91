"""`healthy` means that the run is learning: by its loss, or in reinforcement learning by its reward."""

import math
from dataclasses import replace

import numpy as np
import pytest

from gradtool.examination import examine
from gradtool.report.diagnosis import build_diagnosis
from gradtool.runs.assembly import assemble
from tests.diagnosis.made_up import MadeUp, diagnose, findings_of, log_of, noisy, verdict_of


def of_log(**columns):
    return diagnose(log=log_of(**columns))


@pytest.mark.parametrize(
    ("columns", "classes"),
    [
        ({"every": 500, "loss": noisy(np.linspace(0.686, 0.667, 12), [0.667] * 38, noise=0.007)}, 2),
        ({"every": 10, "loss": noisy([math.log(10)] * 80, noise=0.01)}, 10),
        ({"every": 10, "loss": noisy([4.0] * 300, noise=0.02)}, None),
        ({"every": 50, "loss": noisy(np.linspace(0.252, 0.25, 120), noise=1e-3)}, None),
        ({"loss": [4.81, 4.8354, 4.8354, 4.8354]}, None),
    ],
    ids=["the classes' prior", "guessing", "flat", "next to flat", "the same to the last digit"],
)
def test_a_loss_that_never_fell_is_stalled(columns, classes):
    verdict = of_log(**columns).verdict
    assert (verdict.kind, verdict.step, verdict.figures["classes"]) == ("stalled", 0, classes)


@pytest.mark.parametrize(
    "columns",
    [
        {"loss": noisy([4.0] * 60)},
        {"every": 10, "loss": noisy(np.linspace(1015, 1000, 300), noise=1e-4)},
        {"loss": [30, *noisy([math.log(5)] * 200, noise=0.01)]},
        {"every": 100, "loss": noisy([4.0] * 30, noise=0.3)},
        {"first": 90_000, "every": 10, "loss": noisy([4.0] * 300, noise=0.02)},
    ],
    ids=["short", "a slight fall", "one leap down", "noisy", "an excerpt"],
)
def test_one_that_may_yet_fall_or_may_have_is_inconclusive(columns):
    verdict = of_log(**columns).verdict
    assert (verdict.kind, verdict.figures["doubt"]) == ("inconclusive", "flat")


def test_a_nan_outranks_the_flat_loss_before_it():
    assert verdict_of(of_log(every=10, loss=noisy([4.0] * 300, noise=0.02) + [math.nan] * 9)) == (
        "nonfinite",
        3000,
    )


def test_gradients_with_no_loss_are_inconclusive():
    verdict = MadeUp([1] * 30).diagnose().verdict
    assert (verdict.kind, verdict.figures["doubt"]) == ("inconclusive", "no_loss")


def test_a_loss_that_rounds_to_0_now_and_then():
    loss = [0.25, 0.05, 0.04, 0.02, 0.014, 0.015, 0.012, 0, 0, 0, 0, 0.007, 0, 0, 0, 0, 0]
    assert verdict_of(of_log(loss=loss, grad_norm=np.geomspace(0.01, 1e-4, 17))) == ("healthy", None)


def test_two_first_losses_of_0_do_not_make_it_reinforcement_learning():
    assert verdict_of(of_log(loss=[0, 0, *noisy(np.linspace(2, 1, 18), [7] * 20)])) == ("diverged", 20)


def test_a_spike_of_the_loss_beside_a_calm_norm():
    loss = noisy(np.linspace(5.6, 5, 1000))
    loss[600] = 20
    assert findings_of(of_log(loss=loss, grad_norm=noisy([1] * 1000))) == [("spike", 600)]


def of_policy(**columns):
    steps = len(columns["reward"])
    run = assemble(log=log_of(loss=np.random.default_rng(0).normal(0, 0.01, steps), **columns))
    run = replace(run, logging=replace(run.logging, has_rewards=True))
    return build_diagnosis(run, examine(run))


@pytest.mark.parametrize("shift", [0, -1, 100])
def test_a_reward_that_rises(shift):
    reward = np.array(noisy(np.linspace(0.2, 0.8, 100), noise=0.1))
    verdict = of_policy(reward=reward * (100 if shift > 1 else 1) + shift).verdict
    assert verdict.kind == "healthy" and "reward rose" in verdict.evidence


def test_a_reward_that_collapses_comes_with_the_kl_and_the_entropy():
    verdict = of_policy(
        reward=noisy(np.linspace(0.2, 0.65, 150), [0.02] * 50),
        kl=[0.01] * 150 + [1.25] * 50,
        entropy=[1.0] * 150 + [0.05] * 50,
    ).verdict
    assert (verdict.kind, verdict.step) == ("diverged", 150)
    assert (
        "KL went from 0.01 to 1.25" in verdict.evidence and "entropy went from 1 to 0.05" in verdict.evidence
    )


def test_groups_whose_rewards_are_all_equal():
    verdict = of_policy(reward=[3.0] * 100, equal_rewards=[1.0] * 100, grad_norm=[0] * 100).verdict
    assert (verdict.kind, verdict.figures["reason"]) == ("stalled", "rewards")
    assert "detach" not in verdict.advice


def test_a_policy_that_has_solved_its_task_is_not_stalled():
    reward = [*np.linspace(0.2, 1, 60), *[1.0] * 40]
    verdict = of_policy(
        reward=reward, equal_rewards=[0.3] * 60 + [1] * 40, grad_norm=[1] * 60 + [0] * 40
    ).verdict
    assert verdict.kind == "healthy"


def test_a_flat_reward_is_inconclusive():
    assert of_policy(reward=noisy([0.5] * 600, noise=0.1)).verdict.figures["doubt"] == "flat"


def test_a_loss_that_is_leaving_that_of_guessing_is_not_stalled():
    assert verdict_of(of_log(every=10, loss=noisy(np.linspace(0.693, 0.64, 80), noise=0.005))) == (
        "healthy",
        None,
    )


@pytest.mark.parametrize("seed", range(20))
def test_sparse_rewards_are_no_collapse(seed):
    reward = np.random.default_rng(seed).random(100) < np.linspace(0.1, 0.3, 100)
    assert of_policy(reward=reward.astype(float)).verdict.kind in ("healthy", "inconclusive")


@pytest.mark.parametrize("start", [[5.07, 3.8], [5.07]])
def test_a_loss_that_falls_only_from_its_own_jump_is_not_healthy(start):
    """A fine-tune at 500 times its learning rate, which ends worse than the pretrained model."""
    later = noisy(np.linspace(9.5, 5.9, 34), noise=0.1)
    assert diagnose(log=log_of(loss=[*start, *later])).verdict.kind in ("inconclusive", "diverged")
    recovered = noisy(np.linspace(9.5, 2.5, 34), noise=0.1)
    assert diagnose(log=log_of(loss=[*start, *recovered])).verdict.kind == "healthy"
