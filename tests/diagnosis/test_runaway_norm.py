import math

import numpy as np
import pytest

from gradtool.diagnosis.thresholds import Thresholds
from gradtool.errors import UsageError
from tests.diagnosis.made_up import (
    MadeUp,
    diagnose,
    findings_of,
    shows_no_fault,
    spoil_forward,
    spoil_from,
    verdict_of,
)

CALM = [1.0] * 25


@pytest.mark.parametrize(
    "sizes",
    [
        CALM,
        np.geomspace(1, 100, 60),
        np.geomspace(100, 1, 30),
        np.linspace(0.05, 2, 40),
        [0.01, *CALM],
        np.exp(np.random.default_rng(0).normal(0, 0.7, 200)),
    ],
    ids=["flat", "growing", "decaying", "warm-up", "zero-initialised head", "noisy"],
)
@pytest.mark.parametrize("every", [1, 100])
def test_smooth_or_noisy_norms_show_no_fault(sizes, every):
    assert shows_no_fault(MadeUp(sizes, every).diagnose())


@pytest.mark.parametrize("every", [1, 100])
@pytest.mark.parametrize(
    "after", [[60] * 10, [50, 2, 80, 60, 2, 90, 70, 80], [4, 40, 900], np.geomspace(4, 1e9, 30)]
)
def test_a_large_lasting_rise_is_a_divergence(after, every):
    diagnosis = MadeUp([*CALM, *after], every).diagnose()
    assert verdict_of(diagnosis) == ("diverged", 25 * every)
    assert not diagnosis.findings


@pytest.mark.parametrize("burst", [[20], [1e4], [30, 20, 6], [9] * 7])
def test_a_rise_that_passes_is_a_spike(burst):
    diagnosis = MadeUp([*CALM, *burst, *CALM]).diagnose()
    assert shows_no_fault(diagnosis)
    assert findings_of(diagnosis) == [("spike", 25)]


def test_a_spike_at_the_end_is_not_judged():
    diagnosis = MadeUp([*CALM, 50]).diagnose()
    assert shows_no_fault(diagnosis)
    assert "too soon" in diagnosis.findings[0].evidence


def test_nan_after_a_rise_is_a_symptom():
    run = MadeUp([*CALM, 5, 300, 1, 1])
    spoil_from(run[27], "h.1.mlp.c_fc.weight")
    spoil_forward(run[28])
    assert verdict_of(run.diagnose()) == ("diverged", 25)


def test_a_spike_that_passed_does_not_take_the_blame():
    run = MadeUp([*CALM, 20, 1, 1, 1, 1])
    spoil_from(run[29], "h.1.mlp.c_fc.weight")
    diagnosis = run.diagnose()
    assert verdict_of(diagnosis) == ("nan_backward", 29)
    assert findings_of(diagnosis) == [("spike", 25)]


def test_a_run_can_blow_up_from_its_first_step():
    run = MadeUp([1, 40, 1e4, 1e12, 1])
    spoil_forward(run[4])
    assert verdict_of(run.diagnose()) == ("diverged", 1)


def test_a_spike_that_kills_the_units_is_a_divergence():
    run = MadeUp([*CALM, 40, *CALM])
    for gradients in run[26:]:
        for values in gradients.values():
            values[::2] = 0
    assert verdict_of(run.diagnose()) == ("diverged", 25)


def test_a_slow_creep_counts_once_it_is_huge():
    kind, step = verdict_of(MadeUp([*CALM, *np.geomspace(1, 1e6, 200)]).diagnose())
    assert kind == "diverged"
    assert 25 < step < 50


def test_the_loss_tells_a_new_level_from_a_divergence():
    run = MadeUp([*CALM, *[5] * 15])
    assert shows_no_fault(run.diagnose(loss=np.linspace(3, 2, 40)))
    assert verdict_of(run.diagnose(loss=[2.0] * 25 + [9.0] * 15)) == ("diverged", 25)


def test_a_jump_of_the_rate_explains_a_sudden_nan():
    run = MadeUp([*CALM, 1])
    spoil_forward(run[25])
    loss = [2.0] * 25 + [math.nan]
    assert verdict_of(run.diagnose(loss=loss, lr=[0.1] * 24 + [50, 50])) == ("diverged", 25)
    assert verdict_of(run.diagnose(loss=loss, lr=[0.1] * 26)) == ("nan_forward", 25)


