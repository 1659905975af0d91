"""The base framework adapter: one rank, with whole weights and their gradients in `.grad`."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from hashlib import blake2b
from itertools import chain
from operator import is_, methodcaller
from typing import Any

import numpy as np
from torch import Tensor, is_tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradtool.formats.header import Shape
from gradtool.formats.provenance import Provenance
from gradtool.recorder.hooks import private
from gradtool.recorder.hooks.patches import Patch
from gradtool.recorder.hooks.steps import StepHooks
from gradtool.recorder.trace.operands import has_float_values, real_entries
from gradtool.recorder.trace.unsharded import Cast, WholeWeight
from gradtool.training import live
from gradtool.training.gradient_stats import GradientStats, local_figures
from gradtool.training.gradients import as_distributed, named_gradients, named_parameters
from gradtool.training.modules import MODEL_WEIGHTS, dotted, named_modules
from gradtool.training.rank_group import RankGroup
from gradtool.training.ranks import rank_and_world
from gradtool.training.slices import Indices, indices_of, indices_within, is_held

_HASHED_TENSORS, _HASHED_ENTRIES = 3, 32


class PlainStack:
    """Gives the recorder a model's weights and gradients. Subclasses adapt it to DDP, FSDP, DeepSpeed and others."""

    library = ""  # `patches` and `link_master_weights` are called once this module is imported
    is_data_parallel = False  # the model is sharded, and every rank of the job has its own batches
    moves_gradients = False  # the framework moves the gradients out of `.grad` during backward
    owns_update = False  # the framework's step unscales and clips, so gradients are measured before it
    updates_in_backward = False  # the weights have already changed when the step is measured
    can_replay = True
    unaudited: tuple[str, ...] = ()  # the causes of the audits that cannot work with this framework

    def __init__(self, model: nn.Module, rank_group: RankGroup) -> None:
        self.model, self.rank_group = model, rank_group
        self.is_sharded = rank_group.is_sharded  # no rank has all the gradients
        self._scan_model()
        self._wrapping = self._current_wrapping()

    @staticmethod
    def fits(model: nn.Module, rank_group: RankGroup) -> bool:
        return True

    @classmethod
    def is_imported(cls) -> bool:
        return cls.library in sys.modules

    @staticmethod
    def patches(hooks: StepHooks) -> list[Patch]:
        """The patches that report the framework's backward passes, clips and updates."""
        return []

    @staticmethod
    def link_master_weights() -> Iterator[Optimizer]:
        """Registers the master weights of the framework's optimizers, and yields the optimizers not yet set up."""
        yield from ()

    def _named_weights(self) -> dict[str, Tensor]:
        return named_parameters(self.model)

    def _scan_model(self) -> None:
        self.modules = modules = list(named_modules(self.model))
        self.weights = self._named_weights()
        self._buffers = [
            (owner, table) for owner, module in modules if len(table := private.buffers_of(module))
        ]
        self._tables = [
            table(module) for _, module in modules for table in (private.parameters_of, private.children_of)
        ]
        self._entries = self._current_entries()
        self._is_distributed = bool(live.dtensor_positions(list(self.weights.values())))

    def _current_entries(self) -> list[Any]:
        """Every parameter and submodule, in a form that is quick to compare at each step."""
        return list(chain.from_iterable(map(methodcaller("values"), self._tables)))

    def _current_wrapping(self) -> tuple[bool, bool]:
        """Whether the weights are DTensors, and whether a framework's optimizer holds master copies of them."""
        weights = self.weights.values()
        is_linked = any(not linked.keys().isdisjoint(map(id, weights)) for linked in MODEL_WEIGHTS.values())
        return self._is_distributed, is_linked

    def refresh(self) -> bool:
        """Scans the model again if it has changed. Call it after backward, when FSDP has put its shards back.

        Returns False if this adapter no longer fits: the model has since been sharded or handed to a framework, or the
        process group has been created.
        """
        entries = self._current_entries()
        if len(entries) != len(self._entries) or not all(map(is_, entries, self._entries)):
            self._scan_model()
        return self._current_wrapping() == self._wrapping and rank_and_world()[0] in (
            None,
            self.rank_group.rank,
        )

    def buffers(self) -> dict[str, Tensor]:
        return {
            dotted(owner, name): buffer
            for owner, table in self._buffers
            for name, buffer in table.items()
            if buffer is not None
        }

    def updates_of(self, optimizer: Optimizer) -> int:
        """The optimizer's own count of finished updates. torch keeps it for each weight, and Apex for each group."""
        with suppress(TypeError, ValueError, RuntimeError, AttributeError):
            states = *optimizer.state.values(), *optimizer.param_groups
            return max(int(state.get("step", 0)) for state in states)
        return 0

    def scaler(self, seen: Any) -> Any:
        """The framework's own loss scale if it has one, and otherwise the GradScaler that the hooks have seen."""
        return seen

    def gradients(self) -> dict[str, Tensor]:
        """This rank's part of each gradient, by name."""
        return named_gradients(self.weights)

    def gradient_of(self, weight: Tensor) -> Tensor | None:
        return weight.grad

    def release_gradients(self) -> None:
        """Drops any references to the gradients, which the update is about to free."""

    def values_of(self, weight: Tensor) -> Tensor:
        """This rank's part of a weight."""
        return weight

    def values(self, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        """This rank's part of each weight, or of the named ones."""
        names = self.weights if names is None else names
        return {name: self.values_of(self.weights[name]) for name in names if name in self.weights}

    def weights_in(self, holder: nn.Module | Tensor) -> Iterable[Tensor]:
        """The weights that a module holds directly, or that a leaf of the autograd graph stands for."""
        if isinstance(holder, nn.Module):
            return filter(is_tensor, private.parameters_of(holder).values())
        return [holder]

    def whole_shapes(self) -> dict[str, Shape]:
        return {name: () if is_lazy(weight) else tuple(weight.shape) for name, weight in self.weights.items()}

    def place_of(self, name: str) -> object:
        """A key that is equal on two ranks if they hold the same part of a weight. None if this rank has no part."""
        weight = as_distributed(self.weights[name], self.weights[name])
        if not is_held(weight):
            return None
        return weight.shape, [(dim, at[:1].tolist(), len(at)) for dim, at in indices_of(weight).items()]

    def local_indices(self, name: str, indices: Indices) -> Indices:
        """Maps indices into the flattened weight to indices into this rank's part, or to -1 if it lacks them."""
        weight = as_distributed(self.weights[name], self.weights[name])
        if not is_held(weight):
            return np.full(len(indices), -1)
        kept = indices_of(weight)
        axes = [kept.get(dim, np.arange(size)) for dim, size in enumerate(weight.shape)]
        return indices_within(indices, weight.shape, axes)

    def gradient_version(self, weight: Tensor) -> tuple[int, int] | None:
        """The id and version of the weight's gradient. One of them changes whenever the gradient does."""
        gradient = self.gradient_of(weight)
        if gradient is None or not gradient.numel():
            return None
        return id(gradient), private.version_of(gradient)

    def stamps(self) -> dict[int, Hashable]:
        """The id and version of each gradient, by weight id, to tell later whether the gradient has changed."""
        return {
            id(weight): stamp for weight in self.weights.values() if (stamp := self.gradient_version(weight))
        }

    @property
    def is_queued(self) -> bool:
        """Whether reading a weight means waiting for its device."""
        return any(map(live.is_queued, {weight.device for weight in self.weights.values()}))

    def fingerprint(self) -> Callable[[], str]:
        """Starts to hash a few entries of a few trained weights, and returns a function that gives the hash.

        Nearly every update changes the hash, so it identifies the step that a resumed run's weights come from.
        """
        trained = [name for name, weight in self.weights.items() if weight.requires_grad]
        chosen = filter(
            has_float_values, self.values(trained[:: -(len(trained) // _HASHED_TENSORS + 1)]).values()
        )
        copies = [
            live.host_copy(values.as_strided([min(values.numel(), _HASHED_ENTRIES)], [1]))
            for values in map(real_entries, chosen)
        ]

        def read() -> str:
            entries = array("d", chain.from_iterable(copy().tolist() for copy in copies))
            return blake2b(entries, digest_size=8).hexdigest()

        return read

    def measure(self, gradients: Mapping[str, Tensor]) -> GradientStats:
        """Computes the statistics of this rank's part of each gradient."""
        return local_figures(gradients, self.rank_group.rank or 0)

    def watch_unreduced_gradients(self) -> None:
        """Starts to measure this rank's gradients before their all-reduce, if there is one."""

    def unreduced_figures(
        self, gradients: Mapping[str, Tensor], reduced: GradientStats
    ) -> GradientStats | None:
        """The statistics of this rank's gradients before their all-reduce, if they are being measured."""
        return None

    def dump_needs_collective(self, gradients: Mapping[str, Tensor]) -> bool:
        return False

    def dumped_part(
        self, gradients: Mapping[str, Tensor], record: Provenance, holders: Mapping[str, int]
    ) -> tuple[Mapping[str, Tensor], Provenance] | None:
        """The tensors and metadata that this rank writes to a dump, or None if it writes nothing."""
        return (gradients, record) if self.rank_group.is_first else None

    def set_dump_due(self, is_due: bool) -> None:
        """Called before each backward pass. `is_due` says whether its step has a periodic dump."""

    def earlier_weights(self) -> dict[int, tuple[Tensor, Tensor]] | None:
        """Each weight that this step has already made nonfinite, with a copy from before, by id.

        Returns None if a copy is missing.
        """
        return {}

    def gathered_bytes(self) -> int:
        """The size in bytes of the sharded weights once they are all-gathered; 0 if no weight is sharded."""
        return 0

    def whole_weights(self) -> Iterator[WholeWeight]:
        """All-gathers sharded weights, as before a forward pass. Every rank that holds the model must call it."""
        yield from ()

    def input_casts(self) -> dict[int, Cast]:
        """How the framework moves or casts the inputs of modules, by module id."""
        return {}

    def close(self) -> None:
        pass
