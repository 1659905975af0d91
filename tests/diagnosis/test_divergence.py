import numpy as np
import pytest

from tests.diagnosis.made_up import MadeUp, diagnose, findings_of, log_of, noisy, verdict_of

SEEDS = range(8)


def fall(first, last, steps):
    return last + (first - last) * np.exp(-5 * np.arange(steps) / steps)


def of_log(**columns):
    return diagnose(log=log_of(**columns))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_can_be_ruined_at_its_second_row(seed):
    diagnosis = of_log(
        loss=noisy([1.3, 6, 24, 17, 12], [9] * 55, seed=seed), grad_norm=noisy([8, 14, 36, 7, 5], [1] * 55)
    )
    assert verdict_of(diagnosis) == ("diverged", 1)
    assert diagnosis.verdict.figures["peak_loss"] == pytest.approx(24, rel=0.1)
    assert "resume" not in diagnosis.verdict.advice.lower()
    assert not diagnosis.findings


@pytest.mark.parametrize("seed", SEEDS)
def test_a_rise_through_the_warm_up_gives_the_rate_at_its_onset(seed):
    rates = np.minimum(np.arange(70) / 30, 1) * 0.02
    verdict = of_log(
        loss=noisy(np.linspace(4.3, 7, 30), [7] * 40, seed=seed),
        grad_norm=noisy(np.geomspace(0.6, 10, 30), [1.5] * 40),
        lr=rates,
    ).verdict
    assert verdict.kind == "diverged"
    assert 1 <= verdict.step <= 12
    assert verdict.figures["lr"] == rates[verdict.step]
    assert f"{rates[verdict.step]:.3g}" in verdict.advice
    assert "warm-up" not in verdict.advice


DEAD = {
    "from scratch, and still below its start": (fall(10.8, 3, 200), [7.4] * 60),
    "early from scratch": (fall(10.8, 5.5, 40), [11, 9, 8], [7.3] * 60),
    "a classifier back at chance": (fall(0.69, 0.3, 60), [0.69] * 30),
    "after a huge first loss": (np.geomspace(1000, 1, 80), [50] * 40),
    "after one huge first row": ([50, *fall(1, 0.48, 180)], [2.3] * 120),
    "far below a first loss that fell at once": (
        np.append(np.geomspace(40, 0.05, 10), fall(0.05, 0.02, 110)),
        [0.25] * 180,
    ),
    "a negative loss": (fall(-0.4, -1.5, 60), [-0.45] * 30),
    "through zero": (fall(2, -3, 60), [4] * 10),
    "with calm gradients": ([2] * 25, [9] * 15),
    "stopped after three rows": (fall(3, 2, 30), [6, 9, 14]),
    "late, and level again after its peak": (fall(3, 0.8, 7000), [30, 9], [2.1] * 300),
    "late in a long run": (fall(10, 2, 50_000), [7] * 40),
}


@pytest.mark.parametrize("name", DEAD)
@pytest.mark.parametrize("unit", [1, 1e-6, 1e6])
def test_a_lasting_setback_is_dated_whatever_the_unit(name, unit):
    losses = np.array(noisy(*DEAD[name])) * unit
    assert verdict_of(of_log(loss=losses, grad_norm=[1] * len(losses))) == ("diverged", len(DEAD[name][0]))


def test_a_slow_drift_is_a_divergence():
    kind, step = verdict_of(of_log(loss=noisy(fall(10, 2, 2000), np.linspace(2, 8, 3000))))
    assert kind == "diverged"
    assert 1900 < step < 2300


