"""Saves the inputs and the RNG state of a step that mattered. Only the user can read the files."""

from __future__ import annotations

import json
import os
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from gradtool.formats.new_file import NewTensor, write_tensors
from gradtool.formats.torch_tensors import STORED_TYPES, byte_blocks, stored_shape
from gradtool.inventory.file_names import BATCHES, SUFFIX
from gradtool.recorder.folder import OutputFolder
from gradtool.recorder.messages import WarnOnce
from gradtool.recorder.settings import Settings
from gradtool.recorder.trace.taped_step import TapedStep, nbytes_of
from gradtool.training import live

BATCH_KEY, BATCH_VERSION = "gradtool_batch", 1
_MOST_BATCHES = 3  # of one trigger and rank: the first, and the latest


class BatchWriter:
    def __init__(self, folder: OutputFolder, settings: Settings, rank: int | None, warn: WarnOnce) -> None:
        self._folder, self._settings, self._rank, self._warn = folder, settings, rank, warn

    def save(self, taped: TapedStep, step: int, trigger: str) -> str | None:
        """Returns the path within the folder, if the batch was written."""
        if not self._settings.save_batch:
            return None
        with self._folder.writing() as folder:
            tensors, notes = _batch_of(taped)
            if not tensors or not self._folder.has_room(size := nbytes_of(list(tensors.values()))):
                return None
            used = (
                batch_bytes(folder)
                + _bytes_of(folder, f"step_*{SUFFIX}")
                + _bytes_of(folder, f"step_*/*{SUFFIX}")
            )
            if used + size > self._settings.budget_bytes:
                self._warn("a batch is left out, to stay within budget_bytes")
                return None
            ending = f".{trigger}" + (SUFFIX if self._rank is None else f".rank{self._rank}{SUFFIX}")
            path = Path(folder, BATCHES, f"step_{step}{ending}")
            path.parent.mkdir(exist_ok=True)
            older = sorted(
                set(path.parent.glob(f"step_*{ending}")) - {path}, key=lambda old: old.stat().st_mtime_ns
            )
            if len(older) >= _MOST_BATCHES:
                older[1].unlink()
            stored = [
                NewTensor(
                    name, STORED_TYPES[tensor.dtype], stored_shape(tensor), partial(byte_blocks, tensor)
                )
                for name, tensor in tensors.items()
                if tensor.dtype in STORED_TYPES
            ]
            record = json.dumps({"version": BATCH_VERSION, "step": step, "rank": self._rank, **notes})
            write_tensors(str(path), stored, {BATCH_KEY: record}, overwrite=True, private=True)
            return os.path.relpath(path, folder)
        return None


def _batch_of(taped: TapedStep) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and what is no tensor. A name that comes again, as with accumulation, gets `#2`, `#3` and so on."""
    counts: Counter[str] = Counter()
    tensors: dict[str, Tensor] = {}
    for name, _, tensor in taped.inputs():
        counts[name] += 1
        tensors[name + (f"#{counts[name]}" if counts[name] > 1 else "")] = live.local(tensor).to_dense()
    rng = next((call.state.rng for call in taped.calls if call.state.rng), None)
    if rng is None:
        return tensors, {}
    weights = (weight for model in taped.models for weight in model.parameters())
    device = next((weight.device for weight in weights if weight.device.type != "cpu"), None)
    if device and (device.type, device.index) in rng.devices:
        tensors[f"rng.{device.type}"] = rng.devices[device.type, device.index]
    kind, keys, *rest = rng.numpy
    return tensors | {"rng.cpu": rng.cpu}, {
        "rng.python": rng.python,
        "rng.numpy": [kind, keys.tolist(), *rest],
    }


def _bytes_of(folder: str, pattern: str) -> int:
    total = 0
    for path in Path(folder).glob(pattern):
        with suppress(FileNotFoundError):  # another rank may be making room
            total += path.stat().st_size
    return total


def batch_bytes(folder: str) -> int:
    return _bytes_of(folder, f"{BATCHES}/*{SUFFIX}")
