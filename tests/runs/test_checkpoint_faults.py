"""A checkpoint that is finite but ruined is passed over, and one that is merely unusual is not."""

import copy
import itertools
import json
import os
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn

from gradtool.checkpoints import checksums
from tests.gloo import on_ranks
from tests.runs.test_checkpoint_layouts import save
from tests.runs.test_checkpoints import edit, trainer_run  # noqa: F401 (a fixture)
from tests.runs.test_output_folders import RUINED, SOUND, table
from tests.support import NAN

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
DIVERGED = SOUND[:100] + RUINED[:30]


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))
    optimizer, states = torch.optim.Adam(model.parameters(), 0.01), {}
    for step in range(121):
        if step % 40 == 0:
            states[step] = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
        inputs = torch.randn(32, 8)
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :4]).square().mean().backward()
        optimizer.step()
    return states


@pytest.fixture
def states(trained):
    return copy.deepcopy({step: state for step, state in trained.items() if step})


def write_all(folder, states, writer="torch.save"):
    for step, state in states.items():
        if writer == "torch.save":
            torch.save(state, folder / f"step_{step}.pt")
        elif writer == "dcp.save":
            dcp.save(state, checkpoint_id=folder / f"step-{step}")
        else:
            save(folder / f"checkpoint-{step}", {"optimizer.pt": state["optimizer"]})
            save_file(state["model"], folder / f"checkpoint-{step}/model.safetensors")


def outcome(cli, folder, losses=DIVERGED):
    """The step to resume from, and what is said of each step."""
    if losses:
        table(folder / "log.csv", loss=losses)
    document = cli("diagnose", folder, "--format", "json").json
    reasons = {one["step"]: one["reason"] for one in document["checkpoints"]}
    return document["resume_from"] and document["resume_from"]["step"], reasons


def each(tensors, change):
    for tensor in tensors:
        change(tensor)


def moments(state, kind):
    return [one[kind] for one in state["optimizer"]["state"].values()]


def keep_two(tensors):
    for name in list(tensors)[2:]:
        del tensors[name]


# What is done to a state, what is said of it, and whether that shows with no neighbour.
HARMS = {
    "near 1e30": (lambda s: each(s["model"].values(), lambda t: t.mul_(1e30)), "as large as", True),
    "one bias of 1e30": (lambda s: s["model"]["2.bias"].fill_(1e30), "as large as", True),
    "one entry of 1e5": (lambda s: s["model"]["2.weight"][3, 3].fill_(1e5), "went from", False),
    "500 times as large": (lambda s: each(s["model"].values(), lambda t: t.mul_(500)), "went from", False),
    "not gathered": (
        lambda s: s["model"].update({name: torch.zeros(0) for name in s["model"]}),
        "incomplete",
        False,
    ),
    "all 0": (lambda s: each(s["model"].values(), torch.zero_), "all 0", True),
    "near 0": (lambda s: each(s["model"].values(), lambda t: t.mul_(1e-20)), "went from", False),
    "one matrix of 0": (lambda s: s["model"]["4.weight"].zero_(), "zeros where", False),
    "a tail": (lambda s: s["model"]["4.weight"].view(-1)[21:].zero_(), "zeros", True),
    "negative moments": (lambda s: moments(s, "exp_avg_sq")[2][5, 5].neg_(), "negative second", True),
    "huge moments": (lambda s: each(moments(s, "exp_avg_sq"), lambda t: t.fill_(1e30)), "as large as", True),
    "moments of 0": (
        lambda s: each(moments(s, "exp_avg") + moments(s, "exp_avg_sq"), torch.zero_),
        "zeros where",
        False,
    ),
    "2 of 6 weights": (lambda s: keep_two(s["model"]), "incomplete", True),
    "2 of 6 moments": (lambda s: keep_two(s["optimizer"]["state"]), "incomplete", False),
    "a later count": (lambda s: each(moments(s, "step"), lambda t: t.fill_(120)), "from step 120", True),
}


@pytest.mark.parametrize("writer", ["torch.save", "dcp.save", "safetensors"])
@pytest.mark.parametrize("harm", HARMS)
def test_a_ruined_checkpoint_is_passed_over(cli, tmp_path, states, writer, harm):
    change, reason, _ = HARMS[harm]
    change(states[80])
    write_all(tmp_path, states, writer)
    step, reasons = outcome(cli, tmp_path)
    assert step == 40
    assert reason in reasons[80]


@pytest.mark.parametrize("harm", [name for name, (*_, shows) in HARMS.items() if shows])
def test_what_shows_with_no_neighbour(cli, tmp_path, states, harm):
    HARMS[harm][0](states[80])
    write_all(tmp_path, {80: states[80]})
    assert outcome(cli, tmp_path)[0] is None


