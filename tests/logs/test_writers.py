"""Logs as the real libraries write them."""

import contextlib
import io
import math
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from gradtool.errors import DumpError
from gradtool.logs.formats.detection import is_log
from tests.logs.support import NAN, find, read_paths, read_text

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def summary_writer():
    return pytest.importorskip("torch.utils.tensorboard").SummaryWriter


@contextlib.contextmanager
def captured():
    """Both streams in one, as a batch job has them."""
    output = io.StringIO(newline="")
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        yield output


@pytest.mark.parametrize("style", [{}, {"new_style": True}, {"new_style": True, "double_precision": True}])
def test_scalars_are_read_from_among_other_events(tmp_path, summary_writer, style):
    losses = {0: 0.0, 1: 2.5, 127: -1.25, 128: math.inf, 2**40: math.nan}
    with summary_writer(tmp_path) as writer:
        writer.add_text("notes", "loss: 9")
        for step, loss in losses.items():
            writer.add_histogram("loss/spread", torch.arange(9.0), step)
            for tag, value in (("Loss/train", loss), ("Loss/valid", 9), ("grad_norm", step % 5)):
                writer.add_scalar(tag, value, step, **style)
    (path,) = tmp_path.iterdir()
    found = read_paths([path])
    assert is_log(str(path)) and found.notices == []
    assert found.only() == losses | {2**40: NAN}
    assert found.only("grad_norm") == {step: step % 5 for step in losses}


def test_an_event_file_that_is_cut_or_damaged_never_crashes(tmp_path, summary_writer):
    with summary_writer(tmp_path) as writer:
        for step in range(3):
            writer.add_scalar("loss", step + 0.5, step)
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for cut in range(1, 30):
        path.write_bytes(whole[:-cut])
        found = read_paths([path])
        assert found.only() == {0: 0.5, 1: 1.5} and found.has_notice("cut short")
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + b"\xff" + whole[at + 1 :])
        with contextlib.suppress(DumpError):
            read_paths([path])


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, inputs, labels):
        return {"loss": (self.layer(inputs).squeeze(-1) - labels).square().mean()}


def train_with_trainer(folder, *, stop=None, resume=None, **arguments):
    transformers = pytest.importorskip("transformers")

    class Kill(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == stop:
                raise InterruptedError

    torch.manual_seed(0)
    data = [{"inputs": torch.randn(2), "labels": torch.randn(())} for _ in range(10)]
    settings = {
        "max_steps": 12,
        "logging_steps": 2,
        "save_steps": 4,
        "eval_strategy": "steps",
        "eval_steps": 6,
    }
    settings |= {
        "per_device_train_batch_size": 2,
        "use_cpu": True,
        "report_to": "none",
        "learning_rate": 0.05,
    }
    with captured() as output:
        options = transformers.TrainingArguments(folder, **(settings | arguments))
        trainer = transformers.Trainer(
            Regression(), options, train_dataset=data, eval_dataset=data, callbacks=[Kill]
        )
        with contextlib.suppress(InterruptedError):
            trainer.train(resume_from_checkpoint=resume)
            trainer.save_state()
        for callback in trainer.callback_handler.callbacks:
            if getattr(callback, "tb_writer", None):
                callback.tb_writer.close()
    return [row for row in trainer.state.log_history if "loss" in row], output.getvalue()


@pytest.mark.parametrize("has_bars", [True, False])
def test_the_trainers_state_events_and_output_agree(tmp_path, summary_writer, has_bars):
    history, output = train_with_trainer(tmp_path, disable_tqdm=not has_bars, report_to="tensorboard")
    state, events = read_paths([tmp_path / "trainer_state.json"]), read_paths(tmp_path.rglob("events.*"))
    printed = read_text(tmp_path, output)
    for quantity, key in (("loss", "loss"), ("grad_norm", "grad_norm"), ("lr", "learning_rate")):
        assert state.only(quantity) == {row["step"]: row[key] for row in history}
        assert events.only(quantity) == {row["step"]: float(np.float32(row[key])) for row in history}
        assert printed.only(quantity) == pytest.approx(
            {row["step"] // 2: row[key] for row in history}, abs=1e-3
        )
    for found in (state, events, printed):
        assert found.log.hides_nan_loss
        assert {name for name, signal in found.log.attempts[0].items() if signal.averaged} == {"loss"}
    assert state.notices == events.notices == []
    assert find(tmp_path).log.paths == state.log.paths


def test_a_trainer_that_was_killed_resumed_and_killed(tmp_path, summary_writer):
    _, first = train_with_trainer(tmp_path, stop=11, report_to="tensorboard")
    _, second = train_with_trainer(
        tmp_path, stop=7, resume=tmp_path / "checkpoint-4", report_to="tensorboard"
    )
    assert find(tmp_path).spans() == [(2, 10), (6, 6)]
    shutil.rmtree(tmp_path / "runs")
    assert find(tmp_path).spans() == [(2, 8)]
    (tmp_path / "slurm-1.out").write_text(first, newline="")
    (tmp_path / "slurm-2.out").write_text(second, newline="")
    assert find(tmp_path).spans() == [(2, 10), (6, 6)]


def train_with_lightning(folder, logger_name, epochs, *, on_step=True, resume=None):
    lightning = pytest.importorskip("lightning.pytorch")
    losses = []

    class Module(Regression, lightning.LightningModule):
        def training_step(self, batch):
            loss = self(*batch)["loss"]
            losses.append(loss.item())
            self.log("train_loss", loss, on_step=on_step, on_epoch=True, prog_bar=True)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", 9.0, prog_bar=True)

        def on_before_optimizer_step(self, optimizer):
            self.log_dict(lightning.utilities.grad_norm(self, 2))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.125)

    torch.manual_seed(0)
    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(8, 2), torch.randn(8)), 2)
    callbacks = [
        lightning.callbacks.LearningRateMonitor("step"),
        lightning.callbacks.ModelCheckpoint(folder / "checkpoints", "{epoch}", save_top_k=-1),
        lightning.callbacks.TQDMProgressBar(),
    ]
    logger = getattr(lightning.loggers, logger_name)(folder)
    with captured() as output:
        trainer = lightning.Trainer(
            max_epochs=epochs, logger=logger, callbacks=callbacks, log_every_n_steps=1, accelerator="cpu"
        )
        trainer.fit(Module(), data, data, ckpt_path=resume)
    return losses, output.getvalue()


