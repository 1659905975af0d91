"""What ranks learn from each other about a step, and that one which stays away holds nobody up."""

import json
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed._tensor import DTensor, Partial, Replicate
from torch.distributed.device_mesh import init_device_mesh

import gradtool as gt
from gradtool.recorder.ranks import Timeouts
from gradtool.training import store_all_gather
from gradtool.training.store_all_gather import StoreAllGather
from tests.gloo import on_ranks
from tests.recorder.loops import Net, adam, lines_in, plain_loss, recording, root_of_zero, train
from tests.support import INF, NAN
from tests.training.layouts import FSDP_RUNS

WORLD = 3
SHORT, AMPLE = 0.2, 60  # seconds of patience: for a rank that never comes, and for those that do


def ddp(**options):
    return nn.parallel.DistributedDataParallel(nn.Linear(2, 1), **options)


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (WORLD,)))


def backward(model, factor=1.0):
    model.zero_grad()
    (model(torch.ones(1, 2)).sum() * factor).backward()


def be_impatient():
    Timeouts.brief = Timeouts.to_dump = SHORT


def together(rank, folder):
    losses = [[1.0, 2.0, 6.0], [0.1, None, 0.1], [1.0, INF, NAN], *[[1.0] * 3] * 300]
    keys = dist.distributed_c10d._get_default_store().num_keys
    before = keys()
    with gt.Recorder(model := ddp(), folder) as recorder:
        for step, row in enumerate(losses):
            backward(model)
            recorder.record(step, row[rank])
    return keys() - before


def one_has_a_recorder(rank, folder):
    be_impatient()
    model = ddp()
    for step in range(12):
        backward(model, NAN if step == 11 else 1)
        if rank == 0:
            gt.Recorder(model, folder).record(step, 0.5)


def one_records(rank, folder):
    be_impatient()
    with gt.Recorder(model := ddp(), folder) as recorder:
        for step in range(12):
            backward(model, NAN if step == 11 else 1)
            if rank == 0:
                recorder.record(step, 0.5)


def one_is_late(rank, folder):
    """It records each step only after the others have gone on, so a wait for it would never end."""
    with gt.Recorder(model := ddp(), folder) as recorder:
        for step in range(4):
            backward(model)
            if rank == 2:
                dist.barrier()
            recorder.record(step, 10.0 * step + rank)
            if rank != 2:
                dist.barrier()


def one_skips_a_step(rank, folder):
    be_impatient()
    with gt.Recorder(model := ddp(), folder) as recorder:
        for step in range(6):
            backward(model)
            if (rank, step) != (2, 1):
                recorder.record(step, 10.0 * step + rank)
            dist.barrier()


def one_hangs_at_a_nan(rank, folder):
    be_impatient()
    model = nn.parallel.DistributedDataParallel(Net(root_of_zero))
    optimizer = adam(model)
    with recording(folder, optimizer):
        train(model, optimizer, steps=3)
        plain_loss(model, 3).backward()
        if rank == 2:
            dist.barrier()
        else:
            optimizer.step()
    if rank != 2:
        dist.barrier()


def sweep(rank, folder):
    """Two trainings in one job."""
    Timeouts.brief = 2
    groups = [dist.new_group([0]), dist.new_group([1, 2])]
    model = ddp(process_group=groups[rank > 0])
    dist.barrier()
    with gt.Recorder(model, folder / str(rank > 0), per_rank=True) as recorder:
        for step in range(2 + (rank > 0)):
            backward(model)
            recorder.record(step, float(rank))


def a_shard_is_missing(rank, folder):
    be_impatient()
    model = sharded(nn.Linear(2, 1))
    model.weight.grad = torch.ones_like(model.weight)
    if rank == 0:
        with gt.Recorder(model, folder, every=1) as recorder:
            recorder.record(0)


def partial_sums(rank, folder):
    mesh, model = init_device_mesh("cpu", (WORLD,)), nn.ParameterDict()
    model["gain"] = nn.Parameter(DTensor.from_local(torch.ones(2), mesh, [Replicate()]))
    model["gain"].grad = DTensor.from_local(torch.tensor([1.0, 4 * (rank == 1)]), mesh, [Partial()])
    with gt.Recorder(model, folder, every=2) as recorder:
        recorder.record(0)
        with mock.patch("torch.distributed._functional_collectives.all_reduce", None):
            recorder.record(1)


def one_reads_a_gradient(rank, folder):
    Timeouts.brief, norms = SHORT, []
    model = sharded(nn.Linear(2, 3))
    optimizer = adam(model)
    with recording(folder, optimizer, every=3):
        for _ in range(4):
            backward(model)
            if rank == 0:
                model.weight.grad.to_local().norm()
            dist.all_reduce(torch.ones(1))
            Timeouts.brief = AMPLE
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
            optimizer.step()
    return norms


def a_buffer_is_unfilled(rank, folder):
    model = Net(lambda hidden, _: hidden * model.table)
    model.register_buffer("table", torch.full((8,), NAN if rank == 1 else 1.0))
    optimizer = adam(sharded(model))
    with recording(folder, optimizer):
        train(model, optimizer, steps=2)


def resumed_past_a_nan(rank, folder):
    for bad_step in (3, None):
        model = nn.parallel.DistributedDataParallel(Net(root_of_zero))
        optimizer = adam(model)
        with recording(folder, optimizer):
            train(
                model,
                optimizer,
                lambda model, step, bad=bad_step: plain_loss(model, 3 * (step == bad and rank == 1)),
            )
        dist.barrier()


