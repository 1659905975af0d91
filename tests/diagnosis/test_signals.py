"""NaN, Inf and stalls, as far as the loss, the norm and the rate show them."""

import numpy as np
import pytest

from tests.diagnosis.made_up import (
    MadeUp,
    diagnose,
    findings_of,
    log_of,
    noisy,
    shows_no_fault,
    spoil_forward,
    spoil_from,
    verdict_of,
)
from tests.support import INF, NAN

FALLING, FLAT = noisy(np.linspace(3, 2, 30)), noisy([2] * 30)
ONES = noisy([1] * 30)


def of_log(**columns):
    return diagnose(log=log_of(**columns))


@pytest.mark.parametrize(
    "columns",
    [
        {"loss": FALLING + [NAN] * 9},
        {"loss": [*FALLING, INF]},
        {"grad_norm": ONES + [NAN] * 9},
        {"loss": [*FALLING, 2.0] + [NAN] * 8, "grad_norm": ONES + [NAN] * 9},
        {"loss": [*FALLING, 2.0] + [0] * 8, "grad_norm": ONES + [NAN] * 9, "is_trainer": True},
        {"loss": FALLING + [0] * 9, "is_trainer": True},
        {"loss": FALLING + [NAN] * 20 + [2.0] + [NAN] * 9},
    ],
)
def test_a_nan_that_lasts(columns):
    diagnosis = of_log(**columns)
    assert verdict_of(diagnosis) == ("nonfinite", 30)
    assert not diagnosis.findings
    assert "fp16" not in diagnosis.verdict.advice


def test_a_blow_up_before_the_nan_is_the_cause():
    assert verdict_of(of_log(loss=[*FALLING, 30, NAN, NAN])) == ("diverged", 30)
    assert verdict_of(of_log(loss=[1.3, 6, 24, NAN])) == ("diverged", 1)


def test_one_high_step_before_a_backward_nan_is_no_divergence():
    run = MadeUp([0.9] * 48 + [5.7, 0.9])
    spoil_from(run[49], "h.1.mlp.c_fc.weight")
    for diagnosis in (run.diagnose(), run.diagnose(loss=noisy([2] * 50))):
        assert (*verdict_of(diagnosis), diagnosis.verdict.tensor) == (
            "nan_backward",
            49,
            "h.1.mlp.c_fc.weight",
        )


def test_overflows_and_a_spike_are_a_finding_each():
    norms = noisy([1] * 33, [INF, 1, INF, INF, 1, 1, INF, 1, 1, INF], 17, [0.6] * 35)
    diagnosis = of_log(grad_norm=norms, loss=noisy(np.linspace(3, 2, len(norms))))
    assert (diagnosis.verdict.kind, diagnosis.conclusive) == ("healthy", True)
    assert findings_of(diagnosis) == [("scaler_overflow", 33), ("spike", 43)]
    assert diagnosis.findings[0].figures["count"] == 5


def test_an_overflow_at_the_last_row():
    assert of_log(loss=[*FALLING, 2], grad_norm=[INF, *ONES[1:], INF]).conclusive
    assert of_log(loss=[*FALLING, 2], grad_norm=[*ONES, INF]).verdict.figures["doubt"] == "late_nonfinite"


@pytest.mark.parametrize(
    ("columns", "step", "reason"),
    [
        ({"loss": FLAT, "lr": [0] * 30}, 0, "lr"),
        ({"loss": FALLING + FLAT, "lr": [*np.linspace(1, 0.01, 30), *[0] * 30]}, 30, "lr"),
        ({"loss": FALLING + FLAT, "grad_norm": ONES + [0] * 30}, 30, "grad_norm"),
        ({"loss": [0] * 30, "grad_norm": [0] * 30, "is_trainer": True}, 0, "grad_norm"),
        ({"loss": FALLING + FLAT, "grad_norm": ONES + [INF] * 30}, 30, "scaler"),
        ({"loss": FLAT, "grad_norm": [NAN] * 30, "loss_scale": 2.0 ** -np.arange(-16, 14)}, 0, "scaler"),
        ({"loss": FLAT, "loss_scale": 2.0 ** -np.arange(-16, 14)}, 1, "scaler"),
    ],
)
def test_stalls(columns, step, reason):
    verdict = of_log(**columns).verdict
    assert (verdict.kind, verdict.step, verdict.figures["reason"]) == ("stalled", step, reason)


def test_dumps_of_zeros_are_a_stall_and_no_dead_layer():
    diagnosis = MadeUp([1] * 20 + [0] * 10).diagnose()
    assert (verdict_of(diagnosis), findings_of(diagnosis)) == (("stalled", 20), [])


@pytest.mark.parametrize(
    "columns",
    [
        {"loss": FALLING, "lr": [0] * 30},
        {"loss": FALLING, "grad_norm": [0] * 30},
        {"loss": FLAT * 4, "lr": [*np.linspace(1, 0.01, 114), *[0] * 6]},
        {"loss": FLAT * 4, "lr": np.round(np.linspace(3e-4, 0, 120), 4)},
        {"loss": np.geomspace(1, 1e-9, 60), "grad_norm": np.round(np.geomspace(1, 1e-9, 60), 4)},
    ],
    ids=["rounded rate", "norm not computed", "end of a schedule", "rounded schedule", "converged"],
)
def test_zeros_that_are_no_stall(columns):
    assert shows_no_fault(of_log(**columns))


