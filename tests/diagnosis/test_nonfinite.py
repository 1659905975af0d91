import math

import numpy as np
import pytest

from tests.diagnosis.made_up import (
    SHAPES,
    MadeUp,
    diagnose,
    gradients_of,
    snapshot,
    spoil_all,
    spoil_forward,
    spoil_from,
    verdict_of,
)


@pytest.mark.parametrize("name", [name for name in SHAPES if name.startswith("h.")])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_one_dump_shows_where_it_was_born(name, value):
    gradients = gradients_of()
    spoil_from(gradients, name, value)
    verdict = diagnose([snapshot(7, gradients)]).verdict
    assert (verdict.kind, verdict.step, verdict.tensor) == ("nan_backward", 7, name)


def test_the_first_bad_step_decides():
    run = MadeUp([1] * 20)
    run[15]["h.1.mlp.c_fc.bias"][3] = math.nan
    spoil_forward(run[16])
    for gradients in run[17:]:
        spoil_all(gradients)
    diagnosis = run.diagnose()
    assert verdict_of(diagnosis) == ("nan_backward", 15)
    assert diagnosis.verdict.tensor == "h.1.mlp.c_fc.bias"
    assert not diagnosis.findings


def test_a_last_bad_step_is_blamed_though_the_run_outlived_one_like_it():
    run = MadeUp([1] * 20)
    for step in (5, 19):
        spoil_from(run[step], "h.1.mlp.c_fc.bias")
    assert verdict_of(run.diagnose(loss=[2.0] * 20)) == ("nan_backward", 19)


@pytest.mark.parametrize(
    ("spoil", "loss", "every", "kind"),
    [
        (spoil_forward, None, 1, "nan_forward"),
        (spoil_forward, math.nan, 1, "nan_forward"),
        (spoil_forward, 2.0, 1, "nan_backward"),
        (spoil_all, None, 1, "nan_everywhere"),
        (spoil_all, 2.0, 1, "nan_everywhere"),
        (spoil_all, math.nan, 1, "nan_forward"),
        (spoil_all, math.nan, 10, "nan_everywhere"),
    ],
)
def test_the_pattern_and_the_loss_give_the_kind(spoil, loss, every, kind):
    run = MadeUp([1] * 12, every)
    spoil(run[11])
    diagnosis = run.diagnose(loss=[loss and 2.0] * 11 + [loss])
    assert verdict_of(diagnosis) == (kind, 11 * every)
    assert ("may have begun" in diagnosis.verdict.evidence) == (every > 1)
    assert (diagnosis.verdict.tensor is None) == (kind != "nan_backward")


def test_an_unused_tensor_does_not_hide_a_forward_nan():
    gradients = gradients_of() | {"pooler.weight": np.zeros((8, 8)), "empty": np.zeros((0, 3))}
    spoil_forward(gradients)
    assert diagnose([snapshot(0, gradients)]).verdict.kind == "nan_forward"


def test_clipping_by_an_infinite_norm_keeps_the_origin():
    run = MadeUp([1] * 11 + [0])
    run[11]["h.1.mlp.c_fc.weight"][2, 2] = math.nan
    verdict = run.diagnose().verdict
    assert (verdict.kind, verdict.tensor) == ("nan_backward", "h.1.mlp.c_fc.weight")


def test_a_tied_head_is_not_blamed_for_its_embedding():
    gradients = gradients_of()
    spoil_from(gradients, "h.1.mlp.c_fc.weight")
    gradients["lm_head.weight"] = gradients["wte.weight"]
    assert diagnose([snapshot(0, gradients)]).verdict.tensor == "h.1.mlp.c_fc.weight"


def test_the_last_norm_of_a_tied_model_is_not_the_loss():
    gradients = gradients_of()
    head = gradients.pop("lm_head.weight")
    spoil_forward(gradients)
    gradients["wte.weight"] += head
    assert diagnose([snapshot(0, gradients)]).verdict.tensor == "ln_f.weight"


def test_the_smaller_share_decides_among_unknown_names():
    gradients = {name: np.ones((8, 8)) for name in ("zeta.weight", "mu.weight", "alpha.weight")}
    spoil_from(gradients, "mu.weight")
    assert diagnose([snapshot(0, gradients)]).verdict.tensor == "mu.weight"


def test_a_given_order_decides_when_nothing_else_can():
    gradients = {name: np.ones((8, 8)) for name in ("zeta.weight", "mu.weight", "alpha.weight")}
    gradients["zeta.weight"][:] = gradients["mu.weight"][:] = math.nan
    assert diagnose([snapshot(0, gradients)], order=["zeta", "mu", "alpha"]).verdict.tensor == "mu.weight"
    assert diagnose([snapshot(0, gradients, ordered=True)]).verdict.tensor == "mu.weight"
