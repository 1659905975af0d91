"""`python -m benchmarks.cuda`: `--device cuda` beside torch, and beside just moving the bytes."""

import contextlib
import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks import live_tensors
from benchmarks.live_tensors import compare_calls
from benchmarks.timing import GRADTOOL, compare, dump
from gradtool.cli.main import run

CHUNK = 16 << 20
TORCH_SCRIPT = """
import sys, torch
from safetensors.torch import load_file
print(torch.nn.utils.get_total_norm(list(load_file(sys.argv[1], device="cuda").values())).item())
"""


def read_and_copy(path: Path, streams: list[torch.cuda.Stream]) -> None:
    """Each thread reads into one of two pinned buffers while the other is being copied."""
    descriptor, size, threads = os.open(path, os.O_RDONLY), path.stat().st_size, len(streams)

    def lane(first: int) -> None:
        with torch.cuda.stream(streams[first]):
            target = torch.empty(CHUNK, dtype=torch.uint8, device="cuda")
            buffers = [
                (torch.empty(CHUNK, dtype=torch.uint8, pin_memory=True), torch.cuda.Event()) for _ in range(2)
            ]
            for turn, offset in enumerate(range(first * CHUNK, size, threads * CHUNK)):
                buffer, copied = buffers[turn % 2]
                copied.synchronize()
                os.preadv(descriptor, [buffer.numpy()], offset)
                target.copy_(buffer, non_blocking=True)
                copied.record()
            streams[first].synchronize()

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lane, range(threads)))
    os.close(descriptor)


def gradtool(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert run(list(map(str, arguments))) == 0


def scans(path: Path) -> None:
    on_gpu, streams = [path, "--device", "cuda"], [torch.cuda.Stream() for _ in range(8)]
    calls = {
        "bare pinned read and copy, 4 threads": lambda: read_and_copy(path, streams[:4]),
        "bare pinned read and copy, 1 thread": lambda: read_and_copy(path, streams[:1]),
        "bare pinned read and copy, 8 threads": lambda: read_and_copy(path, streams[:8]),
        "gradtool norm --device cuda": lambda: gradtool("norm", *on_gpu),
        "load_file + get_total_norm": lambda: torch.nn.utils.get_total_norm(
            list(load_file(path, device="cuda").values())
        ).item(),
        "gradtool norm, on the CPU": lambda: gradtool("norm", path),
    }
    compare_calls(f"2 GB of {path.name}, in a process that has started CUDA", calls, 9)


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, torch {torch.__version__}")
    for name in ("bf16", "f32"):
        scans(dump(name))
    path = dump("bf16")
    commands = {
        "stats": ["stats", path],
        "diff": ["diff", path, path],
        "clip, no output": ["clip", path, "--max-norm", 1],
    }
    for label, words in commands.items():
        calls = {
            device: lambda device=device, words=words: gradtool(*words, "--device", device)
            for device in ("cuda", "cpu")
        }
        compare_calls(f"{label}, 2 GB of bf16", calls, 1)
    whole = {
        "gradtool norm --device cuda": [*GRADTOOL, "norm", path, "--device", "cuda"],
        "torch script": [sys.executable, "-c", TORCH_SCRIPT, path],
    }
    compare("2 GB of bf16, whole process (the memory shown includes this parent's)", whole, 3)
    live_tensors.main("cuda")


if __name__ == "__main__":
    main()