def test_a_batch_whose_labels_are_all_ignored():
    once = MadeUp([1] * 20 + [0] + [1] * 9).diagnose(loss=[*FLAT[:20], NAN, *FLAT[:9]])
    assert (shows_no_fault(once), findings_of(once)) == (True, [("nan_loss", 20)])
    lasting = MadeUp([1] * 20 + [0] * 10).diagnose(loss=FLAT[:20] + [NAN] * 10)
    assert verdict_of(lasting) == ("nan_forward", 20)


def test_a_nan_loss_that_a_scaler_skipped_long_ago():
    run = MadeUp([1] * 60)
    spoil_forward(run[20])
    diagnosis = run.diagnose(loss=[*FLAT[:20], NAN, *FLAT, *FLAT[:9]])
    assert (shows_no_fault(diagnosis), findings_of(diagnosis)) == (True, [("nan_loss", 20)])


def test_the_trainer_s_finite_loss_proves_nothing():
    run = MadeUp([1] * 17)
    for gradients in run[12:]:
        spoil_forward(gradients)
    log = log_of(first=4, every=4, is_trainer=True, loss=[2.1, 2.0, 2.0, 0.0])
    assert verdict_of(diagnose(run.snapshots(), log)) == ("nan_forward", 12)


def test_a_recorded_loss_of_0_is_finite():
    run = MadeUp([1] * 12)
    spoil_forward(run[11])
    assert verdict_of(diagnose(run.snapshots(loss=[1.0] * 11 + [0.0]))) == ("nan_backward", 11)


def test_a_loss_that_ends_while_the_log_goes_on():
    diagnosis = of_log(loss=FALLING + [None] * 30, lr=[0.1] * 60)
    assert (diagnosis.conclusive, diagnosis.verdict.figures["doubt"]) == (False, "loss_ends")


def test_what_could_not_be_checked_is_listed():
    skipped = dict(of_log(grad_norm=ONES).skipped)
    assert "no loss" in skipped["lost_progress"]
    assert "per-tensor" in skipped["idle_tensors"]
    assert "spikes" not in skipped


@pytest.mark.parametrize(
    ("columns", "doubt"),
    [
        ({"loss": [*FALLING, 2.0], "grad_norm": [*ONES, NAN]}, "late_nonfinite"),
        ({"grad_norm": noisy([0.27] * 4, 0.6, 1.3, 3, [5] * 25)}, "norm_rise"),
        (
            {"loss": noisy(2400, 310, 45, [11.9] * 40), "grad_norm": noisy(900, 80, [0.02] * 41)},
            "collapsed_norm",
        ),
    ],
)
def test_signs_that_prove_nothing(columns, doubt):
    diagnosis = of_log(**columns)
    assert (diagnosis.conclusive, diagnosis.verdict.figures["doubt"]) == (False, doubt)


@pytest.mark.parametrize("rates", [[0] * 90, [1e-3] * 30 + [1e-4] * 30 + [0] * 30])
def test_a_rate_that_is_printed_with_four_decimals(rates):
    assert verdict_of(of_log(loss=noisy(np.linspace(1.6, 1, 25), [1] * 65), lr=rates)) == ("healthy", None)


def test_a_good_fit_does_not_round_to_0_from_a_hundredth():
    loss = noisy(np.geomspace(0.7, 0.01, 50))
    assert verdict_of(of_log(loss=loss + [0] * 20, is_trainer=True)) == ("nonfinite", 50)


def test_a_recorded_loss_that_is_always_0_hides_nothing():
    run = MadeUp([1] * 25)
    for gradients in run[21:]:
        spoil_from(gradients, "h.1.mlp.c_fc.weight")
    assert verdict_of(diagnose(run.snapshots(loss=[0.0] * 25))) == ("nan_backward", 21)


def test_a_network_in_which_only_a_bias_still_learns():
    run = MadeUp([1] * 40)
    for gradients in run[24:]:
        for name in gradients.keys() - {"h.2.mlp.c_fc.bias"}:
            gradients[name][:] = 0
    diagnosis = run.diagnose(loss=noisy(np.linspace(15, 9, 40)))
    assert (verdict_of(diagnosis), findings_of(diagnosis)) == (("stalled", 24), [])


def test_a_norm_that_fades_to_0_is_no_stall():
    assert shows_no_fault(of_log(grad_norm=[*np.geomspace(5e3, 5e-6, 15), *[0] * 30]))


def test_a_norm_that_is_logged_only_in_warnings():
    assert verdict_of(of_log(loss=FALLING, grad_norm=[None] * 4 + [NAN, None, None, NAN])) == (
        "healthy",
        None,
    )
    assert verdict_of(of_log(loss=[None] * 8 + [50], grad_norm=[NAN] * 9)) == ("nonfinite", 0)


def test_hidden_nans_with_one_finite_loss_among_them_are_no_fall():
    loss, norms = [*FALLING, *[0] * 6, 7.6, *[0] * 20], [*ONES, *[NAN] * 6, 8, *[NAN] * 20]
    assert verdict_of(of_log(loss=loss, grad_norm=norms, is_trainer=True)) == ("nonfinite", 30)
