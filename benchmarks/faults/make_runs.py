"""Trains runs and saves each as a folder of step_N.safetensors, with log.csv and the right answer.

python -m benchmarks.faults.make_runs FOLDER --seeds 0 12
"""

from __future__ import annotations

import argparse
import json
import random
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.faults.scenarios import SCENARIOS
from benchmarks.faults.training import Recipe


def make_run(root: Path, scenario: str, seed: int, copy: int = 0) -> Path:
    """Writes ROOT/NAME/ and ROOT/NAME.json. Seeds take the architectures in turn; every third is fp16."""
    name = f"{scenario}-{seed}-{copy}"
    chance = random.Random(name)
    kind, _ = SCENARIOS[scenario]
    architecture = kind.architectures[(seed + copy) % len(kind.architectures)]
    recipe = Recipe.drawn(chance.getrandbits(32), architecture, (seed + copy) % 3 == 0, chance)
    trainer = kind(recipe, chance)
    folder = root / name
    folder.mkdir(parents=True, exist_ok=True)
    trainer.train(folder)
    truth = trainer.truth()
    answer = {"scenario": scenario, "recipe": asdict(trainer.recipe), "truth": truth and asdict(truth)}
    (root / f"{name}.json").write_text(json.dumps(answer))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs=2, metavar=("FIRST", "END"), required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # slower than the plain kernels at these sizes
    for seed in range(*arguments.seeds):
        for scenario, (_, copies) in SCENARIOS.items():
            for copy in range(copies):
                make_run(arguments.folder, scenario, seed, copy)
        print(f"seed {seed} done", flush=True)


if __name__ == "__main__":
    main()
