"""Every parallel layout is recorded whole: its norm is one process's, and a NaN on any rank is found."""

import json
import shutil
import warnings
from functools import cache

import pytest
import torch
import torch._dynamo  # once, before the ranks are forked
from torch.testing import assert_close

import gradtool as gt
from gradtool import Recorder, save_grads
from tests.gloo import be_patient, on_ranks
from tests.support import NAN, close, l2
from tests.training.layouts import FSDP_RUNS, Layout, Part, on_one_process

LAYOUTS = {
    "ddp": Layout(copies=4),
    "replicate": Layout(copies=4, copied_by="replicate"),
    "by_hand": Layout(copies=4, copied_by="hand"),
    "fsdp": Layout(shards=4),
    "hsdp": Layout(copies=2, shards=2),
    "tensor": Layout(tensor=4),
    "fsdp_tensor": Layout(shards=2, tensor=2),
    "ddp_tensor": Layout(copies=2, tensor=2),
    "stages": Layout(stages=4),
    "renumbered_stages": Layout(stages=4, renumbered=True),
    "stages_ddp": Layout(stages=2, copies=2),
    "stages_by_hand": Layout(stages=2, copies=2, copied_by="hand", renumbered=True),
    "stages_fsdp": Layout(stages=2, shards=2),
    "renumbered_stages_fsdp": Layout(stages=2, shards=2, renumbered=True),
    "stages_tensor": Layout(stages=2, tensor=2),
    "stages_fsdp_tensor": Layout(stages=2, shards=2, tensor=2),
    "hsdp_tensor": Layout(copies=2, shards=2, tensor=2),
}
# Under tensor parallel the first is split, and the second lies on a smaller mesh or on none.
SPOILED = ("up.weight", "norm.weight")
each_layout = pytest.mark.parametrize("name", LAYOUTS)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def has_values(layout, rank, tensor):
    return not (layout.shards == 4 and rank == 3 and tensor == "norm.weight")  # 5 rows go 2, 2, 1, 0


def victims(layout):
    """Eight processes are slow on two cores, so there it is two ranks that differ along every axis."""
    return range(layout.world) if layout.world == 4 else (1, 6)


def record_all(rank, folder):
    be_patient()
    warnings.filterwarnings("error", "gradtool")
    for name, layout in LAYOUTS.items():
        if layout.world == torch.distributed.get_world_size() and (FSDP_RUNS or layout.shards == 1):
            record_layout(Part(layout, rank), folder / name)


def record_layout(part, folder):
    with Recorder(part.model, folder / "sound", every=1) as recorder:
        recorder.record(0, part.backward())
    if part.layout.shards * part.layout.tensor > 1:
        stage = part.layout.stage_of(part.rank)
        save_grads(part.model, f"{folder}/sliced{stage * part.layout.renumbered}/")
    for victim in victims(part.layout):
        loss = part.backward()
        spoil_gradients(part, folder, victim, loss)
        with Recorder(part.model, folder / f"forward{victim}") as recorder:
            recorder.record(0, loss)
            recorder.record(1, part.backward(NAN if part.rank == victim else 1))


def spoil_gradients(part, folder, victim, loss):
    for tensor in SPOILED:
        gradient = local(part.first_block[tensor].grad).view(-1)
        kept = gradient.clone()
        with Recorder(part.model, folder / f"{tensor}{victim}") as recorder:
            recorder.record(0, loss)
            gradient[-1:] *= NAN if part.rank == victim else 1
            recorder.record(1, loss)
        if part.layout.stages == 1 and part.layout.shards * part.layout.tensor > 1 and victim % 2:
            save_grads(part.model, folder / f"gathered_{tensor}{victim}")
        gradient.copy_(kept)


@pytest.fixture(scope="module")
def recorded_on(tmp_path_factory):
    return cache(lambda world: on_ranks(world, record_all, tmp_path_factory.mktemp("ranks")))


@pytest.fixture
def folder(recorded_on, name):
    if LAYOUTS[name].shards > 1 and not FSDP_RUNS:
        pytest.skip("this torch's FSDP2 needs CUDA")
    return recorded_on(LAYOUTS[name].world) / name


def dumps_of(layout, folder, step):
    """Each stage's, under the names of the model on one process. Copies by hand have a dump each."""
    for path in sorted(folder.glob(f"step_{step}*")):
        rank = int(path.name.partition(".rank")[2].removesuffix(".safetensors") or 0)
        first = layout.blocks_of(rank)[0] * layout.renumbered
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*the part of ranks")
            yield {f"{int(name[0]) + first}{name[1:]}": value for name, value in gt.load_grads(path).items()}


