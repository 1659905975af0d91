"""Saves the inputs and the RNG state of a spike or a nonfinite step, in files that only their owner can read."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from gradtool.batches.saved import BATCH_KEY, BATCH_VERSION
from gradtool.formats.new_file import NewTensor, write_tensors
from gradtool.formats.torch_tensors import STORED_TYPES, byte_blocks, stored_shape
from gradtool.inventory.file_names import BATCHES, SUFFIX
from gradtool.recorder.folder import OutputFolder
from gradtool.recorder.settings import Settings
from gradtool.recorder.trace.calls import Call, with_ancestors
from gradtool.recorder.trace.taped_step import TapedStep, nbytes_of
from gradtool.recorder.triggers import NONFINITE, SPIKE
from gradtool.recorder.warn_once import WarnOnce
from gradtool.training import live

_LATEST, _LARGEST = 2, 5  # the first spike keeps its batch, and so do this many latest and largest ones
_KEEP = ".keep"  # the suffix of an empty file that protects the batch of the same name


class BatchWriter:
    """Writes one rank's batches, within the disk budget. It deletes only batches that it wrote itself."""

    def __init__(
        self,
        folder: OutputFolder,
        settings: Settings,
        rank: int | None,
        warn: WarnOnce,
        arguments: Callable[[], Mapping[str, Any]],
    ) -> None:
        """`arguments` returns the Trainer's arguments or Lightning's hyperparameters."""
        self._folder, self._settings, self._rank, self._warn = folder, settings, rank, warn
        self._arguments = arguments
        self._spikes: dict[Path, float] = {}  # the factor of each spike whose batch is on disk, oldest first

    def save_spike(self, taped: TapedStep, step: int, factor: float, notes: Mapping[str, Any]) -> str | None:
        """Saves the batch of a spike, and deletes the batches of this recording's less important spikes."""
        if not (name := self._save(taped, taped.training_calls(), step, SPIKE, notes)):
            return None
        with self._folder.writing() as folder:
            self._spikes[Path(folder, name)] = factor
            older = list(self._spikes)[1:-_LATEST]
            for path in sorted(older, key=self._spikes.__getitem__)[:-_LARGEST]:
                del self._spikes[path]
                if not path.with_suffix(_KEEP).exists():
                    path.unlink(missing_ok=True)
        return name

    def save_nonfinite(self, taped: TapedStep, step: int, culprit: Call | None = None) -> str | None:
        """Saves a nonfinite step's batch. It is never deleted, since the step's report names it.

        If `culprit` is no part of the training step, such as an evaluation, its inputs are saved instead.
        """
        calls = taped.training_calls()
        if taped.losses is None:  # the bad forward pass had no backward pass
            calls = with_ancestors([call for call in taped.calls if call.state.wants_gradients])
        return self._save(
            taped, [culprit] if culprit and culprit not in calls else calls, step, NONFINITE, {}
        )

    def _save(
        self, taped: TapedStep, calls: Sequence[Call], step: int, trigger: str, notes: Mapping[str, Any]
    ) -> str | None:
        """Writes the inputs of these calls to a file. Returns its path within the folder, or None if not written."""
        if not self._settings.save_batch:
            return None
        with self._folder.writing() as folder:
            tensors, rng_states = _batch_of(taped, calls)
            if not tensors or not self._folder.has_room(size := nbytes_of(list(tensors.values()))):
                return None
            dump_bytes = _bytes_of(folder, f"step_*{SUFFIX}") + _bytes_of(folder, f"step_*/*{SUFFIX}")
            if dump_bytes + batch_bytes(folder) + size > self._settings.budget_bytes:
                self._warn("a batch was not saved, since it would exceed budget_bytes")
                return None
            rank = "" if self._rank is None else f".rank{self._rank}"
            path = Path(folder, BATCHES, f"step_{step}.{trigger}{rank}{SUFFIX}")
            path.parent.mkdir(exist_ok=True)
            stored = [
                NewTensor(
                    name, STORED_TYPES[tensor.dtype], stored_shape(tensor), partial(byte_blocks, tensor)
                )
                for name, tensor in tensors.items()
                if tensor.dtype in STORED_TYPES
            ]
            record = {"version": BATCH_VERSION, "step": step, "rank": self._rank, "order": list(tensors)}
            record |= {**rng_states, **notes, **self._tokenizer_notes(taped)}
            write_tensors(str(path), stored, {BATCH_KEY: json.dumps(record)}, overwrite=True, private=True)
            return os.path.relpath(path, folder)
        return None

    def _tokenizer_notes(self, taped: TapedStep) -> dict[str, Any]:
        """Metadata from which `gradtool batch` finds the tokenizer: where it may be, and the vocabulary's size."""
        modules = [module for model in taped.models for module in model.modules()]
        loaded = next(filter(None, (vars(module).get("name_or_path") for module in modules)), None)
        places = map(str, filter(None, (getattr(self._arguments().get("args"), "output_dir", None), loaded)))
        return {
            "tokenizer_places": [
                os.path.abspath(place) if os.path.isdir(place) else place for place in places
            ],
            "vocabulary": max((vars(module).get("num_embeddings", 0) for module in modules), default=0),
        }


def protect_batch(path: str) -> None:
    """Keeps a spike's batch from being deleted. The mark is a file, since another rank may own the batch."""
    with suppress(OSError):
        Path(path).with_suffix(_KEEP).touch(0o600)


def _batch_of(taped: TapedStep, calls: Sequence[Call]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The inputs of these calls with torch's RNG states, and the RNG states of Python and numpy.

    A name that repeats, as under gradient accumulation, gets `#2`, `#3` and so on.
    """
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
        with suppress(FileNotFoundError):  # another rank may be deleting it
            total += path.stat().st_size
    return total


def batch_bytes(folder: str) -> int:
    return _bytes_of(folder, f"{BATCHES}/*{SUFFIX}")
