"""The settings of a run, from the recorder and from what frameworks save."""

import json
import os
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest
import torch

import gradtool
from gradtool.runs.settings import command_line_settings, flat_settings

KEY = "0123456789abcdef0123456789abcdef01234567"


def test_a_command_line():
    words = [
        "train.py",
        "conf.yaml",
        "--lr",
        "1e-3",
        "--wd=0.1",
        "--bf16",
        "--betas",
        "0.9",
        "0.95",
        "a.b=2",
        "-k",
        "-1",
    ]
    assert command_line_settings(words) == {
        "argv[0]": "train.py",
        "argv[1]": "conf.yaml",
        "--lr": 0.001,
        "--wd": 0.1,
        "--bf16": True,
        "--betas": "[0.9, 0.95]",
        "argv.a.b": 2,
        "-k": -1,
    }


@pytest.mark.parametrize(
    "words",
    [
        ["--hub_token", "hunter2"],
        ["--api-key=hunter2"],
        ["--password", "-hunter2"],
        ["--db-password", "hunter2=x"],
        ["wandb.api_key=hunter2"],
        ["--data", "https://me:hunter2@host/set"],
        ["--data", "https://host/set?sig=hunter2"],
        [KEY],
        ["--developer-token", "hunter2"],
        ["--hf_tokens", "hunter2"],
        ["--opts", "LR", "0.1", "WANDB.API_KEY", "hunter2"],
        ["--set", "db.password", "a hunter2"],
        ["--db", "Server=x;Pwd=hunter2"],
        ["--config", "{'password': 'a b hunter2'}"],
        ["--user", "bob:hunter2"],
        ["--header", "Bearer hunter2"],
        ["--notify", "https://hooks.slack.com/services/T0/B0/hunter2"],
        ["--login", f"hf_{KEY[:20]}"],
        ["--launch", "python serve.py --auth hunter2"],
        ["--extra", "store=auth=hunter2"],
        ["--commit.tracker", KEY],
        ["--s3-sk", "hunter2"],
        ["--dbpass", "hunter2"],
        ["--token_hf", "hunter2"],
        ["--proxy", "me:hunter2@10.0.0.1:3128"],
        ["--db", "root:hunter2@tcp(host:3306)/runs"],
        ["--notify", "https://host/bot123456789:AAH-hunter2_abcdefghij-klmnopqrstuv/send"],
        ["--shards", "pipe:curl -u me:hunter2 https://host/0.tar"],
        ["--proxies", "me:hunter2@proxy:80", "other"],
    ],
)
def test_secrets_on_a_command_line_are_hidden(words):
    text = repr(command_line_settings(["train.py", *words]))
    assert "hunter2" not in text and KEY[:16] not in text and "***" in text


@pytest.mark.parametrize(
    "name",
    [
        "api_tokens.hf",
        "auth.github",
        "keys.tracker.value",
        "image-registry-token",
        "target_token",
        "text_service_key",
        "labelStudioToken",
        "pad_token.hub_token",
        "eos.token",
        "HFTOKEN",
    ],
)
def test_a_secret_is_hidden_by_any_part_of_its_name(name):
    nested = "hunter2"
    for part in reversed(name.split(".")):
        nested = {part: nested}
    assert flat_settings(nested) == {name: "***"}
    for words in ([f"--{name}", "hunter2"], [f"{name}=hunter2"], ["--config", json.dumps(nested)]):
        assert "hunter2" not in repr(command_line_settings(["train.py", *words]))


@pytest.mark.parametrize(
    "words",
    [
        ["--token_hf", "letmein"],
        ["--opts", "key", "letmein"],
        ["--header", "key,letmein"],
        ["--db", "host=a;_pwd=letmein"],
        ["--db", f"host=a;{'x' * 70}_pwd=letmein"],
        ["--notify", "https://host/webhooks/" + "letmein" * 5],
    ],
)
def test_a_secret_of_letters_alone_is_hidden(words):
    assert "letmein" not in repr(command_line_settings(["train.py", *words]))


def test_a_long_number_can_be_a_secret():
    assert flat_settings({"db_pass": 902211, "token": 48151623}) == {"db_pass": "***", "token": "***"}


def test_a_secret_of_the_environment_is_hidden_under_any_name(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\nmodel = torch.nn.Linear(4, 1)\noptimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "model(torch.ones(2, 4)).sum().backward()\noptimizer.step()\n"
    )
    variables = {"DB_PASSWORD": "hunter2", "DOOR_PIN": "902211", "PWD": str(tmp_path), "USE_AUTH": "true"}
    words = ["-p", "hunter2", "--db", "me/hunter2@host", "-n", "902211", "--out", tmp_path, "--amp", "true"]
    subprocess.run(
        [sys.executable, "-m", "gradtool", "run", "-o", "run", "--", sys.executable, "train.py", *words],
        cwd=tmp_path,
        env=os.environ | variables,
        check=True,
    )
    lines = (tmp_path / "run" / "gradtool-journal.jsonl").read_text().splitlines()
    (settings,) = (line["settings"] for line in map(json.loads, lines) if "settings" in line)
    assert [settings[name] for name in ("-p", "--db", "-n")] == ["***"] * 3
    assert (settings["--out"], settings["--amp"]) == (str(tmp_path), "true")
    assert not any("hunter2" in line for line in lines)