@pytest.mark.parametrize("harm", ["one matrix of 0", "2 of 6 weights"])
def test_the_oldest_is_held_against_the_next(cli, tmp_path, states, harm):
    HARMS[harm][0](states[80])
    write_all(tmp_path, {step: {"model": states[step]["model"]} for step in (80, 120)})
    assert outcome(cli, tmp_path)[0] is None


@pytest.mark.parametrize("harm", ["2 of 6 weights", "one matrix of 0", "one entry of 1e5"])
def test_a_save_that_fails_twice(cli, tmp_path, states, harm):
    for step in (80, 120):
        HARMS[harm][0](states[step])
    write_all(tmp_path, {step: {"model": state["model"]} for step, state in states.items()})
    assert outcome(cli, tmp_path, SOUND)[0] == 40


def flip_a_bit(folder, tensor):
    """Flips the lowest bit of the tensor's first entry, in the file that holds it."""
    stored = tensor.numpy().tobytes()
    (path,) = (path for path in folder.rglob("*") if path.is_file() and stored in path.read_bytes())
    data = bytearray(path.read_bytes())
    data[data.index(stored)] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("writer", ["torch.save", "dcp.save", "safetensors"])
def test_a_flipped_bit_fails_the_checksum(cli, tmp_path, states, writer):
    write_all(tmp_path, states, writer)
    assert outcome(cli, tmp_path)[0] == 80
    flip_a_bit(tmp_path, moments(states[80], "exp_avg")[2])
    step, reasons = outcome(cli, tmp_path)
    assert (step, "checksum" in reasons[80]) == (40, True)


def test_every_share_of_a_large_archive_is_verified(cli, tmp_path, states, monkeypatch):
    monkeypatch.setattr(checksums, "_SHARE_BYTES", 5000)
    states[80]["model"]["2.weight"] = large = torch.randn(1000, 1000)
    for tensor in (*list(states[80]["model"].values())[:4], large[-1]):
        write_all(tmp_path, {80: states[80]})
        flip_a_bit(tmp_path, tensor)
        assert "checksum" in outcome(cli, tmp_path)[1][80]


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="needs torch 2.6")
def test_a_checkpoint_without_checksums_is_safe(cli, tmp_path, states):
    torch.serialization.set_crc32_options(False)
    try:
        write_all(tmp_path, states)
    finally:
        torch.serialization.set_crc32_options(True)
    assert outcome(cli, tmp_path)[0] == 80


@pytest.mark.parametrize(
    ("writer", "kind", "change", "right"),
    [
        ("torch.save", torch.optim.Adam, "a new optimizer", 80),
        ("torch.save", torch.optim.SGD, "a new optimizer", 80),
        ("safetensors", torch.optim.Adam, "the same optimizer", 80),
        ("dcp.save", torch.optim.Adam, "the same optimizer", 80),
        ("torch.save", torch.optim.Adam, "trained but not saved", 40),
        ("torch.save", torch.optim.SGD, "trained but not saved", 40),
    ],
)
def test_a_dropped_head(cli, tmp_path, writer, kind, change, right):
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("auxiliary", "first", "second")})
    optimizer = kind(model.parameters(), 0.01)
    for step in range(1, 81):
        if step == 50 and change != "trained but not saved":
            del model["auxiliary"]
            optimizer = kind(model.parameters(), 0.01) if change == "a new optimizer" else optimizer
        optimizer.zero_grad()
        sum(head(torch.randn(4, 8)).square().mean() for head in model.values()).backward()
        optimizer.step()
        if step % 20 == 0:
            weights = {
                name: one for name, one in model.state_dict().items() if step < 50 or "aux" not in name
            }
            write_all(tmp_path, {step: {"model": weights, "optimizer": optimizer.state_dict()}}, writer)
    assert outcome(cli, tmp_path)[0] == right


def prune(state, step):
    for tensor in state["model"].values():
        tensor[torch.rand_like(tensor) < step / 100] = 0


UNUSUAL = {
    "zero biases": lambda s, step: each([s["model"][f"{at}.bias"] for at in (0, 2, 4)], torch.zero_),
    "a frozen matrix of 0": lambda s, step: s["model"].update({"gate.weight": torch.zeros(4, 4)}),
    "padded rows": lambda s, step: s["model"]["4.weight"][2:].zero_(),
    "growth": lambda s, step: each(s["model"].values(), lambda t: t.mul_(50 ** (step / 40))),
    "a bias that grows from near 0": lambda s, step: s["model"]["0.bias"].mul_(1e-9 if step < 80 else 1),
    "pruning": prune,
    "no optimizer": lambda s, step: s.pop("optimizer"),
    "a mask": lambda s, step: s["model"].update(
        causal=torch.full((4, 4), -3e38).triu(1), big=torch.tensor(1e20)
    ),
    "an unnamed mask": lambda s, step: s["model"].update(future=torch.full((4, 4), -3e38).triu(1)),
    "five updates a step": lambda s, step: each(moments(s, "step"), lambda t: t.mul_(5)),
    "torch.compile": lambda s, step: (
        step > 40 and s.update(model={f"_orig_mod.{name}": one for name, one in s["model"].items()})
    ),
}


