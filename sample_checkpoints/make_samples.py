"""Remakes the samples from real backward passes. From the repository root:

python -m sample_checkpoints.make_samples

hot_finetune is a copy from benchmarks.real: its run distilgpt2-0-lora-trainer-hot_warmup.
"""

from __future__ import annotations

import csv
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from benchmarks.faults.models import Text, Transformer, loss_of

FOLDER = Path(__file__).parent
NAN_LAYER = "h.2.mlp.c_fc"
LOSS_SCALE = 2.0**19
LAST_GOOD_STEP, LAST_STEP = 23, 35
GOOD_RATE, BAD_RATE = 0.1, 8.0
SWEEP_STEPS = 60


def fresh(dtype: torch.dtype = torch.float32) -> tuple[nn.Module, Text]:
    torch.manual_seed(0)
    return Transformer().to(dtype), Text()


def save(model: nn.Module, path: Path) -> None:
    save_file({name: p.grad for name, p in model.named_parameters() if p.grad is not None}, path)
    path.chmod(0o644)


def one_pass(name: str, dtype: torch.dtype, loss_scale: float = 1.0) -> None:
    model, text = fresh(dtype)
    (loss_scale * loss_of(model, text.batch())).backward()
    save(model, FOLDER / name)


def nan_backward() -> None:
    def add_root_of_zero(_layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        # Adds nothing going forward, but the slope of a root at 0 is infinite, and Inf x 0 is NaN.
        first_unit = torch.arange(output.shape[-1]) == 0
        return output + first_unit * (0 * output[..., :1]).sqrt()

    model, text = fresh()
    model.get_submodule(NAN_LAYER).register_forward_hook(add_root_of_zero)
    loss_of(model, text.batch()).backward()
    save(model, FOLDER / "nan_backward.safetensors")


def diverged_run() -> None:
    folder = FOLDER / "diverged_run"
    folder.mkdir(exist_ok=True)
    model, text = fresh()
    optimizer = torch.optim.SGD(model.parameters(), lr=GOOD_RATE)
    with (folder / "log.csv").open("w", newline="") as file:
        log = csv.writer(file, lineterminator="\n")
        log.writerow(["step", "loss", "lr"])
        for step in range(LAST_STEP + 1):
            rate = optimizer.param_groups[0]["lr"] = GOOD_RATE if step <= LAST_GOOD_STEP else BAD_RATE
            optimizer.zero_grad()
            loss = loss_of(model, text.batch())
            loss.backward()
            save(model, folder / f"step_{step}.safetensors")
            log.writerow([step, f"{loss.item():.6g}", rate])
            optimizer.step()


def sweep() -> None:
    for name, rate in zip("abcd", (0.03, 0.1, 0.3, BAD_RATE), strict=True):
        folder = FOLDER / "sweep" / name
        folder.mkdir(parents=True, exist_ok=True)
        model, text = fresh()
        optimizer, rows = torch.optim.SGD(model.parameters(), lr=rate), ["step,loss"]
        for step in range(SWEEP_STEPS):
            optimizer.zero_grad()
            (loss := loss_of(model, text.batch())).backward()
            optimizer.step()
            rows.append(f"{step},{loss.item():.6g}")
        (folder / "log.csv").write_text("\n".join(rows) + "\n")
        (folder / "config.json").write_text(json.dumps({"optimizer": "sgd", "lr": rate}) + "\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    one_pass("healthy_f32.safetensors", torch.float32)
    one_pass("healthy_bf16.safetensors", torch.bfloat16)
    one_pass("overflow_fp16.safetensors", torch.float16, LOSS_SCALE)
    nan_backward()
    diverged_run()
    sweep()