def test_what_only_sounds_like_a_secret_is_kept():
    settings = {
        "max_tokens": 8,
        "tokenizer": "gpt2",
        "pad_token": "<pad>",
        "use_auth_token": True,
        "passes": 2,
        "token_mixer.type": "attention",
        "target_modules": "query,key,value",
        "protein": "MKTAYIAKQR" * 10,
        "average_tokens": "true",
        "train_tokens": 10**9,
        "image_token_id": 151655,
        "tokenizer.eos_token": "</s>",
        "prompt": "the key to pass",
    }
    settings |= {"d_key": 64, "text_key": "a", "revision": KEY, "kind": "Qwen2ForCausalLM1WithValueHead32B"}
    assert flat_settings(settings) == settings


def test_flags_that_only_sound_like_secrets_are_kept():
    words = ["train.py", "--targets", "query", "key", "value", "--pin_memory", "lr=0.1"]
    assert list(command_line_settings(words).values()) == ["train.py", "[query, key, value]", True, 0.1]


def test_other_objects():
    given = {"a": np.float32(0.5), "b": Namespace(c=1, _d=2), "e": torch.nn.Tanh, "f": [("password", "x")]}
    assert flat_settings(given) == {"a": 0.5, "b.c": 1, "e": "Tanh", "f": "***"}


def test_the_trainer_s_arguments_saved_and_recorded(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(sys, "argv", ["train.py", "--hub_token", "hunter2"])
    data = [{"input_ids": [at % 9] * 4, "labels": [at % 9] * 4} for at in range(32)]
    for name, kind in (("a", "linear"), ("b", "constant")):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1)
        )
        options = {
            "max_steps": 4,
            "logging_steps": 1,
            "lr_scheduler_type": kind,
            "hub_token": f"hunter2{name}",
        }
        arguments = transformers.TrainingArguments(tmp_path / name, use_cpu=True, report_to=[], **options)
        callbacks = [gradtool.TrainerRecorder(tmp_path / f"grads_{name}")]
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks).train()
    history = json.loads((tmp_path / "a/checkpoint-4/trainer_state.json").read_text())["log_history"]
    # An older Trainer logs the next step's rate.
    logged = next(row["step"] for row in history if row["learning_rate"] != arguments.learning_rate)
    for prefix, step in (("", logged), ("grads_", 2)):
        comparison = gradtool.compare(tmp_path / f"{prefix}a", tmp_path / f"{prefix}b")
        assert ("args.lr_scheduler_type", ("linear", "constant")) in comparison.settings
        assert comparison.parting[:2] == (step, "update") and "hunter2" not in repr(comparison.settings)
        assert "not compared:" in comparison.message and "args.hub_token" in comparison.message
    assert "hunter2" not in (tmp_path / "grads_a" / "gradtool-journal.jsonl").read_text()


def test_lightning_s_hparams_saved_and_recorded(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, decay, sizes=(4, 1), activation=torch.nn.Tanh, api_key="hunter2"):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(*sizes)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, weight_decay=self.hparams.decay)

    for decay in (0.0, 1e-2):
        torch.manual_seed(0)
        options = {
            "max_epochs": 1,
            "log_every_n_steps": 1,
            "enable_checkpointing": False,
            "accelerator": "cpu",
        }
        logger = lightning.pytorch.loggers.CSVLogger(tmp_path / "logs")
        callbacks = [gradtool.LightningRecorder(tmp_path / "grads" / str(decay))]
        lightning.Trainer(logger=logger, callbacks=callbacks, **options).fit(
            Module(decay), torch.utils.data.DataLoader(torch.randn(12, 4), 2)
        )
    assert gradtool.compare(tmp_path / "logs").settings == (("hparams.decay", (0.0, 0.01)),)
    recorded = gradtool.compare(tmp_path / "grads")
    assert ("hparams.decay", (0.0, 0.01)) in recorded.settings and recorded.parting[:2] == (0, "update")


def test_saved_arguments_are_read_without_torch_and_nothing_in_them_runs(tmp_path):
    for name in "ab":
        (folder := tmp_path / name).mkdir()
        (folder / "log.csv").write_text("step,loss\n1,2\n2,1\n")
        (folder / "hparams.yaml").write_text(f"x: !!python/object/apply:os.mkdir [{tmp_path}/ran_{name}]\n")
        torch.save(torch.nn.Linear(1 + (name == "a"), 1), folder / "training_args.bin")
    code = "import sys, gradtool; print(gradtool.compare(sys.argv[1]).settings, 'torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    assert "args.in_features" in printed and "hparams.x" in printed and printed.endswith("False\n")
    assert not list(tmp_path.glob("ran_*"))
