"""Saves the inputs and the RNG state of a step that mattered. Only the user can read the files."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from heapq import nlargest
from pathlib import Path
from typing import Any

from torch import Tensor

from gradtool.batches.saved import BATCH_KEY, BATCH_VERSION
from gradtool.formats.new_file import NewTensor, write_tensors
from gradtool.formats.torch_tensors import STORED_TYPES, byte_blocks, stored_shape
from gradtool.inventory.file_names import BATCHES, SUFFIX
from gradtool.recorder.folder import OutputFolder
from gradtool.recorder.settings import Settings
from gradtool.recorder.trace.calls import Call
from gradtool.recorder.trace.taped_step import TapedStep, nbytes_of
from gradtool.recorder.triggers import SPIKE
from gradtool.recorder.warn_once import WarnOnce
from gradtool.training import live

_LATEST, _LARGEST = 2, 5  # of one trigger and rank, which are kept beside the first


class BatchWriter:
    def __init__(
        self,
        folder: OutputFolder,
        settings: Settings,
        rank: int | None,
        warn: WarnOnce,
        arguments: Callable[[], Mapping[str, Any]],
    ) -> None:
        """`arguments` gives a framework's own."""
        self._folder, self._settings, self._rank, self._warn = folder, settings, rank, warn
        self._arguments = arguments
        self._rises: dict[Path, float] = {}  # of the spikes

    def save(
        self, taped: TapedStep, step: int, trigger: str, shares: Mapping[str, Any] = {}, rise: float = 0
    ) -> str | None:
        """Returns the path within the folder, if the batch was written."""
        if not self._settings.save_batch:
            return None
        with self._folder.writing() as folder:
            tensors, notes = _batch_of(taped, taped.training_calls() if trigger == SPIKE else taped.calls)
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
            spare = older[1 : 1 - _LATEST]
            for old in set(spare) - set(
                nlargest(_LARGEST, self._rises.keys() & spare, self._rises.__getitem__)
            ):
                old.unlink()
                self._rises.pop(old, None)
            self._rises |= {path: rise} if rise else {}
            stored = [
                NewTensor(
                    name, STORED_TYPES[tensor.dtype], stored_shape(tensor), partial(byte_blocks, tensor)
                )
                for name, tensor in tensors.items()
                if tensor.dtype in STORED_TYPES
            ]
            notes |= {**shares, "order": list(tensors), **self._tokenizer_notes(taped)}
            record = json.dumps({"version": BATCH_VERSION, "step": step, "rank": self._rank, **notes})
            write_tensors(str(path), stored, {BATCH_KEY: record}, overwrite=True, private=True)
            return os.path.relpath(path, folder)
        return None

    def _tokenizer_notes(self, taped: TapedStep) -> dict[str, Any]:
        """The Trainer's folder, what a Hugging Face model was loaded from, and the rows of the largest embedding."""
        modules = [module for model in taped.models for module in model.modules()]
        loaded = next(filter(None, (vars(module).get("name_or_path") for module in modules)), None)
        places = map(str, filter(None, (getattr(self._arguments().get("args"), "output_dir", None), loaded)))
        return {
            "tokenizer_places": [os.path.abspath(one) if os.path.isdir(one) else one for one in places],
            "vocabulary": max((vars(module).get("num_embeddings", 0) for module in modules), default=0),
        }


def _batch_of(taped: TapedStep, calls: Sequence[Call]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and what is no tensor. A name that comes again, as with accumulation, gets `#2`, `#3` and so on."""
    counts: Counter[str] = Counter()
    tensors: dict[str, Tensor] = {}
    for name, _, tensor in taped.inputs(calls):
        counts[name] += 1
        tensors[name + (f"#{counts[name]}" if counts[name] > 1 else "")] = live.local(tensor).to_dense()
    rng = next((call.state.rng for call in calls if call.state.rng), None)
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
