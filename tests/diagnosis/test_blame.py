"""The blame of made-up spikes, whose evidence is given."""

import json
from dataclasses import replace

import numpy as np
import pytest

from gradtool.runs.stability import SampleShare, SpikeRecord, StepStability, stability_in
from tests.diagnosis.made_up import MadeUp, diagnose, log_of, noisy

STEPS, AT, NONE = 160, 100, {}
LEADER = SpikeRecord(8, (SampleShare(None, 3, 0.9), SampleShare(None, 1, 0.02)), 0.01, clip=1.0)
EVEN = SpikeRecord(8, (SampleShare(None, 3, 0.14), SampleShare(None, 1, 0.13)), 0.12)


def series(usual, changes):
    return [changes.get(step, 1) * value for step, value in enumerate(noisy([usual] * STEPS))]


def diagnosis_of(
    norms=NONE,
    losses=NONE,
    record=LEADER,
    updates=NONE,
    moments=NONE,
    logit=lambda step: 5.0,
    ratio=lambda step: 0.01,
    logsumexp=lambda step: 3.0,
):
    """The dicts have factors by step. An update is that of its own step."""
    sizes, ratios = series(0.1, updates), series(1.0, moments)
    snapshots = MadeUp(series(1.0, norms)).snapshots(loss=series(2.0, losses), lr=[1e-3] * STEPS)
    stabilities = (
        StepStability(
            sizes[step - 1],
            ratio(step - 1),
            "fc.weight",
            ratios[step - 1],
            ("fc.weight",),
            {"attn": logit(step)},
            logsumexp(step),
            spike=record if step in (norms or losses) else None,
        )
        for step in range(STEPS)
    )
    return diagnose([replace(one, stability=own) for one, own in zip(snapshots, stabilities, strict=True)])


def spikes_of(diagnosis):
    return [finding for finding in diagnosis.findings if finding.kind == "spike"]


def growing(step):
    return 1.08**step


BUILD_UP = {AT + at: 3.5 * 1.5**at for at in range(12)}


@pytest.mark.parametrize(
    "evidence,blame",
    [
        ({"norms": {AT: 10}}, "data"),
        ({"norms": {AT: 10}, "record": EVEN}, None),
        ({"norms": {AT: 10}, "record": SpikeRecord()}, "data"),
        ({"losses": {AT: 1.4}, "record": EVEN}, "data"),
        ({"norms": {AT: 10}, "logit": growing}, "attention"),
        ({"norms": {AT: 10}, "logit": lambda step: 3000.0}, "data"),
        ({"norms": {AT: 10}, "losses": {AT: 1.4}, "logit": growing}, "data"),
        ({"norms": {AT: 10}, "moments": {AT - 3: 4}, "updates": {AT - 3: 2}}, "optimizer"),
        ({"norms": {AT: 10}, "moments": {AT - 3: 4}}, "data"),
        ({"norms": {AT: 10}, "moments": {AT: 6}, "updates": {AT: 4}}, "data"),
        ({"updates": {AT: 10}, "moments": {AT: 6}}, "optimizer"),
        ({"norms": BUILD_UP | {AT - 1: 2.3}}, None),
        ({"norms": BUILD_UP | {AT - 1: 2.3}, "moments": {AT + 9: 5}, "updates": {AT + 9: 2}}, "optimizer"),
    ],
)
def test_the_blame_follows_the_evidence(evidence, blame):
    (spike,) = spikes_of(diagnosis_of(**evidence))
    assert spike.figures["blame"] == blame and spike.step in {AT, min(evidence.get("norms", [AT]))}


def test_a_small_rise_with_no_blame_is_no_spike():
    assert not spikes_of(diagnosis_of({AT: 2.5}, record=EVEN)) and spikes_of(diagnosis_of({AT: 2.5}))


def test_each_blame_is_one_finding_with_all_its_steps():
    steps = list(range(30, 150, 8))
    diagnosis = diagnosis_of(dict.fromkeys([*steps, 157], 10), moments={155: 5}, updates={155: 2})
    data, optimizer = spikes_of(diagnosis)
    assert (data.figures["steps"], data.figures["period"], optimizer.figures["steps"]) == (
        tuple(steps),
        8,
        (157,),
    )


@pytest.mark.parametrize(
    "losses,outcome,step",
    [
        ({}, "unharmed", None),
        (dict.fromkeys(range(AT + 3, AT + 25), 1.2), "recovered", AT + 25),
        (dict.fromkeys(range(AT + 3, STEPS), 1.2), "stayed", None),
    ],
)
def test_harm_that_comes_some_steps_later_is_seen(losses, outcome, step):
    figures = spikes_of(diagnosis_of({AT: 10}, losses))[0].figures
    assert (figures["loss_outcome"], figures["loss_recovered_at"]) == (
        outcome,
        step and pytest.approx(step, abs=1),
    )


