"""Which words of a script's command line reach the journal."""

import sys

import pytest

from gradtool.runs.settings import command_line_settings, flat_settings


@pytest.mark.parametrize(
    ("words", "secret"),
    [
        (["-p", "hunter2"], "hunter2"),
        (["-p", "letmein"], "letmein"),
        (["-p", "adam1987"], "adam1987"),
        (["-p", "902211"], "902211"),
        (["-p=hunter2"], "hunter2"),
        (["-phunter2"], "hunter2"),
        (["--model", "gpt2", "-phunter2"], "hunter2"),
        (["-p", "-hunter2"], "unter2"),
        (["-p", "hunter2=1"], "hunter2"),
        (["-p", "aHVudGVyMg=="], "aHVudGVyMg"),
        (["aHVudGVyMjM="], "aHVudGVyMjM"),
        (["-k", "/wJalr/K7MDENG"], "K7MDENG"),
        (["--db", "hunter2"], "hunter2"),
        (["--connect", "0.1", "hunter2"], "hunter2"),
        (["--notify", "https://host/hunter2"], "hunter2"),
        (["db=hunter2"], "hunter2"),
        (["hunter2"], "hunter2"),
        (["-p", "hunter2", "--run_name", "with-hunter2"], "hunter2"),
        (["--data", "https://me:hunter2@host/set"], "hunter2"),
    ],
)
def test_a_secret_is_hidden_whatever_its_flag_is_called(words, secret):
    stored = repr(command_line_settings(["train.py", *words]))
    assert secret not in stored and "***" in stored


@pytest.mark.parametrize(
    ("flag", "word", "stored"),
    [
        ("-x", "3e-4", 3e-4),
        ("-x", "-1", -1),
        ("-x", "600000", 600000),
        ("-x", "524288", 524288),
        ("--seed", "902211", 902211),
        *(("-x", word, word) for word in ("False", "0.9,0.95", "bf16", "adamw", "conf/a.yaml", "s3://b/set")),
        *(("-m", word, word) for word in ("resnet50", "gpt2-medium", "Qwen/Qwen2.5-0.5B-Instruct")),
        ("--model_name_or_path", "acme/our-own-net", "acme/our-own-net"),
        ("--lr-scheduler-type", "wsd", "wsd"),
        ("-save_dir", "anywhere", "anywhere"),
    ],
)
def test_an_ordinary_setting_is_kept(flag, word, stored):
    for words in ([flag, word], [f"{flag}={word}"]):
        assert command_line_settings(["train.py", *words]) == {"argv[0]": "train.py", flag: stored}


def test_a_path_is_kept_if_it_or_its_folder_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").mkdir()
    settings = command_line_settings(["train.py", "-i", "corpus", "-o", "corpus/new", "-p", "hunter/2"])
    assert [settings[flag] for flag in ("-i", "-o", "-p")] == ["corpus", "corpus/new", "***"]


def test_a_hidden_word_stays_hidden_when_the_script_copies_it_to_its_hyperparameters(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "-p", "abc12", "--model", "ours"])
    settings = flat_settings({"hparams": {"p": "abc12", "model": "ours"}})
    assert settings == {"hparams.p": "***", "hparams.model": "ours"}


def test_a_hidden_word_does_not_hide_the_settings_that_are_named_like_it():
    words = ["train.py", "--ablate", "dropout", "--dropout", "0.5", "--attn_dropout", "0.1"]
    assert command_line_settings(words) == {
        "argv[0]": "train.py",
        "--ablate": "***",
        "--dropout": 0.5,
        "--attn_dropout": 0.1,
    }
