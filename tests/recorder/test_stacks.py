"""Each stack gets the journal, the dumps, the audits and the line of a NaN, as an unsharded run of its model does."""

import json
import math
import os
import subprocess
import sys
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import gradtool
from gradtool.recorder.hooks import in_backward
from gradtool.recorder.stacks.pieces import boxes_of_range
from gradtool.runs.fingerprints import WEIGHT_ENTRIES, fingerprints_in
from gradtool.training import live
from tests.recorder import stacked
from tests.recorder.loops import lines_in, recording
from tests.recorder.stacked import BAD_RANK, BAD_STEP, STACKS, STEPS, WORLD, world_of
from tests.support import ROOT
from tests.training.layouts import FSDP_RUNS

pytestmark = [
    pytest.mark.skipif(not FSDP_RUNS, reason="this torch's FSDP needs a GPU"),
    pytest.mark.timeout(1200),  # the first test waits for all the jobs
]

DUMPS = [
    f"{stack}/dumps"
    for stack in STACKS
    if not stack.startswith(("plain", "unknown", "tensor_loss")) and "fp16" not in stack
]
DUMPS += [
    f"{stack}/dumps+accumulated" for stack in ("fsdp1", "fsdp1_orig", "zero0", "zero1", "zero2", "zero3")
]
DUMPS += ["in_backward/dumps+large", "zero2/dumps+frozen_gc"]
DUMPS += [f"{stack}/manual+accumulated" for stack in ("fsdp1", "fsdp1_orig", "zero0", "zero2", "zero3")]
SCALED = [f"zero{stage}_fp16/dumps" for stage in (1, 2, 3)]
REPLAYED = ("fsdp1", "fsdp1_orig", "fsdp2", "tensor", "zero2", "zero3")
NANS = [
    f"{stack}/nan_{phase}"
    for stack in (*REPLAYED, "in_backward", "main_grad")
    for phase in ("forward", "backward")
]
NANS += [f"{stack}/nan_backward+large" for stack in ("fsdp1", "fsdp2", "tensor")]
NANS += [f"{stack}/nan_forward" for stack in ("fsdp1_no_shard", "fsdp1_bf16", "fsdp2_bf16", "fsdp2_tensor")]
NANS += ["zero0/nan_forward", "zero3_bf16/nan_forward", "zero2_fp16/nan_forward", "tensor/nan_on_one_shard"]
NANS += [f"{stack}/nan_backward+one_rank" for stack in (*REPLAYED, "tensor_loss")]
LOGGED = ["fsdp2/nan_backward+logs_norm", "fsdp2/nan_backward+logs_norm+guarded"]
NANS += ["tensor_loss/nan_backward", *LOGGED]
DUMPS += [f"{stack}/dumps+one_rank" for stack in (*REPLAYED, "fsdp2_in_backward")]
SKIPS = [f"{stack}/nan_backward+skip" for stack in (*REPLAYED, "zero2_offload", "in_backward")]
SURVIVED = ["fsdp1_scaler/nan_forward+always", "zero2/nan_backward+always", "zero3/nan_backward+always"]
AUDITED = ("fsdp1_orig", "fsdp2", "zero2", "zero3")
FAULTS = [
    f"{stack}/{cause}" for stack in (*AUDITED, "fsdp1") for cause in ("eval_mode", "same_batches", "schedule")
]
FAULTS += [f"{stack}/no_gradient" for stack in ("fsdp2", "zero2", "zero3", "main_grad")]
FAULTS += [
    "fsdp2/no_optimizer",
    "tensor/not_cleared",
    "zero2/clip_misplaced",
    "in_backward/clip_misplaced",
    "in_backward/eval_mode",
]
OTHERS = [
    "unknown/dumps",
    "fsdp2/nan_forward+absent",
    "zero3/nan_backward+large",
    "zero2/trainer",
    "zero3/trainer",
]
OTHERS += [
    "unknown_masters/dumps",
    "fsdp2/nan_forward+dropped+impatient",
    "fsdp1_scaler/nan_forward+repeated",
]
BARE = [job.replace("always", "bare") for job in SURVIVED]