@pytest.mark.parametrize("habit", UNUSUAL)
def test_a_sound_checkpoint_stays_safe(cli, tmp_path, states, habit):
    for step, state in states.items():
        UNUSUAL[habit](state, step)
    write_all(tmp_path, states)
    assert outcome(cli, tmp_path)[0] == 80


@pytest.mark.parametrize("steps", [[0], [0, 120], [80]])
def test_an_adapter_at_step_0_and_a_checkpoint_by_itself(cli, tmp_path, trained, steps):
    for step in steps:
        adapter = {"q.lora_A.weight": torch.randn(2, 8), "q.lora_B.weight": torch.randn(64, 2) * step}
        torch.save({"model": adapter} if step != 80 else trained[step], tmp_path / f"step_{step}.pt")
    assert outcome(cli, tmp_path)[0] == steps[0]


@pytest.mark.parametrize("harm", ["1e30", "tail", "inner step"])
def test_in_a_trainer_s_folder(cli, trainer_run, tmp_path, harm):  # noqa: F811
    folder = shutil.copytree(trainer_run, tmp_path / "run") / "checkpoint-30"
    (weights,) = folder.glob("*.safetensors")
    if harm == "1e30":
        save_file({name: one * 1e30 for name, one in load_file(weights).items()}, weights)
    elif harm == "tail":
        size = weights.stat().st_size
        os.truncate(weights, size - 700)
        os.truncate(weights, size)
    else:
        shutil.copytree(folder.with_name("checkpoint-50"), folder, dirs_exist_ok=True)
    assert outcome(cli, folder.parent, None)[0] == 20


@pytest.mark.parametrize(("ranks", "stated", "right"), [(2, 2, 80), (1, 2, None), (2, [4, 4], None)])
def test_zero_states_its_number_of_ranks(cli, tmp_path, states, ranks, stated, right):
    """The keys are those of DeepSpeed 0.20, where stage 3 has one count and the others a list."""
    part = {"optimizer_state_dict": {"partition_count": stated, "fp32_flat_groups": [torch.randn(8)]}}
    files = {f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt": part for rank in range(ranks)}
    save(tmp_path / "global_step80", files | {"mp_rank_00_model_states.pt": {"module": states[80]["model"]}})
    assert outcome(cli, tmp_path)[0] == right


def test_zero_stage_3_has_no_weights_without_its_optimizer_s_files(cli, tmp_path):
    placeholders = {"module": {"fc.weight": torch.empty(0)}}
    save(tmp_path / "global_step80", {"zero_pp_rank_0_mp_rank_00_model_states.pt": placeholders})
    assert outcome(cli, tmp_path)[0] is None


class Holder:
    def __init__(self, held):
        self.held = held


@pytest.mark.parametrize("pack", [Holder, pickle.dumps])
def test_nan_moments_inside_an_object(cli, tmp_path, states, pack):
    moments(states[80], "exp_avg")[0].fill_(NAN)
    for state in states.values():
        state["optimizer"] = pack(state["optimizer"])
    write_all(tmp_path, states)
    assert outcome(cli, tmp_path)[0] == (40 if pack is Holder else None)


def save_dtensors(rank, folder):
    from torch.distributed._tensor import Replicate, Shard, distribute_tensor  # the only name in torch 2.4
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    for name, placement in (("whole", Replicate()), ("one rank's half", Shard(0))):
        for step, factor in ((40, 1), (80, NAN)):
            weights = {"fc.weight": distribute_tensor(torch.randn(4, 4) * factor, mesh, [placement])}
            if rank == 0:
                save(folder / name, {f"step_{step}.pt": {"model": weights | {"fc.bias": torch.randn(4)}}})


def test_dtensors_in_torch_save(cli, tmp_path):
    on_ranks(2, save_dtensors, tmp_path)
    assert [outcome(cli, tmp_path / name)[0] for name in ("whole", "one rank's half")] == [40, None]


def save_bucket(rank, folder):
    """As Megatron's distributed optimizer does: a slice for each parameter, and one for each gap up to 64."""
    from torch.distributed._shard.sharded_tensor import Shard, ShardMetadata, init_from_local_shards

    edges = [0, 100, 128, 138, 192, 256]
    for name, bad in (("padding", (1, 3)), ("parameter", (2,))):
        shards = [
            Shard(
                torch.rand(stop - start) * (NAN if at in bad else 1),
                ShardMetadata([start], [stop - start], "rank:0/cpu"),
            )
            for at, (start, stop) in enumerate(itertools.pairwise(edges))
        ]
        shards[1].tensor[0] = -1e35
        key = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32).bucket_idx_0"
        state = {
            "output_layer.weight": torch.randn(4, 4),
            f"{key}.exp_avg_sq": init_from_local_shards(shards, 256),
        }
        dcp.save(state, checkpoint_id=folder / name / "iter_0000080")


