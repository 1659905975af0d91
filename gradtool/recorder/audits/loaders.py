"""Tracks which DataLoader, epoch and batch each backward pass trains on."""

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

_HASHED_BATCHES, _HASHED_TENSORS = 16, 4  # the first of each epoch, and the first of each batch


@dataclass(eq=False)
class Epoch:
    """One pass over a loader."""

    iterator: weakref.ref[Any]
    batch_sampler: Any  # identifies the loader across epochs
    workers: int
    site: Site
    position: int = 0
    checksums: dict[int, str] = field(default_factory=dict)  # of the first batches, by position
    shapes: set[Size] = field(default_factory=set)
    trained: set[int] = field(default_factory=set)  # the first positions that a backward pass trained on

    @property
    def sampler(self) -> Any:
        """The innermost sampler, inside any batch samplers."""
        sampler = self.batch_sampler
        while names := {"sampler", "batch_sampler"} & getattr(sampler, "__dict__", {}).keys():
            sampler = vars(sampler)[min(names)]
        return sampler

    @property
    def is_shuffled(self) -> bool:
        settings = getattr(self.sampler, "__dict__", {})
        return isinstance(self.sampler, RandomSampler) or settings.get("shuffle") is True

    @property
    def length(self) -> int | None:
        """The number of batches. It runs the user's `__len__`, so read it only when a report depends on it."""
        with suppress(TypeError, NotImplementedError):  # a stream has none
            return len(self.batch_sampler)
        return None


class Loaders:
    def __init__(self) -> None:
        self.epoch: Epoch | None = None  # of the batch that was last trained on
        self.previous_epoch: Epoch | None = None  # of the same loader
        self.epochs = self.batches = 0  # trained on so far; `epochs` counts finished ones
        self._latest: Epoch | None = None  # of the last batch that any loader gave
        self._by_iterator: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()

    def on_batch(self, iterator: Any, batch: Any) -> None:
        position, workers, batch_sampler = loader_state(iterator)
        epoch = self._by_iterator.get(iterator)
        if epoch is None or position <= epoch.position:  # persistent workers keep their iterator
            epoch = Epoch(weakref.ref(iterator), batch_sampler, workers, site_of_caller())
            self._by_iterator[iterator] = epoch
        epoch.position, self._latest = position, epoch
        if position <= _HASHED_BATCHES and (tensors := tensors_in(batch)[:_HASHED_TENSORS]):
            epoch.shapes |= {tensor.shape for tensor in tensors if tensor.ndim > 1 and not tensor.is_nested}
            epoch.checksums[position] = checksum_of(tensors) or ""

    def on_backward(self) -> None:
        latest, self._latest = self._latest, None
        if latest is None:
            return
        if latest is not self.epoch:
            is_same_loader = self.epoch is not None and self.epoch.batch_sampler is latest.batch_sampler
            self.previous_epoch, self.epoch = self.epoch if is_same_loader else None, latest
            self.epochs += is_same_loader
        self.batches += 1
        latest.trained.add(min(latest.position, _HASHED_BATCHES))
