"""The real Trainer and the real Lightning, both clipping hard."""

import json

import pytest
import torch
from torch import nn

import gradtool
from tests.gloo import on_two_ranks
from tests.support import NAN, close

pytestmark = pytest.mark.filterwarnings("ignore")
POISONED = "transformer.h.1.mlp.c_fc.bias"


def train_with_trainer(folder, poisoned_step=None, on_norms=None, **arguments):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    model = GPT2LMHeadModel(
        GPT2Config(
            vocab_size=32, n_positions=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
        )
    )
    settings = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.01,
        "logging_steps": 1,
    }

    class WithPenalty(Trainer):
        def compute_loss(self, model, inputs, **options):
            loss = super().compute_loss(model, inputs, **options)
            return loss + self.model.lm_head.weight.square().sum()

    trainer = WithPenalty(
        model,
        TrainingArguments(
            str(folder / "out"), report_to=[], save_strategy="no", disable_tqdm=True, **settings, **arguments
        ),
        train_dataset=[{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))],
        callbacks=[gradtool.TrainerRecorder(folder / "run", on_norms=on_norms)],
    )
    model.get_parameter(POISONED).register_hook(
        lambda own: own * NAN if trainer.state.global_step + 1 == poisoned_step else own
    )
    trainer.train()
    assert "training_step" not in vars(trainer)
    return [entry for entry in trainer.state.log_history if "grad_norm" in entry]


def assert_as_logged(cli, folder, log, keys=("grad_norm", "loss")):
    steps = cli.json("timeline", folder / "run")["steps"]
    assert [row["step"] for row in steps] == [entry["step"] for entry in log]
    for row, entry in zip(steps[:3], log, strict=False):
        found = {"grad_norm": row["total"]["norms"]["2"], "loss": row["loss"]}
        assert all(close(found[key], entry[key], 1e-4) for key in keys), (found, entry)


@pytest.mark.parametrize(
    "checkpointing",
    [{}, {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}],
)
def test_the_trainer_is_recorded_before_it_clips(cli, tmp_path, checkpointing):
    assert_as_logged(
        cli, tmp_path, train_with_trainer(tmp_path, poisoned_step=4, use_cpu=True, **checkpointing)
    )
    assert cli.dump("check", tmp_path / "run" / "step_4.safetensors", code=1)["nonfinite_tensors"] == 1
    assert cli.json("diagnose", tmp_path / "run", code=1)["verdict"]["tensor"] == POISONED


def test_the_trainer_hands_over_the_norms_that_it_logs(tmp_path):
    seen = {}
    log = train_with_trainer(tmp_path, on_norms=lambda norms, step: seen.update({step: norms}), use_cpu=True)
    totals = {step: norms["grad_norm/total"] for step, norms in seen.items()}
    assert totals == pytest.approx({entry["step"]: entry["grad_norm"] for entry in log}, rel=1e-4)
    assert "grad_norm/transformer.h.1" in seen[1]


@pytest.mark.cuda
def test_the_trainer_under_fp16(cli, tmp_path):
    log = train_with_trainer(tmp_path, fp16=True)
    assert_as_logged(cli, tmp_path, log)
    assert cli.json("timeline", tmp_path / "run")["steps"][0]["loss_scale"] == 65536


def trainer_on_each_rank(rank, folder):
    import os

    os.environ |= {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
    }
    log = train_with_trainer(folder, use_cpu=True, ddp_backend="gloo")
    (folder / f"log{rank}.json").write_text(json.dumps(log))


def test_the_trainer_under_ddp_is_recorded_after_the_all_reduce(cli, tmp_path):
    on_two_ranks(trainer_on_each_rank, tmp_path)
    assert_as_logged(cli, tmp_path, json.loads((tmp_path / "log0.json").read_text()), keys=["grad_norm"])


@pytest.mark.parametrize(("scaled", "manual"), [(False, False), (True, False), (False, True)])
def test_lightning_is_recorded_before_it_clips(cli, device, tmp_path, scaled, manual):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.good, self.bad = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
            self.automatic_optimization = not manual

        def training_step(self, batch, index):
            loss = (3 * self.good + (NAN if self.global_step == 2 else 4) * self.bad).sum()
            if manual:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.clip_gradients(self.optimizers(), 0.01, "norm")
                self.optimizers().step()
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.0)

    seen = []
    lightning.Trainer(
        accelerator=device,
        devices=1,
        max_steps=3,
        accumulate_grad_batches=1 if manual else 2,
        gradient_clip_val=None if manual else 0.01,
        plugins=[MixedPrecision("16-mixed", device, torch.amp.GradScaler(device))] if scaled else None,
        callbacks=[gradtool.LightningRecorder(tmp_path, on_norms=lambda *given: seen.append(given))],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Model(), torch.utils.data.DataLoader(range(8)))
    steps = cli.json("timeline", tmp_path)["steps"]
    assert [(row["step"], row["total"]["norms"]["2"], row["loss"]) for row in steps] == [
        (0, 5, 7),
        (1, 5, 7),
        (2, "NaN", "NaN"),
    ]
    assert gradtool.load_grads(tmp_path / "step_2.safetensors")["good"].item() == 3
    assert [(norms["grad_norm/good"], step) for norms, step in seen] == [(3, 0), (3, 1), (3, 2)]
