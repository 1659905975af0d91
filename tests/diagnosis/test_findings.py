import math

import pytest

from gradtool.diagnosis.thresholds import Thresholds
from tests.diagnosis.made_up import (
    SHAPES,
    MadeUp,
    diagnose,
    findings_of,
    gradients_of,
    shows_no_fault,
    snapshot,
    spoil_all,
    spoil_from,
)

LAYER = "h.1.mlp.c_fc.weight"


def only(diagnosis, kind):
    assert shows_no_fault(diagnosis)
    (finding,) = (finding for finding in diagnosis.findings if finding.kind == kind)
    return finding


@pytest.mark.parametrize("rows", [(50,), (3,), (55, 4)])
@pytest.mark.parametrize("name", ["wte.weight", "lm_head.weight"])
def test_spiking_rows_are_named(rows, name):
    run = MadeUp([1] * 30)
    for place, row in enumerate(rows):
        run[22][name][row] = 1 - 0.2 * place
    finding = only(run.diagnose(), "row_spike")
    assert (finding.step, finding.tensor, finding.rows) == (22, name, rows)


def test_a_new_row_that_takes_over_counts_though_the_norm_stays():
    run = MadeUp([1] * 30)
    run[22]["wte.weight"][:] = 0
    run[22]["wte.weight"][50] = 0.2
    assert only(run.diagnose(), "row_spike").rows == (50,)


def test_a_row_that_always_dominates_is_no_spike():
    run = MadeUp([1] * 22 + [10] + [1] * 10)
    for gradients in run:
        gradients["wte.weight"][0] *= 1000
    assert findings_of(run.diagnose()) == [("spike", 22)]


def test_rows_are_found_when_only_that_step_has_a_dump():
    run = MadeUp([1] * 30)
    run[22]["wte.weight"][50] = 1
    diagnosis = diagnose(
        run.snapshots(), row_norms=lambda one, name: run.row_norms(one, name) if one.step == 22 else None
    )
    assert only(diagnosis, "row_spike").rows == (50,)


def test_row_reads_are_bounded():
    run = MadeUp([1] * 300)
    for gradients in run[10::7]:
        gradients["wte.weight"][50] = 1
    run.diagnose()
    assert 0 < run.reads <= 11 * Thresholds().row_checks


@pytest.mark.parametrize("fault", ["zero", "stale", "missing"])
def test_a_dead_tensor(fault):
    run = MadeUp([1] * 30)
    frozen = run[20][LAYER]
    for gradients in run[20:]:
        gradients[LAYER] = frozen * (fault == "stale")
        if fault == "missing":
            del gradients[LAYER]
    finding = only(run.diagnose(), "dead")
    assert (finding.step, finding.tensor) == (20, LAYER)


@pytest.mark.parametrize(
    ("name", "is_routed"),
    [
        ("h.1.mlp.experts.3.w1.weight", True),
        ("h.1.mlp.expert_3.weight", True),
        ("h.1.shared_expert.weight", False),
    ],
)
def test_an_idle_expert_points_at_its_router(name, is_routed):
    run = MadeUp([1] * 30)
    for step, gradients in enumerate(run):
        gradients[name] = gradients[LAYER] * (step < 20)
    assert ("router" in only(run.diagnose(), "dead").advice) == is_routed


def test_a_cut_graph_is_one_finding_at_the_cut():
    run = MadeUp([1] * 30)
    for gradients in run[20:]:
        for name in list(SHAPES)[: list(SHAPES).index(LAYER) + 1]:
            gradients[name] *= 0
    assert only(run.diagnose(), "dead").tensor == LAYER


def test_an_idle_step_and_a_noise_only_bias_are_no_findings():
    run = MadeUp([1] * 30)
    for step, gradients in enumerate(run):
        gradients[LAYER] *= step % 4 > 1
        gradients["h.0.mlp.c_fc.bias"] *= 1e-9
    assert not run.diagnose().findings


@pytest.mark.parametrize("steps", [1, 20])
@pytest.mark.parametrize("scale", [1, 2**16])
def test_vanishing_names_the_last_faint_layer(steps, scale):
    run = MadeUp([scale] * steps)
    for gradients in run:
        for name in list(SHAPES)[: list(SHAPES).index(LAYER) + 1]:
            gradients[name] *= 1e-8
    assert only(run.diagnose(), "vanishing").tensor == LAYER


def ranks_of(steps, ranks=4):
    return [[gradients_of(seed=step * ranks + rank) for rank in range(ranks)] for step in range(steps)]


def diagnose_ranks(steps, reduced):
    snapshots = []
    for step, ranks in enumerate(steps):
        if reduced:
            snapshots.append(snapshot(step, {name: sum(one[name] for one in ranks) for name in SHAPES}))
        snapshots += [snapshot(step, gradients, rank=rank) for rank, gradients in enumerate(ranks)]
    return diagnose(snapshots)


@pytest.mark.parametrize("reduced", [False, True])
@pytest.mark.parametrize(("steps", "ranks", "first"), [(1, 4, 0), (25, 2, 15), (25, 4, 15)])
def test_a_loud_rank_is_a_finding_and_no_divergence(reduced, steps, ranks, first):
    run = ranks_of(steps, ranks)
    assert not diagnose_ranks(run, reduced).findings
    for step in range(first, steps):
        run[step][1] = gradients_of(50, seed=1000 + step)
    finding = only(diagnose_ranks(run, reduced), "bad_rank")
    assert (finding.step, finding.rank) == (first, 1)


@pytest.mark.parametrize("reduced", [False, True])
def test_the_rank_where_a_nan_was_born(reduced):
    run = ranks_of(12)
    spoil_from(run[10][2], LAYER, math.nan)
    for gradients in run[11]:
        spoil_all(gradients)
    diagnosis = diagnose_ranks(run, reduced)
    verdict = diagnosis.verdict
    assert (verdict.kind, verdict.step, verdict.tensor, verdict.rank) == ("nan_backward", 10, LAYER, 2)
    assert [(finding.kind, finding.rank) for finding in diagnosis.findings] == [("bad_rank", 2)]


def test_pipeline_stages_are_not_compared_but_all_are_watched():
    def stages(step, late_size):
        early, late = gradients_of(1, step), gradients_of(late_size, step)
        yield snapshot(step, {name: early[name] for name in list(SHAPES)[:8]}, rank=0)
        yield snapshot(step, {name: late[name] for name in list(SHAPES)[8:]}, rank=1)

    steady = [one for step in range(20) for one in stages(step, 10)]
    assert not diagnose(steady).findings
    rising = [one for step in range(20, 30) for one in stages(step, 1000)]
    assert diagnose(steady + rising).verdict.kind == "diverged"


def test_each_spike_keeps_its_rows_and_positions_are_no_token_ids():
    run = MadeUp([1] * 70)
    for seed, gradients in enumerate(run):
        gradients["wpe.weight"] = gradients_of(seed=seed + 99)["lm_head.weight"]
    run[39]["wte.weight"][[50, 51, 52]] = [[1.2], [1.1], [1.0]]
    run[58]["wte.weight"][60] = 4
    run[66]["wpe.weight"][7] = 4
    spikes = [one for one in run.diagnose().findings if one.kind == "row_spike"]
    assert [(one.step, one.rows) for one in spikes] == [(39, (50, 51, 52)), (58, (60,)), (66, (7,))]
    assert ["ids" in one.advice for one in spikes] == [True, True, False]