@each_layout
def test_journal_and_dump_agree_with_one_process(cli, name, folder):
    loss, right = on_one_process(LAYOUTS[name])
    steps = gt.load_run(folder / "sound").steps()
    dumped = {
        key: value for dump in dumps_of(LAYOUTS[name], folder / "sound", 0) for key, value in dump.items()
    }
    assert list(dumped) == list(right)
    assert_close(dumped, right)
    assert close(steps["grad_norm"][0], l2(*(tensor.numpy() for tensor in dumped.values())), 1e-12)
    assert close(steps["loss"][0], loss, 1e-6)
    assert {row["path"].rpartition(".")[2] for row in cli.json("timeline", folder / "sound")["steps"]} == {
        "jsonl"
    }
    if (folder / "sliced0").exists() and not LAYOUTS[name].renumbered:
        assert list(gt.load_grads(folder / "sliced0")) == list(right)
        assert_close(gt.load_grads(folder / "sliced0"), dumped, rtol=0, atol=0)


@each_layout
def test_a_forward_nan_on_any_rank_is_found(name, folder, tmp_path):
    layout = LAYOUTS[name]
    for victim in victims(layout):
        bad = [
            rank
            for rank in range(layout.world)
            if layout.stage_of(rank) == layout.stages - 1 and layout.batch_of(rank) == layout.batch_of(victim)
        ]
        named = bad if len(bad) < layout.world else None
        run, bare = folder / f"forward{victim}", tmp_path / str(victim)
        bare.mkdir()
        for journal in run.glob("*.jsonl"):  # without what a replay found
            lines = [line for line in journal.read_text().splitlines(True) if '"incident"' not in line]
            if '"figures"' not in lines[-1]:  # of a rank that journals only its incidents
                continue
            (bare / journal.name).write_text("".join(lines))
            assert (json.loads(lines[-1])["loss"], json.loads(lines[-1]).get("bad_loss_ranks")) == (
                "NaN",
                named,
            )
        verdict = gt.diagnose(bare).verdict
        assert (verdict.kind, verdict.step, verdict.rank) == ("nan_forward", 1, named and named[0])
        assert (
            not named
            or f"only on rank{'s' * (len(named) > 1)} {', '.join(map(str, named))}." in verdict.evidence
        )
        verdict = gt.diagnose(run).verdict
        assert (verdict.kind, verdict.step) == ("nan_forward", 1)
        assert not named or verdict.rank in (*named, victim)


@each_layout
@pytest.mark.parametrize("tensor", SPOILED)
def test_one_nan_in_any_rank_s_gradient_is_found(name, folder, tensor):
    layout = LAYOUTS[name]
    for victim in filter(lambda rank: has_values(layout, rank, tensor), victims(layout)):
        run, spoiled = folder / f"{tensor}{victim}", f"{layout.blocks_of(victim)[0]}.{tensor}"
        stage = layout.stage_of(victim) * layout.world // layout.stages
        verdict = gt.diagnose(run).verdict
        assert (verdict.kind, verdict.step, verdict.figures["nan"]) == ("nan_backward", 1, 1)
        assert verdict.tensor == (f"rank{stage}.0.{tensor}" if layout.renumbered else spoiled)
        dumps = list(dumps_of(layout, run, 1))
        if layout.shards * layout.tensor == 1 and layout.copied_by != "hand" and victim != stage:
            assert not dumps  # DDP's first rank dumps, and its copy is sound
            continue
        assert len(dumps) == 1
        dumps += map(gt.load_grads, folder.glob(f"gathered_{tensor}{victim}"))
        for dump in dumps:
            assert [key for key, value in dump.items() for _ in range(value.isnan().sum())] == [spoiled]


@pytest.mark.parametrize("name", ["stages_ddp"])
def test_the_timeline_plots_the_norm_of_all_stages(cli, name, folder):
    right = l2(*(tensor.numpy() for tensor in on_one_process(LAYOUTS[name])[1].values()))
    title, top = cli("timeline", folder / "up.weight0").out.splitlines()[:2]
    assert title.startswith("joint norm")
    assert close(float(top.split()[0]), right, 1e-2)


@pytest.mark.parametrize("name", ["stages_fsdp"])
def test_a_stage_s_dump_is_not_taken_for_more_or_less_than_it_is(cli, name, folder, tmp_path):
    dump = shutil.copytree(folder / "sound" / "step_0.rank2", tmp_path / "stage")
    assert "the part of ranks 2, 3, in a job of 4" in cli("norm", dump).err
    (dump / "rank3.safetensors").unlink()
    assert "lost" in cli.error("norm", dump)