@pytest.mark.parametrize("every,row", [(1, 48), (10, 50)])
def test_a_log_alone_shows_a_jump_of_the_rate(every, row):
    rates = np.linspace(1e-5, 1e-3, 100)
    norms = noisy([1] * 50, 20, [1] * 49)
    assert spikes_of(diagnose(log=log_of(every=every, grad_norm=norms, lr=rates)))[0].figures["blame"] is None
    rates[row:] *= 4
    figures = spikes_of(diagnose(log=log_of(every=every, grad_norm=norms, lr=rates)))[0].figures
    assert (figures["blame"], figures["jump_step"]) == ("optimizer", row * every)


@pytest.mark.parametrize(
    "ratio,warns",
    [
        (lambda step: 0.08, True),
        (lambda step: 2 / (step + 2), False),
        (
            lambda step: 2 / (step - 69) if step >= 70 else 0.01,
            False,
        ),  # a matrix of zeros that is unfrozen late
    ],
)
def test_a_matrix_that_grows_from_zero_gets_no_warning(ratio, warns):
    assert [finding.kind for finding in diagnosis_of(ratio=ratio).findings] == ["large_update"] * warns


def test_the_journal_keeps_the_figures():
    figures = StepStability(
        0.1, 0.2, "a", 3.0, ("a", "b"), {"attn": 7.0}, -4.0, "head", LEADER._replace(epoch=(1, 9))
    )
    assert stability_in(json.loads(json.dumps(figures.as_record()))) == figures


@pytest.mark.parametrize("norm,blame", [(4, None), (40, "data")])
def test_a_divergence_is_blamed_on_its_batch_only_after_a_large_spike(norm, blame):
    losses = {step: 4 - 3 * step / AT for step in range(AT + 1)} | dict.fromkeys(range(AT + 1, STEPS), 6)
    verdict = diagnosis_of({AT: norm}, losses).verdict
    assert (verdict.kind, verdict.step, verdict.figures["blame"]) == ("diverged", AT, blame)


def test_each_spike_is_dated_by_its_gradient_and_not_by_the_update_before_it():
    updates, moments = {59: 5, 119: 5}, {59: 6, 119: 6}
    (spike,) = spikes_of(diagnosis_of({60: 10, 120: 20}, updates=updates, moments=moments))
    assert (spike.step, spike.figures["steps"]) == (120, (60, 120))


@pytest.mark.parametrize("rank", [2, None])
def test_spikes_that_one_rank_leads_name_it(rank):
    record = LEADER._replace(largest=(SampleShare(rank, 3, 0.9), SampleShare(0, 1, 0.02)))
    (spike,) = spikes_of(diagnosis_of({60: 10, 120: 20}, record=record))
    assert (spike.rank, "rank" in spike.figures["shared"]) == (rank, rank is not None)
    assert ("always on rank 2." in spike.evidence) == (rank is not None)


@pytest.mark.parametrize("since,is_reported", [(AT - 40, True), (AT - 1, True), (AT + 10, False)])
def test_an_early_warning_that_begins_after_a_divergence_is_a_symptom(since, is_reported):
    losses = {step: 4 - 3 * step / AT for step in range(AT)} | dict.fromkeys(range(AT, STEPS), 6)
    diagnosis = diagnosis_of(
        losses=losses,
        logit=lambda step: 500.0 if step >= since else 5.0,
        ratio=lambda step: 0.08 if step >= since else 0.01,
        logsumexp=lambda step: -40.0 if step >= since else 3.0,
    )
    assert (diagnosis.verdict.kind, diagnosis.verdict.step) == ("diverged", AT)
    warnings = {"attention_growth", "logit_drift", "large_update"}
    assert {finding.kind for finding in diagnosis.findings} & warnings == (warnings if is_reported else set())


def test_a_jump_of_the_rate_just_after_the_onset_gives_the_rate_to_return_to():
    losses = noisy(np.linspace(4, 1, AT), [6] * 60)
    verdict = diagnose(log=log_of(loss=losses, lr=[2e-5] * (AT + 2) + [4e-3] * 58)).verdict
    assert (verdict.step, verdict.figures["lr_jump_step"]) == (AT, AT + 2)
    assert "held near 2e-05, not 0.004" in verdict.advice