def test_unfreezing_layers_is_no_divergence():
    run = MadeUp([1] * 45)
    for gradients in run[:25]:
        for name in list(gradients)[:-2]:
            del gradients[name]
    for gradients in run[25:]:
        gradients["wte.weight"] *= 20
    assert run.diagnose().verdict.kind == "inconclusive"


def test_salvaged_steps_stay_out_of_the_baseline():
    run = MadeUp([1] * 45)
    for gradients in run[5:30]:
        for name in list(gradients)[1:]:
            del gradients[name]
        gradients["wte.weight"] /= 10
    diagnosis = run.diagnose(partial=[5 <= step < 30 for step in range(45)])
    assert (shows_no_fault(diagnosis), diagnosis.findings) == (True, ())


def test_repeated_findings_collapse_to_the_largest():
    sizes = [*CALM, *(size for spike in range(10, 20) for size in (spike * 3, *[1] * 7))]
    (spike,) = MadeUp(sizes).diagnose().findings
    assert (spike.step, spike.figures["count"], spike.figures["steps"][:2]) == (97, 10, (25, 33))


def test_thresholds_are_used_and_checked():
    snapshots = MadeUp([*CALM, *[6] * 10]).snapshots()
    assert diagnose(snapshots, thresholds=Thresholds(runaway_factor=5)).verdict.kind == "diverged"
    assert shows_no_fault(diagnose(snapshots, thresholds=Thresholds(spike_factor=10)))
    with pytest.raises(UsageError, match="window"):
        Thresholds(window=0)


def test_convergence_after_a_spike_is_no_divergence():
    assert shows_no_fault(MadeUp([*CALM, 20, *np.geomspace(0.1, 1e-5, 30)]).diagnose())


@pytest.mark.parametrize("after", [[6] * 10, np.linspace(2, 12, 15), [*np.geomspace(1, 10, 12), *[10] * 30]])
def test_a_moderate_lasting_rise_is_inconclusive(after):
    """Sound runs have them too."""
    assert MadeUp([*CALM, *after]).diagnose().verdict.figures["doubt"] == "norm_rise"


def leaving_a_plateau(seed, steps=56):
    """The norm grows eightfold under much noise, and the loss falls but for one hard batch."""
    progress = np.clip((np.arange(steps) - 14) / 20, 0, 1)
    sizes = 8**progress * np.exp(np.random.default_rng(seed).normal(0, 0.25, steps))
    loss = 1.6 - 0.7 * progress
    loss[-8] = 1.9
    return sizes, loss


@pytest.mark.parametrize("seed", range(8))
def test_a_noisy_rise_while_the_model_learns_is_healthy(seed):
    sizes, loss = leaving_a_plateau(seed)
    assert MadeUp(sizes).diagnose().verdict.kind == "inconclusive"
    assert shows_no_fault(MadeUp(sizes).diagnose(loss=loss))


def test_a_harmless_rise_is_seldom_taken_for_the_onset_of_a_later_leap():
    runs = [MadeUp([*leaving_a_plateau(seed)[0][:36], *[5000] * 8]) for seed in range(20)]
    assert [verdict_of(run.diagnose()) for run in runs].count(("diverged", 36)) >= 17


@pytest.mark.parametrize("after", [[2, 4, 8], [4, 5], 1.6 ** np.arange(1, 10)])
def test_a_climb_into_nan_is_a_divergence(after):
    run = MadeUp([*CALM, *after, 1])
    spoil_forward(run[-1])
    assert verdict_of(run.diagnose()) == ("diverged", 25)


def test_a_few_last_steps_count_if_the_norm_stays_huge_or_units_die():
    assert verdict_of(MadeUp([*CALM, 200, 100, 100]).diagnose()) == ("diverged", 25)
    assert shows_no_fault(MadeUp([*CALM, 200, 100]).diagnose())
    run = MadeUp([*CALM, 1e6, 1, 1], every=50)
    assert shows_no_fault(run.diagnose())
    for gradients in run[25:]:
        for values in gradients.values():
            values[1:] = 0
    assert verdict_of(run.diagnose()) == ("diverged", 1250)