SOUND = {
    "near zero, and a little up again": (np.geomspace(2, 0.01, 80), [0.027] * 30),
    "a spike that passed": (fall(10, 3, 100), [9, 8, 6, 5, 4, 3.5], [3] * 40),
    "an early blow-up, and then learning": ([2.3, 9, 14, 5], fall(2.3, 0.4, 80)),
    "restarts of the rate": (
        fall(2.3, 0.2, 60),
        fall(0.7, 0.15, 60),
        fall(0.6, 0.1, 60),
        fall(0.55, 0.1, 30),
    ),
    "a running mean that starts low": (np.linspace(1.3, 2.5, 12), fall(2.5, 1.37, 48)),
    "a spike at the second row": ([12, 22, 12.5, 9.7], np.linspace(8.4, 7.4, 15)),
    "passing the loss of guessing on its way down": (np.linspace(4, 2.3, 100), np.linspace(2.4, 2.2, 300)),
    "a first mean that was not yet full": ([0.098], np.geomspace(4.9, 0.1, 300)),
    "five epochs": ([1.2, 0.7, 0.53, 0.45, 0.4],),
    "a fall of 4% over a long run": (np.linspace(1.42, 1.36, 900),),
    "a negative loss that falls": (fall(1, -2, 60),),
    "a loss that rounds to 0": (np.round(np.geomspace(2, 1e-7, 80), 4),),
    "a hard last batch": (fall(3, 1, 60), [2.9]),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_runs(name):
    assert verdict_of(of_log(loss=noisy(*SOUND[name]))) == ("healthy", None)


@pytest.mark.parametrize("noise", [0.1, 0.5, 1.2])
def test_noise_alone_is_no_divergence_and_seldom_learning(noise):
    kinds = [
        of_log(loss=noisy([1] * (20 + 7 * seed), noise=noise, seed=seed)).verdict.kind for seed in range(60)
    ]
    assert set(kinds) <= {"inconclusive", "healthy"} and kinds.count("healthy") <= 4


def test_a_norm_that_rises_twentyfold_while_the_loss_falls():
    norms = noisy([0.27] * 4, [0.6, 1.3, 3], [5] * 25)
    loss = noisy(np.geomspace(0.8, 0.05, 32))
    for diagnosis in (of_log(loss=loss, grad_norm=norms), MadeUp(norms).diagnose(loss=loss)):
        assert (diagnosis.verdict.kind, diagnosis.conclusive, findings_of(diagnosis)) == ("healthy", True, [])


@pytest.mark.parametrize(
    ("parts", "doubt"),
    [
        (([3, 2.5, 2],), "too_short"),
        (([2] * 60,), "flat"),
        (([6e-7], np.tile([-0.01, 0.02, -0.03], 9), np.linspace(-0.01, -1e-4, 60)), "rewards"),
        ((fall(3, 2, 60), [9]), "late_rise"),
        ((fall(10, 2, 500), [110, 60, 30, 12, 9, 7, 6, 5]), "late_rise"),
        (([2] * 40, [2.6] * 40), "mild_rise"),
        (([0.69, 3, 5, 1.2], [0.69] * 50), "guessing"),
        (([0, 0], np.linspace(0.001, 0.04, 50)), "rewards"),
        ((fall(3, 2, 30), [0] * 20), "zero_loss"),
        (([1.7] * 3, [4.1, 5.9, 4.2, 2.3, 3.3], [1.7] * 6), "flat"),
        ((1e19, np.geomspace(1e9, 2e6, 190), [4e15, 1e12, 1e10, 1e9]), "late_rise"),
        (([np.log(2)] * 60,), "guessing"),
        (([44, 2.6], [2.32] * 40), "guessing"),
        ((-(np.linspace(0, 120, 50) ** 2) - 0.1,), "unbounded"),
    ],
)
def test_what_cannot_be_told_is_inconclusive(parts, doubt):
    diagnosis = of_log(loss=noisy(*parts, noise=0.01))
    assert (diagnosis.verdict.kind, diagnosis.conclusive) == ("inconclusive", False)
    assert diagnosis.verdict.figures["doubt"] == doubt


@pytest.mark.parametrize(
    "parts", [(np.linspace(1.6, 1.25, 30), [1.62] * 40), ([2] * 40, [5, 3.5], [2.7] * 40)]
)
def test_a_mild_setback_counts_if_it_lost_all_progress_or_overshot(parts):
    assert verdict_of(of_log(loss=noisy(*parts, noise=0.01))) == ("diverged", len(parts[0]))


def test_the_layers_that_moved_first_are_named():
    run = MadeUp([1] * 26 + [20] * 14)
    run[25]["h.1.mlp.c_fc.weight"] *= 30
    verdict = run.diagnose(loss=noisy([2] * 26, [9] * 14)).verdict
    assert (verdict.kind, verdict.step, verdict.tensor) == ("diverged", 25, "h.1.mlp.c_fc.weight")
    assert verdict.figures["layers"] == ("h.1.mlp.c_fc",)


@pytest.mark.parametrize("sizes", [[1] * 25 + [2, 4, 8, 16] + [30] * 8, [1] * 25 + [2] * 15])
def test_the_size_of_the_gradients_changes_nothing(sizes):
    small, large = (MadeUp([size * factor for size in sizes]).diagnose() for factor in (1, 1000))
    assert verdict_of(small) == verdict_of(large)
    assert small.verdict.figures.get("peak_step") == large.verdict.figures.get("peak_step")


@pytest.mark.parametrize("rise", [[], np.linspace(2.5, 4.5, 300)])
def test_a_language_model_s_first_fall_does_not_excuse_a_later_rise(rise):
    diagnosis = of_log(loss=noisy(np.geomspace(11.9, 3, 50), np.linspace(3, 2.5, 950), rise, [4.5] * 500))
    assert diagnosis.verdict.kind == "diverged"
    assert 1000 <= diagnosis.verdict.step <= 1000 + len(rise) / 3


@pytest.mark.parametrize(("peak", "kind"), [(0.1, "inconclusive"), (0.5, "diverged")])
def test_a_warm_restart_is_no_divergence_but_a_hotter_one_is(peak, kind):
    rates = [*np.linspace(0.1, 0.001, 100), *np.linspace(peak, 0.9 * peak, 15)]
    diagnosis = of_log(loss=noisy(np.geomspace(2.3, 0.2, 100), np.linspace(1.4, 1.3, 15)), lr=rates)
    assert (diagnosis.verdict.kind, diagnosis.conclusive) == (kind, kind == "diverged")


def test_a_long_calm_run_is_not_told_to_start_again():
    advice = of_log(loss=noisy([2] * 500, [9] * 100), lr=[1e-4] * 600).verdict.advice
    assert advice.startswith("Go back to before step 500")
    assert "data" in advice


def test_a_run_that_fell_back_before_it_blew_up_died_the_first_time():
    loss = noisy(np.linspace(1.6, 0.7, 40), [1.6] * 27, [40] * 30)
    assert verdict_of(of_log(loss=loss)) == ("diverged", 40)


@pytest.mark.parametrize(
    "after",
    [
        np.linspace(46, 12, 26).tolist() + np.linspace(12, 20, 30).tolist(),
        [44, 12.4, 40, 39, 30] + [12.1] * 40,
    ],
)
def test_a_blow_up_after_which_nothing_is_learned_is_dated_at_its_first_leap(after):
    assert verdict_of(of_log(loss=noisy([12.5, 12.5], after, noise=0.01))) == ("diverged", 2)


def test_a_short_run_that_explodes_at_a_steady_rate():
    assert verdict_of(of_log(loss=2 * 30.0 ** np.arange(7))) == ("diverged", 1)


@pytest.mark.parametrize(
    ("losses", "figure"),
    [([3.0, 3.1, 3.5, 4.4, 4.9], "4.9"), ([0.8, 0.5, 0.3, 0.2, 0.12, 0.3, 0.5, 2.4], "2.4")],
)
def test_a_rise_in_a_few_rows_is_stated(losses, figure):
    verdict = of_log(loss=losses).verdict
    assert verdict.kind != "healthy" and figure in verdict.evidence


@pytest.mark.parametrize(
    "parts",
    [
        (np.geomspace(0.83, 0.12, 9), np.linspace(0.12, 0.33, 12), [0.3] * 22, [0.17] * 17),
        (fall(9, 5, 40), [30] * 140, fall(8, 4, 300)),
    ],
)
def test_a_long_rise_that_came_back_is_a_finding(parts):
    diagnosis = of_log(loss=noisy(*parts))
    assert diagnosis.verdict.kind == "healthy" and "loss_rise" in dict(findings_of(diagnosis))


def test_a_level_that_wanders_in_a_long_run_is_no_divergence():
    for seed in SEEDS:
        levels = np.repeat(noisy([0.04] * 40, noise=0.15, seed=seed), 50)
        assert of_log(first=600_000, loss=noisy(levels, noise=0.2, seed=seed)).verdict.kind != "diverged"


def test_the_figures_of_a_verdict_are_in_the_log():
    for parts in (fall(4.86, 2, 80),), (fall(4.86, 2, 80), [9] * 30):
        losses = noisy(*parts, noise=0.1)
        verdict = of_log(loss=losses).verdict
        figures = {name: value for name, value in verdict.figures.items() if "loss" in name}
        assert figures["first_loss"] == losses[0] and set(figures.values()) <= set(losses)
        assert f"{losses[0]:.3g}" in verdict.evidence


@pytest.mark.parametrize("loss", [[np.nan] * 9, noisy([2] * 2, [9] * 20)])
def test_an_excerpt_gets_no_advice_about_the_start(loss):
    for first, is_about_the_start in ((0, True), (5426, False)):
        advice = of_log(first=first, loss=loss).verdict.advice
        assert ("first batches" in advice or "Start again" in advice) == is_about_the_start


def test_a_noisy_blow_up_that_ends_at_twice_its_first_loss():
    loss = noisy([2.9, 4.4, 7], np.geomspace(9, 22, 18), np.geomspace(10, 6.3, 9), noise=0.22, seed=1)
    assert verdict_of(of_log(loss=loss)) == ("diverged", 1)
