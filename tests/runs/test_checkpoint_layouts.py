"""However a script names and splits its checkpoints, the right one is resumed from."""

import os
import re

import pytest
import torch
from torch import nn

from tests.runs.test_output_folders import RUINED, SOUND, table
from tests.support import INF, NAN

STEPS = (40, 80, 120)


def state(step, weight=1.0):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    for moments in optimizer.state.values():
        moments["step"].fill_(step)
    model.weight.data *= weight
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(content, folder / name)


def resume_from(cli, folder, losses=SOUND[:100] + RUINED[:30]):
    table(folder / "log.csv", loss=losses)
    point = cli("diagnose", folder, "--format", "json").json["resume_from"]
    return point and (os.path.relpath(point["path"], folder), point["step"])


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint_{count}.pt",
        "checkpoint-{count}.pth.tar",
        "checkpoint_epoch_{count}.pth",
        "model_{step}.pt",
        "model_{step}_acc0.93.pt",
        "sgd_batch64/snapshot{count}.tar",
        "epoch_1/step_{step}.pt",
        "12345/checkpoint-{step}/model.pt",
        "run_epoch3/step_{step}/state.pt",
        "grad_accum_4/ckpt_{step}.pt",
    ],
)
def test_a_name_s_number_need_not_be_the_step(cli, tmp_path, name):
    save(tmp_path, {name.format(count=count, step=step): state(step) for count, step in enumerate(STEPS)})
    assert resume_from(cli, tmp_path) == (re.sub(r"/(model|state).pt", "", name.format(count=1, step=80)), 80)


@pytest.mark.parametrize(("numbers", "right"), [(STEPS, ("model_80.pt", 80)), ((1, 2, 3), None)])
def test_bare_weights_are_placed_only_if_their_numbers_fit_the_log(cli, tmp_path, numbers, right):
    save(tmp_path, {f"model_{number}.pt": state(0)["model"] for number in numbers})
    assert resume_from(cli, tmp_path) == right


def test_best_and_last(cli, tmp_path):
    save(tmp_path, {"model_best.pt": state(80), "last.pt": state(120)})
    assert resume_from(cli, tmp_path) == ("model_best.pt", 80)
    save(tmp_path, {"model_best.pt": state(80)["model"]})
    assert (
        "model_best.pt: whole and finite, with no optimizer state, but it is unknown"
        in cli("diagnose", tmp_path).out
    )


@pytest.mark.parametrize(
    "names", [("D_step{}.pt", "G_step{}.pt"), ("ckpt_step{}_rank0.pt", "ckpt_step{}_rank1.pt")]
)
def test_files_of_one_step_stand_together(cli, tmp_path, names):
    for step in STEPS:
        save(
            tmp_path,
            {names[0].format(step): state(step), names[1].format(step): state(step, NAN if step > 80 else 1)},
        )
    assert resume_from(cli, tmp_path, SOUND)[1] == 80


def test_a_save_that_lost_a_rank(cli, tmp_path):
    for step, ranks in ((40, 4), (80, 2)):
        files = {
            f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt": {"optimizer_state_dict": [torch.ones(2)]}
            for rank in range(ranks)
        }
        save(
            tmp_path / f"global_step{step}",
            files | {"mp_rank_00_model_states.pt": {"module": state(0)["model"]}},
        )
    assert resume_from(cli, tmp_path) == ("global_step40", 40)


@pytest.mark.parametrize(
    ("extra", "is_safe", "code"),
    [
        ({"log_alpha": nn.Parameter(torch.tensor(NAN))}, False, 1),
        ({"ema": {"fc.weight": torch.full((2,), NAN)}}, False, 1),
        ({"metrics": {"best": torch.tensor(INF)}, "last_grad": torch.tensor(1.0)}, True, 0),
        ({"val_losses": torch.tensor([1, NAN])}, True, 1),
    ],
)
def test_what_lies_beside_the_model(cli, tmp_path, extra, is_safe, code):
    save(tmp_path, {"step_80.pt": state(80) | extra})
    assert (bool(resume_from(cli, tmp_path)), cli("check", tmp_path).code) == (is_safe, code)


def test_what_an_attempt_that_died_left_behind_is_no_verdict(cli, tmp_path):
    save(tmp_path, {f"ckpt_{step}.pt": state(step, NAN if step > 80 else 1) for step in STEPS})
    rows = [*enumerate(SOUND[:100] + [NAN] * 21), *enumerate(SOUND[81:110], 81)]
    (tmp_path / "log.csv").write_text("step,loss\n" + "".join(f"{step},{loss}\n" for step, loss in rows))
    document = cli.json("diagnose", tmp_path)
    assert (document["conclusive"], document["resume_from"]["step"]) == (True, 80)


def test_a_restart_in_lightning_s_next_version_resumes_from_nothing_older(cli, tmp_path):
    for version, losses in enumerate((SOUND, SOUND[:100] + RUINED[:30])):
        (folder := tmp_path / f"lightning_logs/version_{version}").mkdir(parents=True)
        table(folder / "metrics.csv", loss=losses)
    save(tmp_path, {"lightning_logs/version_0/checkpoints/epoch=1-step=80.ckpt": state(80)})
    assert cli.json("diagnose", tmp_path, code=1)["resume_from"] is None


def test_a_rise_that_may_pass_leaves_later_checkpoints_in_doubt(cli, tmp_path):
    save(tmp_path, {f"ckpt_{step}.pt": state(step) for step in STEPS})
    assert resume_from(cli, tmp_path, SOUND[:120] + RUINED[:1]) == ("ckpt_80.pt", 80)


def test_a_saved_batch_is_no_gradient(cli, tmp_path):
    save(tmp_path, {"bad_batch_50.pt": {"x": torch.full((2, 2), NAN)}})
    table(tmp_path / "log.csv", loss=SOUND)
    assert [source["role"] for source in cli.json("diagnose", tmp_path)["sources"]] == ["log"]