def each(jobs):
    marked = [pytest.param(job, marks=[pytest.mark.stacks] * job.startswith("zero")) for job in jobs]
    return pytest.mark.parametrize("job", marked)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Gives a job's folder. The jobs of one library run together, so that it is imported once."""

    @cache
    def folder_of(is_deepspeed):
        folder, jobs = (
            tmp_path_factory.mktemp("stacks"),
            DUMPS + SCALED + NANS + SKIPS + SURVIVED + BARE + FAULTS + OTHERS,
        )
        command = [sys.executable, "-W", "ignore", "-m", "tests.recorder.stacked", folder]
        command += [job for job in jobs if job.startswith("zero") == is_deepspeed]
        subprocess.run(
            command,
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
            check=True,
        )
        return folder

    return lambda job: folder_of(job.startswith("zero")) / job


def messages_in(folder):
    """The lines that gradtool printed on any rank, and any sign of a crash."""
    lines = (line for file in sorted(folder.glob("stderr*")) for line in file.read_text().splitlines())
    return [line for line in lines if line.startswith(("gradtool", "Traceback", "Timeout"))]


def weights_in(folder):
    return [weight for file in sorted(folder.glob("weights*.pt")) for weight in torch.load(file)]


def unsharded(stack, case, *, weights=False):
    """The mean loss and the gradients of each step, on one process; or the weights that it starts from."""
    kind, micros = getattr(STACKS[stack], "func", STACKS[stack]), 2 if "accumulated" in case else 1
    world = -(-world_of(stack, case) // (WORLD if getattr(kind, "shares_batch", False) else 1))
    plain = stacked.Plain(stacked.Model(case), world * micros)
    plain.clips = getattr(kind, "clips", True)
    for step in range(5):
        losses = [
            stacked.loss_of(plain.model, step, rank, micro)
            for rank in range(world)
            for micro in range(micros)
        ]
        (loss := sum(losses) / len(losses)).backward()
        found = {
            name: (one.data if weights else one.grad).clone() for name, one in plain.model.named_parameters()
        }
        yield found if weights else (loss.item(), found)
        plain.step()


@each(DUMPS)
def test_the_journal_and_the_dumps_are_those_of_an_unsharded_run(run, job):
    folder, is_rough = run(job), "bf16" in job
    lines = lines_in(folder / "grads", "norm")
    assert [line["step"] for line in lines] == list(range(STEPS))
    assert (messages_in(folder) == []) != ("large" in job)  # its first step is over before `every` is known
    for line, (loss, gradients) in zip(
        lines[: 1 if is_rough else 5], unsharded(*job.split("/")), strict=False
    ):
        norm = math.hypot(*(gradient.double().norm() for gradient in gradients.values()))
        close = partial(pytest.approx, rel=0.01 if is_rough else 1e-4)
        assert (line["loss"], line["norm"]) == (None if "manual" in job else close(loss), close(norm))
        if line["step"] % 2 == 0 and not ("large" in job and line["step"] == 0):
            (path,) = [one for one in (folder / "grads").iterdir() if one.stem == f"step_{line['step']}"]
            dumped = {
                name: one.float() / (line["loss_scale"] or 1)
                for name, one in gradtool.load_grads(path).items()
            }
            assert list(dumped) == list(gradients)
            assert_close(dumped, gradients, rtol=0, atol=0.02 if is_rough else 1e-4)
    diagnosis = gradtool.diagnose(folder / "grads")
    assert diagnosis.verdict.kind == ("inconclusive" if "manual" in job else "healthy")  # it is given no loss
    assert not lines_in(folder / "grads", "fault")


@each([job for job in DUMPS if "bf16" not in job and "in_backward" not in job])
def test_the_weights_fingerprints_are_those_of_an_unsharded_run(run, job):
    first, second = lines_in(run(job) / "grads", "norm")[:2]
    (layout,), steps = lines_in(run(job) / "grads", "names")[:1], unsharded(*job.split("/"), weights=True)
    before, after = next(steps), next(steps)
    for at, name in enumerate(layout["names"]):
        indices = live.sample_indices(before[name].numel(), WEIGHT_ENTRIES)
        start, end = (weights[name].flatten()[indices].double() for weights in (before, after))
        scale = (before[name].numel() / len(indices)) ** 0.5
        norm, update = (
            fingerprints_in(line, len(layout["names"])).weights[row, at]
            for line, row in [(first, 0), (second, 2)]
        )
        assert (norm, update) == pytest.approx(
            [scale * one.norm().item() for one in (start, end - start)], rel=1e-3
        )


@each(SCALED)
def test_the_overflows_of_deepspeed_s_scaler_are_no_fault(run, job):
    folder = run(job)
    lines = lines_in(folder / "grads", "norm")
    assert (lines[0]["loss_scale"], lines[0]["norm"]) == (2**18, "NaN")
    first = next(line for line in lines if line["norm"] not in ("NaN", "Infinity"))
    model = stacked.Model("")  # no update has been made yet
    (sum(stacked.loss_of(model, first["step"], rank) for rank in range(WORLD)) / WORLD).backward()
    assert first["norm"] == pytest.approx(
        torch.nn.utils.get_total_norm([one.grad for one in model.parameters()]).item(), rel=0.01
    )
    assert (messages_in(folder), gradtool.diagnose(folder / "grads").verdict.kind) == ([], "healthy")


@each(["zero2/trainer", "zero3/trainer"])
def test_under_the_trainer_the_figures_are_those_of_its_log(run, job):
    folder = run(job)
    logged = gradtool.diagnose(folder / "out")
    history = json.loads((folder / "out" / f"checkpoint-{STEPS}" / "trainer_state.json").read_text())[
        "log_history"
    ]
    lines = lines_in(folder / "grads", "norm")
    assert [line["step"] for line in lines] == [entry["step"] for entry in history]
    for ours, theirs in (("norm", "grad_norm"), ("loss", "loss")):
        assert [line[ours] for line in lines] == pytest.approx([entry[theirs] for entry in history], rel=1e-3)
    assert (messages_in(folder), logged.verdict.kind) == ([], "healthy")


@each(NANS + SKIPS + SURVIVED)
def test_the_rank_that_computed_a_nan_names_its_line(run, job):
    folder, (stack, case) = run(job), job.split("/")
    diagnosis = gradtool.diagnose(folder / "grads")
    origin = next(one.origin for one in (diagnosis.verdict, *diagnosis.findings) if one.origin)
    assert origin.code.endswith("# born " + case.split("+")[0].removeprefix("nan_").replace("_", " ")), (
        messages_in(folder)
    )
    assert origin.module == "blocks.1"
    (line,) = [line for line in messages_in(folder) if " born " in line]
    is_of_one_rank = world_of(stack, case) != 1 and ("tensor" not in stack or "one_shard" in case)
    assert f"step {BAD_STEP}, rank {BAD_RANK}:" in line or not is_of_one_rank
    assert len(messages_in(folder)) <= 2  # a step that is survived is announced first


@each([f"{stack}/nan_forward" for stack in ("fsdp1", "fsdp1_orig", "fsdp2", "zero3")])
def test_the_gathered_weights_give_the_activations_of_whole_ones(run, job):
    gathered, whole = (
        gradtool.diagnose(run(one) / "grads").verdict.origin for one in (job, "fsdp1_no_shard/nan_forward")
    )
    assert gathered.inputs[0].max == pytest.approx(whole.inputs[0].max, rel=1e-4)


@each(SKIPS)
def test_a_skipped_step_leaves_the_weights_finite(run, job):
    assert all(weight.isfinite().all() for weight in weights_in(run(job)))
    assert lines_in(run(job) / "grads", "norm")[-1]["loss"] < lines_in(run(job) / "grads", "norm")[0]["loss"]


@each(SURVIVED)
def test_a_replay_leaves_the_training_as_it_was(run, job):
    weights = weights_in(run(job))
    assert weights
    assert_close(weights, weights_in(run(job.replace("always", "bare"))), rtol=0, atol=0)


@each(["fsdp2/nan_forward+absent", "zero3/nan_backward+large"])
def test_no_rank_replays_if_one_is_missing(run, job):
    verdict = gradtool.diagnose(run(job) / "grads").verdict
    assert (verdict.step, verdict.origin.obstacle) == (BAD_STEP, "absent")
    assert len(list(run(job).glob("weights*.pt"))) == WORLD


def test_a_rank_that_drops_its_loss_alone_says_why_it_has_no_line(run):
    folder = run("fsdp2/nan_forward+dropped+impatient")
    (incident,) = lines_in(folder / "grads", "incident", f"gradtool-journal.rank{BAD_RANK}.jsonl")
    assert (incident["action"], incident["origin"]["obstacle"]) == ("dropped", "alone")


@each(LOGGED)
def test_the_saved_batch_has_no_gathered_norm_and_nothing_of_the_next_step(run, job):
    (path,) = run(job).glob("grads/gradtool-batches/*")
    assert set(load_file(path)) == {"tokens", "is_bad", "cross_entropy.target", "rng.cpu"}


def test_tensor_parallel_s_own_gradients_are_named_if_they_are_not_cleared(run):
    (line,) = messages_in(run("tensor/not_cleared"))
    assert f"{len(list(stacked.Model('').parameters()))} tensors are updated with old gradients" in line


def test_repeated_nans_are_announced_once_for_all_ranks(run):
    assert (
        sum("only the journal" in line for line in messages_in(run("fsdp1_scaler/nan_forward+repeated"))) == 1
    )


def test_a_large_sparse_gradient_is_measured_within_backward(tmp_path, monkeypatch):
    monkeypatch.setattr(in_backward, "_MOST_GRADIENT_BYTES", 0)
    table = torch.nn.Embedding(10, 4, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), 0.1)
    table.weight.register_post_accumulate_grad_hook(lambda _: (optimizer.step(), optimizer.zero_grad())[0])
    with recording(tmp_path, optimizer):
        for _ in range(3):
            table(torch.tensor([1, 1, 2])).sum().backward()
    assert [line["norm"] for line in lines_in(tmp_path, "norm")] == pytest.approx([math.sqrt(20)] * 3)


@each(FAULTS)
def test_a_fault_is_named(run, job):
    verdict = gradtool.diagnose(run(job) / "grads").verdict
    assert (verdict.kind, verdict.figures.get("cause")) == ("miswired", job.split("/")[1])
    assert len(messages_in(run(job))) == 1


@each(["unknown/dumps", "unknown_masters/dumps"])
def test_an_unknown_stack_is_not_recorded(run, job):
    (line,) = messages_in(run(job))
    assert line.startswith("gradtool: this model is not recorded")
    assert not list(run(job).rglob("*.jsonl"))


@pytest.mark.parametrize("shape", [(), (7,), (3, 4), (2, 3, 4), (2, 1, 3, 2)])
def test_the_boxes_of_a_range_hold_its_entries_in_order(shape):
    whole = torch.arange(math.prod(shape)).view(shape)
    for start in range(whole.numel() + 1):
        for stop in range(start, whole.numel() + 1):
            boxes = (
                whole[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))]
                for box in boxes_of_range(shape, start, stop)
            )
            assert [entry for box in boxes for entry in box.flatten().tolist()] == list(range(start, stop))
