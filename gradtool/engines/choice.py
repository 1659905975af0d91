"""Creates the engine that --engine, --device and --threads ask for. It imports torch only for the torch engine."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from gradtool.engines.base import Engine
from gradtool.errors import EngineError, UsageError

DEFAULT_DEVICE_MEMORY = 512 << 20
_MAX_DEFAULT_THREADS = 8  # faster than storage, without hogging a login node
GPU_LANES = 4
_CPU_LANE_MEMORY = 16 << 20  # keeps each batch within the CPU cache


class EngineChoice(NamedTuple):
    """The options that select an engine. With no `engine`, it is native if that can be used, and torch otherwise."""

    engine: str | None = None
    device: str = "cpu"
    threads: int | None = None
    device_memory: int = DEFAULT_DEVICE_MEMORY

    def check(self) -> None:
        """Raises UsageError for options that contradict each other, without importing any engine."""
        if not re.fullmatch(r"cpu|cuda(:[0-9]{1,3})?", self.device):
            raise UsageError(f"--device must be cpu, cuda or cuda:N, not '{self.device}'")
        if self.engine == "native" and self.device != "cpu":
            raise UsageError("--engine native runs on the CPU only; remove it, or use --device cpu")


def open_engine(choice: EngineChoice, notify: Callable[[str], None]) -> Engine:
    """Creates the engine. It never falls back from CUDA to the CPU."""
    choice.check()
    if choice.device != "cpu":
        return _open_cuda(choice, notify)
    threads = choice.threads or min(_usable_cores(), _MAX_DEFAULT_THREADS)
    if choice.engine != "torch":
        try:
            from gradtool.engines.native import NativeEngine
        except ImportError as error:
            missing = "gradtool's C extension is not built (reinstall gradtool with a C compiler available)"
            if choice.engine == "native":
                raise EngineError(missing) from error
            notify(f"{missing}; using the slower torch engine")
        else:
            return NativeEngine(threads)
    import torch

    from gradtool.engines.torch_engine import TorchEngine

    return TorchEngine(threads, torch.device("cpu"), _CPU_LANE_MEMORY)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _open_cuda(choice: EngineChoice, notify: Callable[[str], None]) -> Engine:
    import torch

    from gradtool.engines.torch_engine import MIN_LANE_MEMORY, TorchEngine
    from gradtool.engines.triton_check import TritonKernels

    name, budget = choice.device, choice.device_memory
    if not torch.cuda.is_available():
        cause = "no CUDA GPU is visible" if torch.version.cuda else "this build of torch has no CUDA support"
        raise EngineError(f"--device {name}: {cause}; use --device cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise EngineError(
            f"--device {name}: no such GPU; the last GPU is cuda:{torch.cuda.device_count() - 1}"
        )
    if budget < MIN_LANE_MEMORY:
        raise UsageError(f"--device-memory must be at least {MIN_LANE_MEMORY >> 20} MB")
    try:
        free, _ = torch.cuda.mem_get_info(index)
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise EngineError(f"--device {name} cannot be used ({cause}); use --device cpu") from error
    if free < budget:
        raise EngineError(
            f"--device {name} has {free >> 20:,} MB free and {budget >> 20:,} MB are needed; "
            "lower --device-memory, or use --device cpu"
        )
    lanes = min(choice.threads or GPU_LANES, budget // MIN_LANE_MEMORY)
    device = torch.device("cuda", index)
    return TorchEngine(lanes, device, budget // lanes, TritonKernels.if_installed(device, notify))
