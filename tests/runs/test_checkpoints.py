"""Checkpoints as evidence, as the Trainer, Lightning and a plain loop leave them."""

import math
import os
import shutil
import time

import pytest
import torch
from torch import nn

import gradtool
from gradtool.checkpoints import checkpoint as checkpoints
from gradtool.runs import run
from tests.runs.test_output_folders import verdict_in
from tests.support import INF, NAN

BETA = 0.95


def plain_loop(folder, hot_from=math.inf, change=lambda step, model: None):
    """Returns each step's gradients, as the optimizer got them, and the saved weights."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
    )
    optimizer, gradients, weights = torch.optim.Adam(model.parameters(), 0.01, (0.9, BETA)), [], {}
    rows = ["step,loss"]
    for step in range(1, 81):
        optimizer.param_groups[0]["lr"] = 0.01 if step < hot_from else 5
        inputs = torch.randn(64, 8)
        loss = (model(inputs) - inputs[:, :1]).square().mean() + 0.1
        optimizer.zero_grad()
        loss.backward()
        change(step, model)
        gradients.append({name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None})
        optimizer.step()
        rows.append(f"{step},{loss.item()}")
        if step % 10 == 0:
            weights[step] = {name: p.detach().clone() for name, p in model.named_parameters()}
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / f"ckpt_{step}.pt"
            )
    (folder / "log.csv").write_text("\n".join(rows) + "\n")
    return gradients, weights


def edit(path, change):
    change(saved := torch.load(path))
    torch.save(saved, path)


def test_the_figures_of_an_interval_are_those_of_the_real_gradients(cli, tmp_path):
    gradients, weights = plain_loop(tmp_path)
    for interval in cli.json("timeline", tmp_path)["intervals"]:
        first, last = interval["first_step"], interval["last_step"]
        shares = [BETA ** (last - step) for step in range(first + 1, last + 1)]
        rows = {row["name"].removeprefix("model."): row for row in interval["tensors"]}
        for name in ("0.weight", "3.weight", "5.bias"):
            squares = [step[name].double().square().mean().item() for step in gradients[first:last]]
            mean = math.fsum(map(math.prod, zip(shares, squares, strict=True))) / sum(shares)
            assert rows[name]["rms_gradient"] == pytest.approx(mean**0.5, rel=1e-3)
            if first:
                before, after = weights[first][name], weights[last][name]
                assert rows[name]["relative_update"] == pytest.approx(
                    ((after - before).norm() / before.norm()).item(), rel=1e-5
                )


@pytest.mark.parametrize(("factor", "kind"), [(0, "dead"), (None, "dead"), (1e-8, "vanishing")])
def test_idle_layers_show_with_no_gradient_saved(cli, tmp_path, factor, kind):
    def change(step, model):
        if factor or step > 45:
            model[0].weight.grad = None if factor is None else model[0].weight.grad * factor

    plain_loop(tmp_path, change=change)
    (finding,) = cli.json("diagnose", tmp_path)["findings"]
    assert (finding["kind"], finding["tensor"]) == (kind, "model.0.weight")
    assert "mean after clipping" in finding["evidence"]


def test_a_divergence_gets_its_layer_and_its_heat_map(cli, tmp_path):
    def change(step, model):
        model[3].weight.grad *= 1e4 if step > 45 else 1

    plain_loop(tmp_path, 45, change)
    document = cli.json("diagnose", tmp_path, "--html", tmp_path / "page.html", code=1)
    assert (verdict_in(document), document["resume_from"]["step"]) == (("diverged", 46), 40)
    assert document["verdict"]["figures"]["layers"][0] == "model.3"
    assert '"columnSteps":[10,20,30,40,50,60,70,80]' in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("harm", "reason", "tensor"),
    [
        (lambda saved: saved["model"]["3.weight"].fill_(-INF), "in the weights", "model.3.weight"),
        (lambda saved: saved["model"]["1.running_var"].fill_(INF), "in the buffers", "model.1.running_var"),
        (
            lambda saved: saved["optimizer"]["state"][4]["exp_avg_sq"].fill_(INF),
            "optimizer's state",
            "model.3.weight.exp_avg_sq",
        ),
    ],
)
def test_what_makes_one_unsafe(cli, tmp_path, harm, reason, tensor):
    plain_loop(tmp_path, 45)
    edit(tmp_path / "ckpt_40.pt", harm)
    os.truncate(tmp_path / "ckpt_30.pt", 4000)
    document = cli.json("diagnose", tmp_path, code=1)
    assert [one["safe"] for one in document["checkpoints"]] == [None, True, *[False] * 6]
    assert "cut short" in document["checkpoints"][2]["reason"]
    assert reason in document["checkpoints"][3]["reason"]
    assert [(finding["kind"], finding["tensor"]) for finding in document["findings"]] == [
        ("bad_state", tensor)
    ]
    assert not {"delete", "remove"} & set(cli("diagnose", tmp_path).out.lower().split())


def test_moments_that_were_cast_to_fp16(cli, tmp_path):
    def through_half(saved):
        state = saved["optimizer"]["state"][4]
        state["exp_avg_sq"] = (state["exp_avg_sq"] / 1e3).half()

    plain_loop(tmp_path)
    edit(tmp_path / "ckpt_80.pt", through_half)
    findings = cli.json("diagnose", tmp_path)["findings"]
    assert [(finding["kind"], finding["figures"]["part"]) for finding in findings] == [
        ("bad_state", "underflowed")
    ]


def test_only_what_the_answer_needs_is_read_and_only_once(cli, tmp_path, monkeypatch):
    plain_loop(tmp_path, 45)
    time.sleep(0.05)  # a file that was written in this tick of the clock is not cached
    read, measured = [], checkpoints.measure_source
    monkeypatch.setattr(
        checkpoints, "measure_source", lambda *given: read.append(given[1].path[-5:-3]) or measured(*given)
    )
    monkeypatch.setattr(run, "SMALL_RUN_BYTES", 1000)
    first = cli.json("diagnose", tmp_path, code=1)
    assert "--all-checkpoints" in cli("timeline", tmp_path).err
    assert (cli.json("diagnose", tmp_path, code=1), sorted(read)) == (first, ["30", "40", "50"])
    everything = cli.json("diagnose", tmp_path, "--all-checkpoints", code=1)
    assert ([one["safe"] for one in everything["checkpoints"]], len(read)) == ([True] * 4 + [False] * 4, 8)
    edit(tmp_path / "ckpt_40.pt", lambda saved: saved["model"]["0.bias"].fill_(NAN))
    assert gradtool.diagnose(tmp_path).resume_from.step == 30


def test_checkpoints_alone_date_a_nan(cli, tmp_path):
    plain_loop(tmp_path, change=lambda step, model: model[0].weight.grad.mul_(NAN if step == 35 else 1))
    (tmp_path / "log.csv").unlink()
    document = cli.json("diagnose", tmp_path, code=1)
    assert (verdict_in(document), document["resume_from"]["step"]) == (("nonfinite", 40), 30)


def test_gradients_that_were_saved_with_torch_save(cli, tmp_path):
    for step in range(12):
        gradients = {
            f"{at}.weight": torch.randn(4, 4) * (NAN if step > 9 and at < 2 else 1) for at in range(4)
        }
        torch.save(gradients, tmp_path / f"step_{step}.pt")
    torch.save({"features": torch.ones(3)}, tmp_path / "cache_3.pt")
    document = cli.json("diagnose", tmp_path, code=1)
    assert (verdict_in(document), document["verdict"]["tensor"], document["steps"]) == (
        ("nan_backward", 10),
        "1.weight",
        12,
    )


@pytest.fixture(scope="module", params=["full", "lora"])
def trainer_run(request, tmp_path_factory):
    import peft
    import transformers

    from tests.execution.test_moment_names import model_of

    class Heat(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **parts):
            for group in optimizer.param_groups:
                group["lr"] = 0.01 if state.global_step < 35 else 30.0

    folder, model = (
        tmp_path_factory.mktemp("trainer"),
        model_of("llama", num_key_value_heads=2, initializer_range=0.2),
    )
    if request.param == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj", "down_proj"]))
    rows = [{"input_ids": ids, "labels": ids} for ids in (torch.arange(12) + torch.randint(4, (480, 1)))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=60,
        logging_steps=2,
        save_steps=10,
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Heat()]).train()
    return folder


def test_an_untouched_trainer_folder(cli, trainer_run):
    document = cli.json("diagnose", trainer_run, code=1)
    assert (verdict_in(document), document["findings"]) == (("diverged", 38), [])
    assert document["resume_from"] == {"path": str(trainer_run / "checkpoint-30"), "step": 30}
    assert all(
        "layers." in name or "norm" in name or "head" in name
        for name in document["verdict"]["figures"]["layers"]
    )
    assert cli.json("diagnose", *trainer_run.glob("checkpoint-*"), code=1)["attempts"] == document["attempts"]


def test_a_trainer_s_save_that_was_killed_or_spoiled(cli, trainer_run, tmp_path):
    folder = shutil.copytree(trainer_run, tmp_path / "run")
    (folder / "checkpoint-30/optimizer.pt").unlink()
    edit(folder / "checkpoint-20/optimizer.pt", lambda saved: saved["state"][1]["exp_avg_sq"][0].fill_(NAN))
    document = cli.json("diagnose", folder, code=1)
    assert (
        document["resume_from"]["step"],
        "optimizer.pt" in document["checkpoints"][2]["reason"],
    ) == (10, True)
    outcome = cli("check", folder / "checkpoint-20")
    assert outcome.code == 1
    assert outcome.out.endswith(
        (
            "layers.0.self_attn.q_proj.weight.exp_avg_sq\n",
            "layers.0.self_attn.q_proj.lora_B.weight.exp_avg_sq\n",
        )
    )


@pytest.mark.filterwarnings("ignore")
def test_an_untouched_lightning_folder(cli, tmp_path):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))

        def training_step(self, batch):
            loss = (self.net(batch) - batch[:, :1]).square().mean() * (NAN if self.global_step == 25 else 1)
            self.log("train_loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    saver = ModelCheckpoint(save_top_k=-1, save_last=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        logger=CSVLogger(tmp_path),
        callbacks=[saver],
        max_epochs=4,
        log_every_n_steps=1,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(320, 8), 32))
    document = cli.json("diagnose", tmp_path, code=1)
    assert (verdict_in(document), os.path.basename(document["resume_from"]["path"])) == (
        ("nonfinite", 25),
        "epoch=1-step=20.ckpt",
    )
    assert [one["step"] for one in document["checkpoints"]] == [10, 20, 30, 40, 40]
    assert cli("check", document["resume_from"]["path"]).code == 0


def test_a_layer_that_never_had_a_gradient(cli, tmp_path):
    plain_loop(tmp_path, change=lambda step, model: model[0].zero_grad())
    assert [(one["kind"], one["tensor"][:8]) for one in cli.json("diagnose", tmp_path)["findings"]] == [
        ("dead", "model.0.")
    ]


def test_a_trainer_s_small_files_count_too(cli, trainer_run, tmp_path):
    folder = shutil.copytree(trainer_run, tmp_path / "run")
    os.truncate(folder / "checkpoint-30/scheduler.pt", 300)
    os.truncate(folder / "checkpoint-20/trainer_state.json", 300)
    assert cli.json("diagnose", folder, code=1)["resume_from"]["step"] == 10
