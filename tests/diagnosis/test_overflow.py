import math

import numpy as np
import pytest

from tests.diagnosis.made_up import (
    MadeUp,
    diagnose,
    findings_of,
    gradients_of,
    shows_no_fault,
    snapshot,
    spoil_forward,
    spoil_from,
    verdict_of,
)

FP16_MAX = 65504
VIEWS = ["scaled", "scaled, with the scale", "unscaled", "unscaled, with the scale"]


def under_scaler(sizes, view, scale=2.0**16, interval=2000, fault=lambda step, gradients: None):
    """Diagnoses a run as GradScaler would scale it. At size 1, a scale of 2^20 overflows."""
    run, scales, calm = MadeUp(sizes), [], 0
    for step, gradients in enumerate(run):
        fault(step, gradients)
        for values in gradients.values():
            values[np.abs(values) * scale > FP16_MAX] = np.inf
            values *= scale if view.startswith("scaled") else 1
        scales.append(scale)
        calm = calm + 1 if all(np.isfinite(values).all() for values in gradients.values()) else 0
        scale *= 0.5 if not calm else 2 if calm % interval == 0 else 1
    return run.diagnose(loss_scale=scales) if view.endswith("with the scale") else run.diagnose()


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("scale", "interval"), [(2.0**24, 2000), (2.0**12, 5), (2.0**16, 10)])
def test_a_working_scaler_is_healthy(view, scale, interval):
    diagnosis = under_scaler([1] * 68, view, scale, interval)
    assert shows_no_fault(diagnosis)
    assert {finding.kind for finding in diagnosis.findings} == {"scaler_overflow"}


@pytest.mark.parametrize("view", VIEWS)
def test_start_up_overflows_are_one_finding(view):
    assert findings_of(under_scaler([1] * 20, view, 2.0**24)) == [("scaler_overflow", 0)]


@pytest.mark.parametrize("view", VIEWS)
def test_a_bad_batch_may_overflow(view):
    diagnosis = under_scaler([1] * 20 + [50] + [1] * 20, view)
    assert shows_no_fault(diagnosis)
    assert ("scaler_overflow", 20) in findings_of(diagnosis)


@pytest.mark.parametrize("view", VIEWS)
def test_divergence_shows_through_the_falling_scale(view):
    diagnosis = under_scaler([1] * 25 + [40] * 20, view, 2.0**19)
    assert verdict_of(diagnosis) == ("diverged", 25)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("value", "steps"), [(math.nan, [20]), (math.inf, range(20, 40))])
def test_a_real_bug_is_no_overflow_even_near_the_limit(view, value, steps):
    def fault(step, gradients):
        if step in steps:
            spoil_from(gradients, "h.1.mlp.c_fc.weight", value)

    verdict = under_scaler([1] * 40, view, 2.0**21, fault=fault).verdict
    assert (verdict.kind, verdict.step, verdict.tensor) == ("nan_backward", 20, "h.1.mlp.c_fc.weight")


@pytest.mark.parametrize("view", [view for view in VIEWS if view != "unscaled"])
def test_an_inf_far_from_the_limit_is_a_bug_though_the_run_goes_on(view):
    def fault(step, gradients):
        if step == 20:
            gradients["h.1.mlp.c_fc.weight"][0, 0] = math.inf

    assert verdict_of(under_scaler([1] * 40, view, 2.0**12, fault=fault)) == ("nan_backward", 20)


@pytest.mark.parametrize(
    ("dtype", "size", "kind"),
    [("F16", 2**19, "inconclusive"), ("F16", 1, "nan_backward"), ("BF16", 2**19, "nan_backward")],
)
def test_one_dump_is_judged_by_its_finite_values(dtype, size, kind):
    gradients = gradients_of(size)
    gradients["lm_head.weight"][0, 0] = math.inf
    assert diagnose([snapshot(0, gradients, dtype)]).verdict.kind == kind


def test_a_bad_loss_is_never_an_overflow():
    run = MadeUp([2**19] * 20)
    run[12]["lm_head.weight"][0, 0] = math.inf
    assert shows_no_fault(run.diagnose())
    assert verdict_of(run.diagnose(loss=[2.0] * 12 + [math.inf] + [2.0] * 7)) == ("nan_forward", 12)


@pytest.mark.parametrize("view", VIEWS)
def test_a_few_inf_in_several_layers_are_an_overflow_if_the_run_goes_on(view):
    def fault(step, gradients):
        if step == 20:
            for name in ("h.0.mlp.c_fc.weight", "lm_head.weight"):
                gradients[name][0, 0] = math.inf

    diagnosis = under_scaler([1] * 40, view, 2.0**12, fault=fault)
    assert shows_no_fault(diagnosis)
    assert findings_of(diagnosis) == [("scaler_overflow", 20)]


@pytest.mark.parametrize(("size", "scale", "told"), [(1, 2**16, True), (2**16, 2**16, False), (1, 1, False)])
def test_a_scale_that_is_not_divided_out_is_admitted(size, scale, told):
    verdict = MadeUp([size] * 12).diagnose(loss_scale=[scale] * 12).verdict
    assert ("was not divided out" in verdict.evidence) == told


def test_a_logged_loss_of_zero_and_a_scale_of_one_prove_nothing():
    run = MadeUp([1] * 14)
    for gradients in run[12:]:
        spoil_forward(gradients)
    verdict = run.diagnose(loss=[2.0] * 12 + [0.0] * 2, loss_scale=[1.0] * 14).verdict
    assert verdict.kind == "nan_forward"
    assert "loss scale" not in verdict.evidence


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("bad_step", [40, 44, 47])
def test_a_nan_born_far_from_where_the_run_overflows_is_a_fault(view, bad_step):
    def fault(step, gradients):
        gradients["lm_head.weight"] *= 30 if step == bad_step else 100
        if step == bad_step:
            spoil_from(gradients, "h.1.mlp.c_fc.weight")

    verdict = under_scaler([1] * 90, view, 2.0**12, 8, fault).verdict
    assert (verdict.kind, verdict.step, verdict.tensor) == ("nan_backward", bad_step, "h.1.mlp.c_fc.weight")