CASES = [together, one_has_a_recorder, one_records, one_is_late, one_skips_a_step, one_hangs_at_a_nan, sweep]
CASES += [
    a_shard_is_missing,
    partial_sums,
    resumed_past_a_nan,
    *[one_reads_a_gradient, a_buffer_is_unfilled] * FSDP_RUNS,
]
needs_fsdp = pytest.mark.skipif(not FSDP_RUNS, reason="FSDP2's passes need CUDA in this torch")


def run_cases(rank, folder):
    results = {}
    for case in CASES:
        Timeouts.brief = Timeouts.to_dump = AMPLE
        start = time.monotonic()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = case(rank, folder / case.__name__)
        said = [str(warning.message) for warning in caught if "gradtool.Recorder" in str(warning.message)]
        results[case.__name__] = result, said
        assert time.monotonic() - start < AMPLE, case
        dist.barrier()
    (folder / f"{rank}.json").write_text(json.dumps(results))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return on_ranks(WORLD, run_cases, tmp_path_factory.mktemp("ranks"))


def outcomes(folder, case):
    """Each rank's result, and each rank's warnings."""
    every = [json.loads((folder / f"{rank}.json").read_text())[case.__name__] for rank in range(WORLD)]
    return tuple(map(list, zip(*every, strict=True)))


def figures(folder, case, *keys):
    return [tuple(map(line.get, keys)) for line in lines_in(folder / case.__name__, "figures")]


def test_the_journal_has_the_loss_of_all_ranks(folder):
    keys_left, said = outcomes(folder, together)
    assert figures(folder, together, "loss", "bad_loss_ranks")[:3] == [
        (3, None),
        (0.1, None),
        ("NaN", [1, 2]),
    ]
    assert max(keys_left) < 450  # of 900 that were set
    assert said == [[]] * WORLD


@pytest.mark.parametrize("case", [one_has_a_recorder, one_records])
def test_the_first_rank_may_record_by_itself(folder, case):
    assert "rank 1, 2 is not recording" in outcomes(folder, case)[1][0][0]
    assert figures(folder, case, "step", "loss", "nonfinite") == [
        (step, 0.5, 3 * (step == 11)) for step in range(12)
    ]


def test_a_late_rank_is_not_waited_for_and_still_counts(folder):
    assert figures(folder, one_is_late, "loss") == [(1,), (11,), (21,), (31,)]
    assert outcomes(folder, one_is_late)[1] == [[]] * WORLD


def test_losses_of_different_steps_are_never_mixed(folder):
    assert figures(folder, one_skips_a_step, "loss") == [(1,), (10.5,), (21,), (31,), (41,), (51,)]
    assert list(map(len, outcomes(folder, one_skips_a_step)[1])) == [1, 0, 0]


def test_a_rank_that_hangs_keeps_no_other_from_its_report(folder):
    verdict = gt.diagnose(folder / "one_hangs_at_a_nan").verdict
    assert (verdict.kind, verdict.step, verdict.origin.op) == ("nan_backward", 3, "sqrt")


def test_trainings_with_folders_of_their_own_are_apart(folder):
    assert gt.load_run(folder / "sweep" / "False").steps()["loss"] == [0, 0]
    assert gt.load_run(folder / "sweep" / "True").steps()["loss"] == [1.5] * 3
    said = outcomes(folder, sweep)[1]
    assert [["per_rank is ignored" in text for text in texts] for texts in said] == [[], [True], [True]]


def test_a_sharded_model_is_not_recorded_in_part(folder):
    assert "so the journal lacks these steps" in outcomes(folder, a_shard_is_missing)[1][0][0]
    assert os.listdir(folder / "a_shard_is_missing") == []


def test_a_sum_that_the_ranks_have_yet_to_reduce(folder):
    assert figures(folder, partial_sums, "norm") == [(5,), (5,)]
    assert gt.load_grads(folder / "partial_sums" / "step_0")["gain"].tolist() == [3, 4]


@pytest.mark.filterwarnings("ignore:the steps go back")
def test_an_earlier_attempt_s_incident_is_void_on_every_rank(folder):
    assert lines_in(folder / "resumed_past_a_nan", "incident", "gradtool-journal.rank1.jsonl")
    assert not gt.load_run(folder / "resumed_past_a_nan").incidents


@needs_fsdp
def test_one_rank_of_a_sharded_model_may_read_a_gradient(folder):
    (norms, *_), said = outcomes(folder, one_reads_a_gradient)
    assert [norm for (norm,) in figures(folder, one_reads_a_gradient, "norm")] == pytest.approx(norms)
    assert gt.load_grads(folder / "one_reads_a_gradient" / "step_3")["bias"].tolist() == [1] * 3
    assert said == [[]] * WORLD


@needs_fsdp
def test_a_sharded_model_s_unfilled_buffer_is_named(folder):
    verdict = gt.diagnose(folder / "a_buffer_is_unfilled").verdict
    assert (verdict.step, verdict.rank, verdict.origin.name, "to_empty" in verdict.advice) == (
        0,
        1,
        "table",
        True,
    )


def test_a_rank_is_waited_for_again_once_it_has_caught_up(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setattr(store_all_gather, "job_store", lambda: store)
    first, second = (StoreAllGather("test", rank) for rank in range(2))
    assert first.collect(0, [0, 1], 0.01) == {} and first.is_ready(1, [0, 1])
    second.post(0, "late")
    assert not first.is_ready(1, [0, 1])
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(first.collect, 1, [0, 1], AMPLE)
        second.post(1, "in time")
    assert waiting.result() == {1: "in time"}
    assert (second.decide("plan", "second's"), first.decide("plan", "first's")) == ("second's",) * 2
