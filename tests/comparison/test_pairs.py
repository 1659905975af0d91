"""Two recorded runs: where they part, and that rounding is no parting."""

import json
import shutil
from functools import cache

import pytest
import torch

import gradtool
from tests.comparison.trainings import STEPS, train
from tests.gloo import be_patient, on_two_ranks
from tests.support import ROOT
from tests.training.layouts import FSDP_RUNS

pytestmark = [
    pytest.mark.filterwarnings("ignore:the steps go back", "ignore:Seems like `optimizer.step"),
    pytest.mark.usefixtures("nothing_compiled"),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @cache
    def recorded(*switches, optimizer=(), **options):
        folder = tmp_path_factory.mktemp("run")
        train(folder, *switches, optimizer=dict(optimizer), **options)
        return folder

    return recorded


def side(*switches, **options):
    return switches, options


def adam(**options):
    return side(optimizer=tuple(options.items()))


def compared(run, first, second):
    return gradtool.compare(*(run(*switches, **options) for switches, options in (first, second)))


PLANTED = {
    "seed": (side(), side(seed=1), 0, "weights", "embed.weight", None, "different seeds"),
    "data": (side(), side("other_data", micro=2), 4, "batch", "input_ids", None, "different values"),
    "labels": (side(), side("swapped_labels"), 0, "batch", "input 3", None, "different values"),
    "epsilon of a norm": (side(), side(norm_eps=1e-6), 0, "forward", "norm", None, "LayerNorm"),
    "eval mode": (side(dropout=0.1), side("eval", dropout=0.1), 6, "forward", "drop", None, "Dropout"),
    "mean of means": (side(), side("mean_of_means", micro=4), 0, "loss", None, None, "accumulation is 1"),
    "mean of means, trimmed": (side(), side("mean_of_means", "trimmed", micro=4), 0, "loss", None, None, ""),
    "mean of means in bf16": (
        side("bf16"),
        side("bf16", "mean_of_means", micro=8),
        0,
        "loss",
        None,
        None,
        "",
    ),
    "undivided": (side(), side("undivided", micro=4), 0, "loss", None, 4, "4 micro-batches"),
    "undivided in bf16": (side(), side("undivided", "bf16", micro=2), 0, "loss", None, 2, "2 micro-batches"),
    "untied": (side(), side(untied=True), 0, "gradient", "head.weight", None, "has head.weight"),
    "detached": (
        side(),
        side(detached=True),
        0,
        "gradient",
        "mlp.2.bias",
        None,
        "The weights and the loss agree",
    ),
    "detached, beside a loop that divides its gradients": (
        side(),
        side("divided_by_hand", "detached_late", micro=4),
        6,
        "gradient",
        "mlp.2.bias",
        None,
        "The weights agree",
    ),
    "Adam's epsilon": (side(micro=2), adam(eps=1e-6), 0, "update", ..., None, "optimizer.eps is 1e-08"),
    "beta2": (side(), adam(betas=(0.9, 0.95)), 1, "update", ..., None, "optimizer.betas"),
    "weight decay": (side(), adam(weight_decay=0), 0, "update", ..., None, "optimizer.weight_decay"),
    "ascent": (side(), adam(maximize=True), 0, "update", ..., None, "optimizer.maximize"),
    "rate": (side(), adam(lr=0.03), 0, "update", None, 3, "ratio of the learning rates"),
    "scheduler": (side(), side("no_scheduler"), 4, "update", None, 1.01, "ratio of the learning rates"),
    "no unscale": (side("sgd"), side("sgd", "scaled"), 0, "update", None, 512, "loss scale of 512"),
    "spoiled": (side(), adam(lr=float("inf")), 0, "update", ..., None, ""),
}


@pytest.mark.parametrize("case", PLANTED)
def test_a_planted_difference(run, case):
    first, second, step, what, name, factor, words = PLANTED[case]
    for sides, expected in (((first, second), factor), ((second, first), factor and 1 / factor)):
        parting = compared(run, *sides).parting
        assert (parting.step, parting.what) == (step, what), parting.message
        assert name in (parting.name, ...) and parting.advice
        assert parting.factor == (expected and pytest.approx(expected, rel=0.01))
    assert words in compared(run, first, second).parting.message


ROUNDING = {
    "micro-batches": (side(), side(micro=4), "only by f32 rounding"),
    "their own padding": (side(), side("trimmed", micro=8), "only by f32 rounding"),
    "their own padding in bf16": (side("bf16"), side("bf16", "trimmed", micro=8), "only by bf16 rounding"),
    "checkpointing": (side(dropout=0.1), side(dropout=0.1, checkpointed=True), "agree exactly"),
    "bf16": (side(), side("bf16"), "only by bf16 rounding"),
    "fused": (side(), adam(fused=True), "only by f32 rounding"),
    "divided by hand": (
        side(steps=range(40)),
        side("divided_by_hand", micro=4, steps=range(40)),
        "f32 rounding",
    ),
    "clipped by hand": (side("sgd", "clipped"), side("sgd", "clipped_by_hand"), "The runs "),
    "other names": (side(), side("renamed"), "agree exactly"),
    "a longer run": (side(), side(steps=range(40)), f"over the {STEPS} steps that both have"),
}


@pytest.mark.parametrize("case", ROUNDING)
def test_rounding_is_no_parting(run, case):
    *sides, words = ROUNDING[case]
    for order in (sides, sides[::-1]):
        comparison = compared(run, *order)
        assert comparison.parting is None and words in comparison.headline, comparison


@pytest.mark.parametrize("into", ["the same folder", "a new folder"])
@pytest.mark.parametrize(
    ("lost", "switches", "first", "expected"),
    [
        (None, (), 5, None),
        (None, ("sgd",), 5, None),  # it has no count of its steps
        ("optimizer", (), 5, (5, "update")),
        ("model", (), 5, (5, "weights")),
        (None, (), 0, (5, "batch")),
    ],
)
def test_a_resumed_run(run, tmp_path, into, lost, switches, first, expected):
    state = train(tmp_path / "the same folder", *switches, steps=range(5))
    state.pop(lost, None)
    train(tmp_path / into, *switches, state=state, steps=range(first, first + 5))
    comparison = gradtool.compare(run(*switches), tmp_path / into)
    assert (comparison.parting and comparison.parting[:2]) == expected, comparison
    assert not expected or "was resumed at that step" in comparison.parting.message


def on_ranks(rank, folder):
    be_patient()
    jobs = ["ddp", "reduced_by_hand", "reduced_by_hand summed", "ddp mean_of_means"] + ["fsdp"] * FSDP_RUNS
    for job in jobs:
        train(folder / job, *job.split(), micro=2)


def test_ranks(run, tmp_path, cli):
    on_two_ranks(on_ranks, tmp_path)
    for job in ["ddp", "reduced_by_hand"] + ["fsdp"] * FSDP_RUNS:
        assert cli.json("compare", run(), tmp_path / job)["parting"] is None
    parting = cli.json("compare", run(), tmp_path / "ddp mean_of_means", code=1)["parting"]
    assert (parting["step"], parting["what"]) == (0, "loss")
    report = cli.json("compare", run(), tmp_path / "reduced_by_hand summed", code=1)
    parting = report["parting"]
    assert (parting["step"], parting["what"], parting["name"]) == (0, "gradient", None)
    assert parting["factor"] == pytest.approx(2) and "has 2 ranks" in parting["message"]
    assert {"name": "ranks", "values": [1, 2]} in report["settings"]


def test_different_seeds_are_compared_by_their_curves_and_layers(run):
    long = {"steps": range(40)}
    alike = gradtool.compare(run(**long), run(seed=1, **long))
    assert "Each layer's median gradient and update agree" in repr(alike)
    unlike = gradtool.compare(run(**long), run(seed=1, optimizer=(("lr", 0.001),), **long))
    assert "The curves separate at step" in repr(unlike)
    assert {layer.name for layer in unlike.layers if layer.update[0] > 2 * layer.update[1]} >= {
        "embed",
        "mlp.0",
    }


def test_a_recorder_that_the_loop_calls(tmp_path):
    for name, eps, replay in (("a", 1e-8, "auto"), ("b", 1e-8, False), ("c", 1e-4, False)):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters(), eps=eps)
        with gradtool.Recorder(model, tmp_path / name, replay=replay) as recorder:
            for step in range(4):
                optimizer.zero_grad()
                (loss := model(torch.randn(4, 8)).square().mean()).backward()
                recorder.record(step, loss)
                optimizer.step()
    assert gradtool.compare(tmp_path / "a", tmp_path / "b").parting is None
    comparison = gradtool.compare(tmp_path / "a", tmp_path / "c")
    assert comparison.parting[:2] == (0, "update") and ("optimizer.eps", (1e-8, 1e-4)) in comparison.settings


def test_journals_without_fingerprints_are_compared_by_their_loss_and_gradients(run, tmp_path):
    for name, folder in {"old": run(), "rounded": run("bf16"), "detached": run(detached=True)}.items():
        lines = map(json.loads, (folder / "gradtool-journal.jsonl").read_text().splitlines())
        new = ("weights", "inputs", "outputs", "start", "settings")
        text = "".join(
            json.dumps({key: line[key] for key in line if key not in new}) + "\n" for line in lines
        )
        (tmp_path / name).mkdir()
        (tmp_path / name / "gradtool-journal.jsonl").write_text(text)
    assert "bf16 rounding" in gradtool.compare(tmp_path / "old", tmp_path / "rounded").headline
    comparison = gradtool.compare(run(), tmp_path / "detached")
    assert comparison.parting[:3] == (0, "gradient", "mlp.2.bias") and not comparison.settings
    assert "weights" not in comparison.headline


def test_dumps_and_released_journals_agree_with_themselves(tmp_path):
    for folder in (ROOT / "sample_checkpoints/diverged_run", *(ROOT / "tests/stored/v1").glob("[dfs]*/")):
        assert gradtool.compare(folder, shutil.copytree(folder, tmp_path / folder.name)).parting is None