@pytest.mark.parametrize("logger", ["CSVLogger", "TensorBoardLogger"])
def test_lightning_with_a_resume(tmp_path, summary_writer, logger):
    first, output = train_with_lightning(tmp_path, logger, 3)
    second, _ = train_with_lightning(tmp_path, logger, 2, resume=tmp_path / "checkpoints/epoch=0.ckpt")
    found = find(tmp_path)
    assert found.attempts() == [dict(enumerate(first)), dict(enumerate(second, 4))]
    assert found.spans("grad_norm") == found.spans("lr") == [(0, 11), (4, 7)]
    assert (found.log.resumed_at, found.log.hides_nan_loss, found.notices) == ((4,), False, [])
    assert read_text(tmp_path, output).only() == pytest.approx(dict(enumerate(first, 1)), rel=1e-2, abs=1e-3)


@pytest.mark.parametrize("logger", ["CSVLogger", "TensorBoardLogger"])
def test_lightnings_epoch_mean_has_no_suffix(tmp_path, summary_writer, logger):
    losses, _ = train_with_lightning(tmp_path, logger, 3, on_step=False)
    found = find(tmp_path)
    assert found.only() == pytest.approx({end: np.mean(losses[end - 3 : end + 1]) for end in (3, 7, 11)})
    assert found.log.attempts[0]["loss"].averaged and found.has_notice("once an epoch")


def test_mlflows_folder_of_metrics(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    client = pytest.importorskip("mlflow").MlflowClient((tmp_path / "mlruns").as_uri())
    experiment = client.create_experiment("tuning")

    def log(losses):
        run = client.create_run(experiment).info.run_id
        for step, loss in losses:
            for key, value in (
                ("train/loss", loss),
                ("eval/loss", 9),
                ("grad_norm", step),
                ("accuracy", 0.5),
            ):
                client.log_metric(run, key, value, step=step)
        return tmp_path / "mlruns" / experiment / run

    folder = log([(0, 3.0), (1, 2.5), (2, math.nan), (1, 2.25)])
    for found in (find(tmp_path), find(tmp_path / "mlruns"), find(folder), find(folder / "metrics")):
        assert found.attempts() == [{0: 3, 1: 2.5, 2: NAN}, {1: 2.25}]
        assert found.attempts("grad_norm") == [{0: 0, 1: 1, 2: 2}, {1: 1}]
    assert read_paths([folder / "metrics/train/loss"]).spans() == [(0, 2), (1, 1)]
    log([(0, 5.0), (1, 4.0)])
    with pytest.raises(DumpError, match="several runs"):
        find(tmp_path)


def test_none_of_the_writers_is_imported():
    heavy = "{'torch', 'tensorflow', 'tensorboard', 'pandas', 'google.protobuf'}"
    code = f"import sys, gradtool.logs.search; sys.exit(bool({heavy} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True)
