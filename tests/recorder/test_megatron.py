"""Megatron Core's own norm is the oracle for the journal, and a run with no split for the dumps."""

import json
import math
import os
import subprocess
import sys

import pytest
from torch.testing import assert_close

import gradtool
from tests.recorder.test_stacks import messages_in, weights_in
from tests.support import ROOT

pytestmark = pytest.mark.stacks

SPLIT = ("one", "data", "tensor", "distributed", "bf16", "fp16", "tensor_distributed", "experts")
# A last stage waits for the first at its first backward pass, which cannot come before that is over.
JOBS = [*(f"{layout}/dumps" for layout in SPLIT), "stages/dumps+impatient"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    command = [sys.executable, "-W", "ignore", "-m", "tests.recorder.megatron_runs", folder, *JOBS]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    subprocess.run(
        [*command, "stages/bare", "distributed/not_cleared"], cwd=ROOT, env=environment, check=True
    )
    return folder


def journals(folder):
    return [[json.loads(line) for line in path.open()] for path in sorted(folder.glob("grads/*.jsonl"))]


def first_dump(folder):
    return {
        name: one for path in folder.glob("grads/step_0*") for name, one in gradtool.load_grads(path).items()
    }


@pytest.mark.parametrize("job", JOBS)
def test_each_tensor_counts_once(runs, job):
    stages = [[line for line in lines if "norm" in line] for lines in journals(runs / job)]
    norms = [math.hypot(*(line["norm"] for line in step)) for step in zip(*stages, strict=True)]
    assert norms == pytest.approx(json.loads((runs / job / "norms0.json").read_text()), rel=1e-5)
    assert stages[0][0]["loss"] == pytest.approx(math.log(32), rel=0.02)
    assert (messages_in(runs / job), gradtool.diagnose(runs / job / "grads").verdict.kind) == ([], "healthy")


@pytest.mark.parametrize(
    ("layout", "whole"), [("tensor", "one"), ("distributed", "data"), ("tensor_distributed", "data")]
)
def test_a_dump_joins_to_the_whole_gradients(runs, layout, whole):
    assert_close(first_dump(runs / layout / "dumps"), first_dump(runs / whole / "dumps"))


def test_stages_name_their_layers_as_the_whole_model_does(runs):
    staged, whole = first_dump(runs / "stages" / "dumps+impatient"), first_dump(runs / "one" / "dumps")
    assert {name: one.shape for name, one in staged.items()} == {
        name: one.shape for name, one in whole.items()
    }


def test_the_weights_are_as_without_gradtool(runs):
    weights = weights_in(runs / "stages" / "bare")
    assert weights
    assert_close(weights_in(runs / "stages" / "dumps+impatient"), weights, rtol=0, atol=0)


def test_a_buffer_that_is_not_zeroed_is_named(runs):
    verdict = gradtool.diagnose(runs / "distributed" / "not_cleared" / "grads").verdict
    assert (verdict.kind, verdict.figures["cause"]) == ("miswired", "not_cleared")
