"""Checkpoints that DeepSpeed wrote on three ranks, held against plain AdamW on the same model."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.gloo import on_ranks
from tests.support import NAN

pytestmark = pytest.mark.stacks
RANKS = 3


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder of the runs, and the plain run's last state."""
    folder = tmp_path_factory.mktemp("zero")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", "cpu")
        from tests.runs import zero_training

        on_ranks(RANKS, zero_training.train, folder)
    return folder, zero_training.train_plainly(folder / "plain")


@pytest.fixture
def copy_of(trained, tmp_path):
    return lambda layout: shutil.copytree(trained[0] / layout, tmp_path / layout)


def rank_file(run, rank):
    return run / "global_step9" / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def edit(path, change):
    saved = torch.load(path, weights_only=False)
    change(saved.get("optimizer_state_dict", saved))
    torch.save(saved, path)


def intervals(cli, run):
    found = cli.json("timeline", run)["intervals"]
    return {
        (interval["last_step"], one["name"].removeprefix("model."), key): one[key]
        for interval in found
        for one in interval["tensors"]
        for key in ("rms_gradient", "relative_update")
        if one[key] is not None and "frozen" not in one["name"]
    }


def newest(cli, run):
    return cli("diagnose", run, "--format", "json").json["checkpoints"][-1]


@pytest.mark.parametrize("layout", ["stage1", "stage2", "aligned", "stage3", "elastic", "bf16"])
def test_each_parameter_has_its_state(cli, trained, tmp_path, layout):
    folder, expected = trained
    if layout == "bf16":
        expected = torch.load(folder / "bf16-0.expected")
    # A limit that is never reached makes `clip` a copy.
    assert cli("clip", folder / layout / "global_step9", "--max-norm", 1e9, "-o", tmp_path / "out").code == 0
    (path,) = (tmp_path / "out").glob("*rank_all*")
    found = {name: one for name, one in load_file(path).items() if not name.endswith(".step")}
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-7)
    assert newest(cli, folder / layout)["safe"]


@pytest.mark.parametrize("layout", ["stage1", "stage2", "aligned", "stage3"])
def test_the_timeline_is_the_plain_run_s(cli, trained, layout):
    expected = intervals(cli, trained[0] / "plain")
    assert len(expected) == 9 * (3 + 2)  # the first interval has no update
    assert intervals(cli, trained[0] / layout) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("layout", ["stage2", "stage3"])
def test_inside_the_trainer_s_folders(cli, trained, tmp_path, layout):
    for step in (3, 6, 9):
        folder = tmp_path / f"checkpoint-{step}"
        shutil.copytree(trained[0] / layout / f"global_step{step}", folder / f"global_step{step}")
        save_file(torch.load(trained[0] / "plain" / f"step_{step}.pt")["model"], folder / "model.safetensors")
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": []}))
    assert intervals(cli, tmp_path) == pytest.approx(intervals(cli, trained[0] / "plain"), rel=1e-4)
    assert newest(cli, tmp_path)["safe"]


def test_an_elastic_checkpoint_has_betas_only_in_its_config(cli, trained, copy_of):
    run, key = copy_of("elastic"), (9, "head.weight", "rms_gradient")
    assert key not in intervals(cli, run)
    for path in run.glob("*/*optim_states.pt"):
        saved = torch.load(path, weights_only=False)
        saved["ds_config"]["optimizer"] = {"params": {"betas": [0.9, 0.999]}}
        torch.save(saved, path)
    assert intervals(cli, run)[key] == pytest.approx(intervals(cli, trained[0] / "plain")[key], rel=1e-4)


@pytest.mark.parametrize("place", ["state", "group"])
def test_a_count_that_is_a_plain_number(cli, trained, copy_of, place):
    """As the fused optimizers keep it, which have to be compiled."""

    def change(saved):
        inner = saved["base_optimizer_state"]
        for state, group in zip(inner["state"].values(), inner["param_groups"], strict=True):
            (state if place == "state" else group)["step"] = int(state.pop("step"))

    run = copy_of("stage1")
    for path in run.glob("*/*optim_states.pt"):
        edit(path, change)
    assert intervals(cli, run) == intervals(cli, trained[0] / "stage1")


