"""`python -m benchmarks.live_tensors [DEVICE]`: the Python API beside torch, on GPT-2's gradients and tiny ones."""

import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from itertools import count

import torch

import gradtool

WIDTH = 768
BLOCK = [(WIDTH,)] * 6 + [
    (3 * WIDTH, WIDTH),
    (3 * WIDTH,),
    (WIDTH, WIDTH),
    (4 * WIDTH, WIDTH),
    (4 * WIDTH,),
    (WIDTH, 4 * WIDTH),
]
SHAPES = [(50257, WIDTH), (1024, WIDTH), *BLOCK * 12, (WIDTH,), (WIDTH,)]
# Prints the growth of peak memory in the forward pass, in MB.
MAX_NORM_PENALTY = """
import resource, sys, torch, gradtool
device = sys.argv[2]
def norm(w):
    return gradtool.param_norm([w], float("inf")) if sys.argv[1] == "param_norm" else w.abs().max()
def peak():
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return torch.cuda.max_memory_allocated() if device == "cuda" else host
norm(torch.ones(9, device=device, requires_grad=True))
weights = [torch.randn(8192, 8192, device=device, requires_grad=True) for _ in range(4)]
before = peak()
penalty = sum(norm(w) ** 2 for w in weights)
print(round((peak() - before) / 1e6))
"""


def compare_calls(title: str, calls: Mapping[str, Callable[[], object]], repeats: int = 15) -> None:
    """Medians, after one warm-up, with the calls taking turns."""
    times: dict[str, list[float]] = {label: [] for label in calls}
    for _ in range(repeats + 1):
        for label, call in calls.items():
            start = time.perf_counter()
            call()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[label].append(time.perf_counter() - start)
    medians = {label: statistics.median(seconds[1:]) for label, seconds in times.items()}
    print(f"\n{title}")
    for label, median in medians.items():
        print(
            f"  {label:<48} {median * 1e3:8.2f} ms {median / next(iter(medians.values())):6.2f}x", flush=True
        )


def time_api(device: str, dtype: torch.dtype, shapes: list[tuple[int, ...]], folder: str) -> None:
    model = torch.nn.ParameterList(torch.empty(shape, device=device, dtype=dtype) for shape in shapes)
    parameters, steps, theirs = list(model), count(), torch.nn.utils
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    gradients = [parameter.grad for parameter in parameters]
    title = f"{len(shapes):,} {dtype} gradients on {device}, {sum(map(math.prod, shapes)) / 1e6:.1f}M in all"

    def record() -> None:
        recorder.record(next(steps), loss=1.0)

    def clip(function: Callable[..., object]) -> Callable[[], object]:
        """Each limit is under the last, so that every call has something to clip."""
        return lambda: function(parameters, 300 * 0.93 ** next(steps))

    calls = {
        "torch get_total_norm": lambda: theirs.get_total_norm(gradients),
        "gradtool get_total_norm": lambda: gradtool.get_total_norm(gradients),
    }
    compare_calls(title, calls)
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        calls = {
            f"torch {name}": clip(getattr(theirs, name)),
            f"gradtool {name}": clip(getattr(gradtool, name)),
        }
        compare_calls(title, calls)
    # A recorder listens to torch, so it comes last.
    with gradtool.Recorder(model, folder) as recorder:
        compare_calls(title, {"a recorded step": record})
    print(f"  journal: {os.path.getsize(f'{folder}/gradtool-journal.jsonl') / 16:,.0f} bytes a step")


def main(device: str) -> None:
    print("peak memory added by the max-norm penalty of four 268 MB matrices")
    for way in ("param_norm", "w.abs().max()"):
        print(
            f"  {way:<16} {int(subprocess.check_output([sys.executable, '-c', MAX_NORM_PENALTY, way, device]))} MB"
        )
    for dtype, shapes in (
        (torch.float32, SHAPES),
        (torch.bfloat16, SHAPES),
        (torch.float32, [(16,)] * 10_000),
    ):
        with tempfile.TemporaryDirectory() as folder:
            time_api(device, dtype, shapes, folder)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "cpu")