def test_megatron_s_padding_is_no_state(cli, tmp_path):
    on_ranks(1, save_bucket, tmp_path)
    assert [outcome(cli, tmp_path / name)[0] for name in ("padding", "parameter")] == [80, None]


def resumed(folder, trained, times, first, second):
    """A plain loop's folder. Each attempt is a range of steps and their losses; `times` are the files' mtimes."""
    rows = [*enumerate(first, 1), *enumerate(second, 41)]
    (folder / "log.csv").write_text("step,loss\n" + "".join(f"{step},{loss}\n" for step, loss in rows))
    for step, seconds in times.items():
        path = folder / ("log.csv" if step == "log" else f"step_{step}.pt")
        if step != "log":
            torch.save({"model": trained[40]["model"]}, path)
        os.utime(path, (1e9 + seconds, 1e9 + seconds))


@pytest.mark.parametrize(
    ("times", "right"),
    [
        # A step takes a second. The first attempt ends at 90 s, and the second passes step 40 again at 120 s.
        ({20: 20, 40: 40, 60: 60, 80: 80, "log": 195}, 40),
        ({20: 20, 40: 40, 60: 60, 80: 80, 110: 190, "log": 195}, 40),
        ({40: 40, 60: 60, 80: 80, 70: 150, "log": 195}, 70),
        ({80: 80, 70: 150, "log": 195}, 70),
        ({20: 20, 40: 40, 60: 140, 80: 160, "log": 195}, 80),
        ({20: 20, 40: 40, 60: 140, 80: 160, 110: 190, "log": 9999}, 80),
        ({20: 0, 40: 0, 60: 0, 80: 0, "log": 0}, 40),  # a copy
    ],
)
def test_mtimes_show_which_attempt_saved_it(cli, tmp_path, trained, times, right):
    resumed(tmp_path, trained, times, SOUND[:50] + RUINED[:40], SOUND[40:99] + RUINED[:16])
    assert outcome(cli, tmp_path, None)[0] == right


@pytest.mark.parametrize(("saved_80_at", "right"), [(80, 70), (160, 80)])
def test_a_leftover_within_a_log_that_the_resume_wrote_anew(cli, tmp_path, trained, saved_80_at, right):
    resumed(tmp_path, trained, {40: 40, 70: 150, 80: saved_80_at, "log": 195}, [], SOUND[40:99] + RUINED[:16])
    assert outcome(cli, tmp_path, None)[0] == right


def test_a_leftover_nan_at_the_resumed_run_s_last_step_is_no_verdict(cli, tmp_path, trained):
    resumed(tmp_path, trained, {40: 40, 80: 80, 70: 150, "log": 160}, SOUND[:50] + [NAN] * 40, SOUND[40:80])
    edit(tmp_path / "step_80.pt", lambda saved: saved["model"]["0.weight"].fill_(NAN))
    os.utime(tmp_path / "step_80.pt", (1e9 + 80, 1e9 + 80))
    assert cli.json("diagnose", tmp_path)["resume_from"]["step"] == 70


def test_a_trainer_s_state_shows_which_attempt_saved_it(cli, trainer_run, tmp_path):  # noqa: F811
    """The resume from step 30 saved only at its end, so the first attempt's 40 and 50 are left."""
    folder = shutil.copytree(trainer_run, tmp_path / "run")
    state = json.loads((folder / "checkpoint-30/trainer_state.json").read_text())
    rows = [row for row in state["log_history"] if "loss" in row]
    rows += [
        rows[-1] | {"step": step, "loss": rows[-1]["loss"] * 0.99 ** (step - 30)} for step in range(32, 57, 2)
    ]
    shutil.rmtree(folder / "checkpoint-60")
    (folder / "trainer_state.json").write_text(json.dumps(state | {"global_step": 56, "log_history": rows}))
    step, reasons = outcome(cli, folder, None)
    assert (step, "abandoned" in reasons[40], "abandoned" in reasons[50]) == (30, True, True)