@pytest.mark.parametrize(
    ("layout", "flat", "name", "index"),
    [
        # Of 80 entries each rank has 28, so rank 1 begins 3 into the second matrix.
        (
            "stage1",
            lambda saved: saved["base_optimizer_state"]["state"][0]["exp_avg_sq"],
            "1.weight.exp_avg_sq",
            [1, 0],
        ),
        # Of each matrix, each rank has 9.
        ("stage3", lambda saved: saved["fp32_flat_groups"][0], "0.weight.fp32_param", [2, 1]),
    ],
)
def test_a_nan_is_named_by_its_parameter(cli, copy_of, layout, flat, name, index):
    run = copy_of(layout)
    edit(rank_file(run, 1), lambda saved: flat(saved).detach()[2].fill_(NAN))
    assert newest(cli, run)["reason"] == f"NaN or Inf in the optimizer's state: layers.{name}"
    dumps = cli.json("check", run / "global_step9", code=1)["dumps"]
    bad = [(one["name"], one["indices"]) for dump in dumps for one in dump["tensors"] if one["nan"]]
    assert bad == [(f"layers.{name}", [index])]


def swap_shapes(saved):
    saved["param_shapes"].reverse()


def grow_a_shape(saved):
    saved["param_shapes"][0]["layers.0.weight"] = torch.Size([5, 6])


def rename_a_parameter(saved):
    saved["param_shapes"][0]["other"] = saved["param_shapes"][0].pop("layers.0.weight")


MODEL_FAULTS = [swap_shapes, grow_a_shape, rename_a_parameter, lambda saved: saved.pop("param_shapes")]
RANK_FAULTS = [
    lambda saved: saved.update(partition_count=[3, 1]),
    lambda saved: saved.update(unknown=torch.ones(3)),
    lambda saved: saved["base_optimizer_state"]["state"][0].pop("exp_avg"),
    lambda saved: saved["base_optimizer_state"]["state"][0].update(exp_avg=torch.ones(7)),
]


@pytest.mark.parametrize("fault", [*MODEL_FAULTS, *RANK_FAULTS])
def test_a_layout_that_does_not_add_up_gives_no_names(cli, copy_of, fault):
    run = copy_of("stage1")
    last = run / "global_step9"
    edit(last / "mp_rank_00_model_states.pt" if fault in MODEL_FAULTS else rank_file(run, 1), fault)
    dumps = [dump for dump in cli.json("info", last)["dumps"] if "optim" in dump["path"]]
    assert [dump["path"] for dump in dumps] == [str(rank_file(run, rank)) for rank in range(RANKS)]
    assert all(one["name"].startswith("optimizer_state_dict.") for dump in dumps for one in dump["tensors"])
    assert not any(
        value for (step, _, key), value in intervals(cli, run).items() if (step, key) == (9, "rms_gradient")
    )


@pytest.mark.parametrize("layout", ["stage2", "stage3"])
def test_a_lost_or_cut_rank(cli, copy_of, layout):
    run = copy_of(layout)
    path = rank_file(run, 2)
    path.write_bytes(path.read_bytes()[:-200])
    assert newest(cli, run)["reason"].startswith(f"damaged: {path.name}: cut short")
    path.unlink()
    assert "it has 2 of the 3 files" in newest(cli, run)["reason"]


def test_neither_torch_nor_deepspeed_is_imported(trained):
    command = [sys.executable, "-X", "importtime", "-m", "gradtool", "timeline", trained[0] / "stage3"]
    outcome = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in outcome.stderr.splitlines()}
    assert "gradtool.dumps.zero" in imported
    assert not imported & {"torch", "deepspeed"}
