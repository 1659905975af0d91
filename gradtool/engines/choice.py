"""From --engine, --device and --threads to an engine. torch is imported only if it is chosen."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from gradtool.engines.base import Engine
from gradtool.errors import EngineError, UsageError

DEFAULT_DEVICE_MEMORY = 512 << 20
_MOST_DEFAULT_THREADS = 8  # enough to outrun storage, and polite on a login node
GPU_LANES = 4
_CPU_LANE_MEMORY = 16 << 20  # gives batches that stay in the cache


class EngineChoice(NamedTuple):
    engine: str | None = None
    device: str = "cpu"
    threads: int | None = None
    device_memory: int = DEFAULT_DEVICE_MEMORY

    def check(self) -> None:
        if not re.fullmatch(r"cpu|cuda(:[0-9]{1,3})?", self.device):
            raise UsageError(f"--device is cpu, cuda or cuda:N, not '{self.device}'")
        if self.engine == "native" and self.device != "cpu":
            raise UsageError("the native engine runs on the CPU only; leave --engine out")


def open_engine(choice: EngineChoice, notify: Callable[[str], None]) -> Engine:
    choice.check()
    if choice.device != "cpu":
        return _open_cuda(choice, notify)
    threads = choice.threads or min(_usable_cores(), _MOST_DEFAULT_THREADS)
    if choice.engine != "torch":
        try:
            from gradtool.engines.native import NativeEngine
        except ImportError as error:
            missing = "the native engine was not built (reinstall with a C compiler to get it)"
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
        raise EngineError(f"--device {name}: the last GPU here is cuda:{torch.cuda.device_count() - 1}")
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
