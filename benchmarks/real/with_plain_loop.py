"""An attempt in a hand-written loop, with a hand-written log."""

from __future__ import annotations

import csv
import json
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import gradtool
from benchmarks.real.data import Data
from benchmarks.real.recipe import Attempt, CombineSettings
from benchmarks.real.witness import Witness

FIRST_STEP = 0


def log_of(recipe: CombineSettings) -> str:
    return "log.csv" if recipe.seed % 2 else "log.jsonl"


def train(
    folder: Path, recipe: CombineSettings, attempt: Attempt, model: nn.Module, data: Data, witness: Witness
) -> None:
    optimizer, scaler = recipe.new_optimizer(model), recipe.new_scaler()
    scheduler = recipe.new_scheduler(optimizer, attempt)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    batches = iter(DataLoader(data.between(attempt.start, attempt.stop), recipe.batch))
    if attempt.start:
        saved = torch.load(folder / "checkpoint.pt")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        torch.set_rng_state(saved["random"])
        print(f"resuming from step {attempt.start}")
    with gradtool.Recorder(model, folder / "grads", budget_bytes=0) as recorder:
        for step in range(attempt.start, attempt.stop):
            optimizer.zero_grad()
            loss, rate = 0.0, scheduler.get_last_lr()[0]
            for _ in range(recipe.accumulate):
                with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
                    share = model(**next(batches)).loss / recipe.accumulate
                scaler.scale(share).backward()
                loss += share.item()
            recorder.record(step, loss, scaler, lr=rate)
            scaler.unscale_(optimizer)
            row = {"step": step, "loss": loss}
            norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
            if recipe.clip:
                nn.utils.clip_grads_with_norm_(model.parameters(), recipe.clip, norm)
            if recipe.logs_norm:
                row |= {"grad_norm": norm.item(), "lr": rate}
                row |= {"loss_scale": scaler.get_scale()} if scaler.is_enabled() else {}
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            witness.end_step()
            if (step + 1) % recipe.log_every == 0:
                _log(folder / log_of(recipe), row)
            if step + 1 == recipe.checkpoint:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**states, "random": torch.get_rng_state()}, folder / "checkpoint.pt")


def _log(path: Path, row: dict[str, float]) -> None:
    print(" | ".join(f"{name} {value:.5g}" for name, value in row.items()))
    is_new = not path.exists()
    with path.open("a", newline="") as file:
        if path.suffix == ".jsonl":
            print(json.dumps(row), file=file)
        else:
            csv.writer(file).writerows([row.keys(), row.values()] if is_new else [row.values()])
