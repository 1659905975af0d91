"""Follows the DataLoader that the training takes its batches from."""

from __future__ import annotations

import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Size
from torch.utils.data import RandomSampler

from gradtool.recorder.audits.samples import checksum_of
from gradtool.recorder.hooks.frames import Site, site_of_caller
from gradtool.recorder.hooks.private import loader_state
from gradtool.recorder.trace.nests import tensors_in

_FIRST_BATCHES, _TENSORS = 16, 4  # that get a checksum, of each epoch and of each batch


@dataclass(eq=False)
class Epoch:
    """One pass over a loader."""

    iterator: weakref.ref[Any]
    batch_sampler: Any  # the same for each epoch of a loader
    workers: int
    site: Site
    position: int = 0
    batches: dict[int, str] = field(default_factory=dict)  # checksums, by position
    shapes: set[Size] = field(default_factory=set)
    trained: set[int] = field(default_factory=set)  # the first positions that a backward pass followed

    @property
    def sampler(self) -> Any:
        """Within any batch samplers."""
        sampler = self.batch_sampler
        while names := {"sampler", "batch_sampler"} & getattr(sampler, "__dict__", {}).keys():
            sampler = vars(sampler)[min(names)]
        return sampler

    @property
    def is_shuffled(self) -> bool:
        return (
            isinstance(self.sampler, RandomSampler)
            or getattr(self.sampler, "__dict__", {}).get("shuffle") is True
        )

    @property
    def length(self) -> int | None:
        """In batches. It calls the sampler's `__len__`, so ask only when a report depends on it."""
        with suppress(TypeError, NotImplementedError):  # a stream has none
            return len(self.batch_sampler)
        return None


class Loaders:
    def __init__(self) -> None:
        self.epoch: Epoch | None = None  # whose batch the last backward pass followed
        self.earlier: Epoch | None = None  # the same loader's, before it
        self.epochs = self.batches = 0  # that were trained on
        self._latest: Epoch | None = None  # of any loader
        self._open: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()

    def on_batch(self, iterator: Any, batch: Any) -> None:
        position, workers, batch_sampler = loader_state(iterator)
        epoch = self._open.get(iterator)
        if epoch is None or position <= epoch.position:  # persistent workers keep their iterator
            epoch = self._open[iterator] = Epoch(
                weakref.ref(iterator), batch_sampler, workers, site_of_caller()
            )
        epoch.position, self._latest = position, epoch
        if position <= _FIRST_BATCHES and (tensors := tensors_in(batch)[:_TENSORS]):
            epoch.shapes.update(
                tensor.shape for tensor in tensors if tensor.ndim > 1 and not tensor.is_nested
            )
            epoch.batches[position] = checksum_of(tensors) or ""

    def on_backward(self) -> None:
        latest, self._latest = self._latest, None
        if latest is None:
            return
        if latest is not self.epoch:
            is_same_loader = self.epoch is not None and self.epoch.batch_sampler is latest.batch_sampler
            self.earlier, self.epoch = self.epoch if is_same_loader else None, latest
            self.epochs += is_same_loader
        self.batches += 1
        latest.trained.add(min(latest.position, _FIRST_BATCHES))
