import os

import pytest

from gradtool.formats import limits
from gradtool.inventory.roles import FileRole, file_role
from gradtool.inventory.walk import log_files, walk


def make(top, *names):
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).touch()
    return str(top)


def names(files, top):
    return [os.path.relpath(file.path, top) for file in files]


@pytest.mark.parametrize(
    ("path", "role"),
    [
        ("checkpoint-5/model-00001-of-00002.safetensors", "WEIGHTS"),
        ("step_5/model.safetensors", "TENSORS"),
        ("checkpoint-5/grads.pt", "GRADIENTS"),
        ("grads/last.pt", "GRADIENTS"),
        ("grad_accum_4/last.pt", "LIKELY_WEIGHTS"),
        ("global_step5/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt", "OPTIMIZER"),
        ("optimizer_0/.metadata", "OPTIMIZER"),
        ("after_optimizer_step_3.safetensors", "TENSORS"),
        ("checkpoint-5/rng_state_1.pth", "TRAINING_STATE"),
        ("gradtool-journal.rank1.jsonl", "JOURNAL"),
        ("version_0/metrics.csv", "TABLE"),
        ("results.csv", "UNNAMED_TABLE"),
        ("slurm-1.err", "PRINTED"),
        ("mlruns/0/ab/metrics/train/loss", "MLFLOW"),
        ("eval_log.csv", "OTHER"),
        ("tokenizer.json", "OTHER"),
        ("._model.safetensors", "OTHER"),
        ("rank0.safetensors", "TENSORS"),
    ],
)
def test_roles(tmp_path, path, role):
    assert file_role(str(tmp_path / path))[0] is FileRole[role]


def test_a_model_is_weights_beside_its_config(tmp_path):
    files = walk(make(tmp_path, "config.json", "model.safetensors")).files
    assert files[1].role is FileRole.WEIGHTS
    assert file_role(files[1].path) == (files[1].role, files[1].reason)


def test_each_folder_is_listed_once_whatever_links_to_it(tmp_path):
    top = make(tmp_path / "run", "z/log.csv")
    make(tmp_path, "elsewhere/train.log")
    for link, target in {
        "latest": "latest",
        "a": "z",
        "z/up": "../..",
        "b": "../elsewhere",
        "x.log": "gone",
    }.items():
        os.symlink(target, os.path.join(top, link))
    assert names(log_files(walk(top)), top) == ["b/train.log", "z/log.csv"]


def test_a_folder_too_far_down_is_an_error_of_its_own(tmp_path):
    deepest = "d/" * limits.FOLDER_DEPTH
    top = walk(make(tmp_path, deepest + "log.csv", deepest + "d/log.csv"))
    assert names(log_files(top), tmp_path) == [deepest + "log.csv"]
    assert names([folder for folder in top.tree() if folder.error], tmp_path) == [deepest + "d"]


def test_where_no_logs_are_looked_for(tmp_path):
    captions = [f"data/{at}.txt" for at in range(201)]
    make(tmp_path, "log.txt", ".git/log", "validation/log.csv", "gradtool-apart-1/log.csv", *captions)
    assert names(log_files(walk(str(tmp_path))), tmp_path) == ["log.txt"]
    assert names(log_files(walk(str(tmp_path / ".git"))), tmp_path) == [".git/log"]
