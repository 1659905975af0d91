"""One live recorder for each journal."""

import json
import os
import time
import warnings
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradtool as gt
from tests.gloo import on_ranks
from tests.storage.processes import python_process, without_locks
from tests.support import NAN, ROOT
from tests.training.layouts import Layout, Part

JOURNAL = "gradtool-journal.jsonl"

# For each line that it is given, it records a run whose norms and losses are all its own number.
RECORDER = """
import json, time, warnings, torch, gradtool
model = torch.nn.Linear(1, 1, bias=False)
model.weight.grad = torch.full((1, 1), float(sys.argv[1]))
gradtool.Recorder(model, sys.argv[2]).close() if sys.argv[2:] else None
print("ready")
for line in sys.stdin:
    folder, start = json.loads(line)
    time.sleep(max(start - time.time(), 0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        recorder = gradtool.Recorder(model, folder, every=4)
        for step in range(8):
            recorder.record(step, float(sys.argv[1]))
    print(json.dumps([str(warning.message) for warning in caught if warning.category is RuntimeWarning]))
"""


def ask(process, folder, start=0):
    process.stdin.write(json.dumps([str(folder), start]) + "\n")
    process.stdin.flush()


def answer(process):
    return json.loads(process.stdout.readline())


def record(recorder, model, steps, value):
    for step in steps:
        model.weight.grad = torch.full((1, 1), float(value))
        recorder.record(step, value)


def norms_in(folder):
    return gt.load_run(folder).steps()["grad_norm"]


def apart_in(folder):
    return sorted(folder.glob("gradtool-apart-*"))


@pytest.fixture
def model():
    return nn.Linear(1, 1, bias=False)


@pytest.fixture(scope="module")
def rivals(tmp_path_factory):
    with ExitStack() as stack:
        warm = tmp_path_factory.mktemp("warm")
        processes = [
            stack.enter_context(python_process(RECORDER, number, warm / str(number), cwd=ROOT))
            for number in (1, 2)
        ]
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2
        yield processes


@pytest.mark.filterwarnings("ignore:.*recorded apart")
def test_of_two_that_race_one_warns_and_records_apart(rivals, tmp_path):
    for race in range(20):
        folder, start = tmp_path / str(race), time.time() + 0.03
        for process in rivals:
            ask(process, folder, start)
        said = [answer(process) for process in rivals]
        assert sorted(map(len, said)) == [0, 1]
        loser, (apart,) = int(bool(said[1])), apart_in(folder)
        assert f"is recording to {folder}, so this run is recorded in {apart}" in said[loser][0]
        for home, number in ((folder, 2 - loser), (apart, 1 + loser)):
            assert norms_in(home) == [number] * 8
            assert gt.load_grads(home / "step_4.safetensors")["weight"].item() == number


def test_the_second_run_s_nan_is_kept_and_pointed_to(cli, rivals, model, tmp_path):
    ask(rivals[0], tmp_path)
    assert answer(rivals[0]) == []
    with (
        pytest.warns(RuntimeWarning, match=f"process {rivals[0].pid} on"),
        gt.Recorder(model, tmp_path) as second,
    ):
        record(second, model, range(3), NAN)
    (apart,) = apart_in(tmp_path)
    assert "NaN" in cli.json("diagnose", apart, code=1)["verdict"]["evidence"]
    first = cli("diagnose", tmp_path)
    assert (first.code, "NaN" in first.out) == (1, False)
    assert first.out.startswith("Verdict: stalled")  # its loss is constant
    assert str(apart) in first.err


def test_a_closed_recorder_lets_go_and_claims_again(rivals, model, tmp_path):
    recorder = gt.Recorder(model, tmp_path)
    recorder.close()
    record(recorder, model, [0], 5)
    ask(rivals[0], tmp_path)
    assert (len(answer(rivals[0])), len(apart_in(tmp_path))) == (1, 1)
    recorder.close()
    ask(rivals[1], tmp_path)
    assert answer(rivals[1]) == []
    with pytest.warns(RuntimeWarning, match="is recording to"), recorder:
        record(recorder, model, [1], 5)
    assert [5] in map(norms_in, apart_in(tmp_path))


@pytest.mark.filterwarnings("ignore:.*recorded apart")
def test_in_one_process_the_later_recorder_resumes(model, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        record(first := gt.Recorder(model, tmp_path), model, range(2), 1)
        record(second := gt.Recorder(model, tmp_path), model, range(2, 4), 2)
    assert norms_in(tmp_path) == [1, 1, 2, 2]
    with pytest.warns(RuntimeWarning, match="a later recorder of this process"):
        record(first, model, range(2, 5), 1)
    first.close()
    second.close()
    assert [norms_in(folder) for folder in (tmp_path, *apart_in(tmp_path))] == [[1, 1, 2, 2], [1, 1, 1]]


# It stops inside a dump, at the rename that would complete it.
KILLED = """
import torch, gradtool
model = torch.nn.Linear(1, 1, bias=False)
model.weight.grad = torch.ones(1, 1)
recorder = gradtool.Recorder(model, sys.argv[1], every=2)
recorder.record(1)
sys.addaudithook(lambda event, _: input("writing\\n") if event in ("os.rename", "os.link") else None)
recorder.record(2)
"""


def test_a_killed_recorder_leaves_no_lock_and_its_temporaries_are_cleared(model, tmp_path):
    with python_process(KILLED, tmp_path, cwd=ROOT) as killed:
        assert killed.stdout.readline() == "writing\n"
    assert list(tmp_path.glob(".*gradtool-tmp"))
    (tmp_path / ".gradtool-swap.json.tmp").touch()
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        with gt.Recorder(model, tmp_path) as recorder:
            record(recorder, model, [2], 3)
    assert os.listdir(tmp_path) == [JOURNAL]
    assert norms_in(tmp_path) == [1, 3]


def test_with_no_locks_it_says_so_and_records(tmp_path, tmp_path_factory):
    with python_process(RECORDER, 1, cwd=ROOT, env=without_locks(tmp_path_factory)) as process:
        assert process.stdout.readline() == "ready\n"
        ask(process, tmp_path)
        (notice,) = answer(process)
    assert "a second writer would go unnoticed" in notice
    assert norms_in(tmp_path) == [1] * 8


LAYOUTS = {"ddp": Layout(copies=2), "sharded": Layout(tensor=2), "stages": Layout(stages=2)}


def second_job(rank, folder):
    for name, layout in LAYOUTS.items():
        part = Part(layout, rank)
        with gt.Recorder(part.model, folder / name, every=1, per_rank=name == "ddp") as recorder:
            for step in range(2):
                recorder.record(step, part.backward(NAN if step and rank else 1))
        dist.barrier()


def test_the_ranks_of_a_second_job_move_together(model, tmp_path):
    with ExitStack() as stack:
        for name in LAYOUTS:
            record(stack.enter_context(gt.Recorder(model, tmp_path / name)), model, range(2), 1)
        on_ranks(2, second_job, tmp_path)
    for name in LAYOUTS:
        (apart,) = apart_in(tmp_path / name)
        assert sorted(os.listdir(tmp_path / name)) == [apart.name, JOURNAL]
        verdict = gt.diagnose(apart).verdict
        assert (verdict.kind, verdict.step) == ("nan_forward", 1)
