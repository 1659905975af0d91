"""A model whose weights and gradients are whole tensors, on one rank."""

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
from gradtool.recorder.trace.operands import has_numbers, numbers_of
from gradtool.recorder.trace.unsharded import Cast, WholeWeight
from gradtool.training import live
from gradtool.training.figures import Figures, local_figures
from gradtool.training.gradients import as_distributed, named_gradients, named_parameters
from gradtool.training.modules import MODEL_WEIGHTS, dotted, named_modules
from gradtool.training.ranks import rank_and_world
from gradtool.training.slices import Indices, indices_of, indices_within, is_held
from gradtool.training.team import Team

_HASHED_TENSORS, _HASHED_ENTRIES = 3, 32


class PlainStack:
    library = ""  # the module that `patches` and `link_master_weights` wait for
    is_data_parallel = False  # it is sharded, and each rank of the job has batches of its own
    takes_gradients = False  # off the weights, during backward
    owns_update = False  # a library's step unscales and clips the gradients, and they are measured first
    updates_in_backward = False  # so the weights have changed by the time that the step is measured
    can_replay = True
    unaudited: tuple[str, ...] = ()  # the causes that cannot be judged

    def __init__(self, model: nn.Module, team: Team) -> None:
        self.model, self.team = model, team
        self.is_sharded = team.is_sharded  # then ranks combine their figures, since none has all gradients
        self._walk()
        self._form = self._current_form()

    @staticmethod
    def fits(model: nn.Module, team: Team) -> bool:
        return True

    @classmethod
    def is_imported(cls) -> bool:
        return cls.library in sys.modules

    @staticmethod
    def patches(hooks: StepHooks) -> list[Patch]:
        """That report the library's own backward passes, clips and updates."""
        return []

    @staticmethod
    def link_master_weights() -> Iterator[Optimizer]:
        """Calls `link_weights` for the library's optimizers, and gives those that it is still setting up."""
        yield from ()

    def _named_weights(self) -> dict[str, Tensor]:
        return named_parameters(self.model)

    def _walk(self) -> None:
        self.modules = modules = list(named_modules(self.model))
        self.weights = self._named_weights()
        self._buffers = [
            (owner, table) for owner, module in modules if len(table := private.buffers_of(module))
        ]
        self._tables = [
            table(module) for _, module in modules for table in (private.parameters_of, private.children_of)
        ]
        self._members = self._current_members()
        self._is_distributed = bool(live.distributed_among(list(self.weights.values())))

    def _current_members(self) -> list[Any]:
        return list(chain.from_iterable(map(methodcaller("values"), self._tables)))

    def _current_form(self) -> tuple[bool, bool]:
        linked = (not one.keys().isdisjoint(map(id, self.weights.values())) for one in MODEL_WEIGHTS.values())
        return self._is_distributed, any(linked)

    def refresh(self) -> bool:
        """Names the weights anew if the model has changed. Call it after backward, when FSDP has put its own back.

        False if this stack no longer fits, since the model has been sharded or given to a library, or the process
        group made.
        """
        members = self._current_members()
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            self._walk()
        return self._current_form() == self._form and rank_and_world()[0] in (None, self.team.rank)

    def buffers(self) -> dict[str, Tensor]:
        named = ((dotted(owner, name), one) for owner, table in self._buffers for name, one in table.items())
        return {name: buffer for name, buffer in named if buffer is not None}

    def updates_of(self, optimizer: Optimizer) -> int:
        """Before the step under way. torch's optimizers count for each weight; Apex's and others for each group."""
        with suppress(TypeError, ValueError, RuntimeError, AttributeError):
            return max(
                int(state.get("step", 0)) for state in (*optimizer.state.values(), *optimizer.param_groups)
            )
        return 0

    def scaler(self, seen: Any) -> Any:
        """The GradScaler that was seen, or a library's own loss scale."""
        return seen

    def gradients(self) -> dict[str, Tensor]:
        """This rank's part of each."""
        return named_gradients(self.weights)

    def gradient_of(self, weight: Tensor) -> Tensor | None:
        return weight.grad

    def release_gradients(self) -> None:
        """The update is about to free them."""

    def values_of(self, weight: Tensor) -> Tensor:
        return weight

    def values(self, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        """This rank's part of each weight, or of those of these names."""
        weights = self.weights
        return {
            name: self.values_of(weights[name])
            for name in (weights if names is None else names)
            if name in weights
        }

    def weights_in(self, holder: nn.Module | Tensor) -> Iterable[Tensor]:
        """A module's own, or those that a leaf of the graph stands for."""
        return (
            filter(is_tensor, private.parameters_of(holder).values())
            if isinstance(holder, nn.Module)
            else [holder]
        )

    def whole_shapes(self) -> dict[str, Shape]:
        return {name: () if is_lazy(one) else tuple(one.shape) for name, one in self.weights.items()}

    def place_of(self, name: str) -> object:
        """Equal on two ranks if they hold the same part of a weight. None if this one holds none."""
        weight = as_distributed(self.weights[name], self.weights[name])
        if not is_held(weight):
            return None
        return weight.shape, [(dim, at[:1].tolist(), len(at)) for dim, at in indices_of(weight).items()]

    def local_indices(self, name: str, indices: Indices) -> Indices:
        """Where these entries of the flattened weight are in this rank's part. -1 for those that it lacks."""
        weight = as_distributed(self.weights[name], self.weights[name])
        if not is_held(weight):
            return np.full(len(indices), -1)
        kept = indices_of(weight)
        return indices_within(
            indices, weight.shape, [kept.get(dim, np.arange(size)) for dim, size in enumerate(weight.shape)]
        )

    def stamp_of(self, weight: Tensor) -> tuple[int, int] | None:
        """The id and the version of its gradient, one of which changes whenever the gradient does."""
        gradient = self.gradient_of(weight)
        return (
            None if gradient is None or not gradient.numel() else (id(gradient), private.version_of(gradient))
        )

    def stamps(self) -> dict[int, Hashable]:
        """By each weight's id, if it has a gradient."""
        return {id(weight): stamp for weight in self.weights.values() if (stamp := self.stamp_of(weight))}

    @property
    def is_queued(self) -> bool:
        """Whether reading a weight means waiting for its device."""
        return any(map(live.is_queued, {weight.device for weight in self.weights.values()}))

    def fingerprint(self) -> Callable[[], str]:
        """A hash of a few entries of a few trained weights, which nearly every update changes. It can be read later."""
        trained = [name for name, weight in self.weights.items() if weight.requires_grad]
        chosen = filter(has_numbers, self.values(trained[:: -(len(trained) // _HASHED_TENSORS + 1)]).values())
        copies = [
            live.host_copy(values.as_strided([min(values.numel(), _HASHED_ENTRIES)], [1]))
            for values in map(numbers_of, chosen)
        ]
        return lambda: blake2b(
            array("d", chain(*(copy().tolist() for copy in copies))), digest_size=8
        ).hexdigest()

    def measure(self, gradients: Mapping[str, Tensor]) -> Figures:
        """This rank's part of each."""
        return local_figures(gradients, self.team.rank or 0)

    def watch_own_gradients(self) -> None:
        """Starts to measure this rank's gradients before they are reduced, if they ever are."""

    def own_figures(self, gradients: Mapping[str, Tensor], reduced: Figures) -> Figures | None:
        """Of this rank's gradients before they were reduced, if they are being watched."""
        return None

    def dump_needs_collective(self, gradients: Mapping[str, Tensor]) -> bool:
        return False

    def dumped_part(
        self, gradients: Mapping[str, Tensor], record: Provenance, holders: Mapping[str, int]
    ) -> tuple[Mapping[str, Tensor], Provenance] | None:
        """What this rank writes of a dump, if anything."""
        return (gradients, record) if self.team.is_first else None

    def will_be_dumped(self, is_due: bool) -> None:
        """Before each backward pass: whether its step has a periodic dump."""

    def earlier_weights(self) -> dict[int, tuple[Tensor, Tensor]] | None:
        """By id, each weight that the step has spoiled already, with a copy from before. None if some have none."""
        return {}

    def gathered_bytes(self) -> int:
        """Of `whole_weights`."""
        return 0

    def whole_weights(self) -> Iterator[WholeWeight]:
        """Those of which the library hands the forward pass a gathered copy. All ranks of the team call it."""
        yield from ()

    def input_casts(self) -> dict[int, Cast]:
        """By the id of each module whose inputs the library moves or casts."""
        return {}

    def close(self) -> None:
        pass
