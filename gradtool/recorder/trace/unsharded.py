"""Turns a sharded model into a plain one for a replay, so that FSDP's or DeepSpeed's state is not touched."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradtool.recorder.hooks import private
from gradtool.recorder.trace.nests import mapped

Slot = tuple[nn.Module, str]


class WholeWeight(NamedTuple):
    slots: Sequence[Slot]  # the modules and names that hold it; several if it is tied
    values: Tensor  # in the dtype of the forward pass
    requires_grad: bool
    device: torch.device  # of the forward pass


class Cast(NamedTuple):
    """How a wrapper moves and casts the inputs of its module."""

    device: torch.device | None
    dtype: torch.dtype | None = None

    def __call__(self, arguments: Any) -> Any:
        def cast(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return leaf.to(self.device, self.dtype if leaf.is_floating_point() else None)

        return mapped(arguments, cast) if any(self) else arguments


class Unsharded(NamedTuple):
    modules: Sequence[nn.Module]
    weights: Sequence[WholeWeight]
    casts: Mapping[int, Cast]  # by module id

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Gives the modules the whole weights and removes the sharding hooks, until the block ends."""
        with ExitStack() as undo:

            def restored_later(table: MutableMapping[Any, Any]) -> MutableMapping[Any, Any]:
                undo.callback(table.update, list(table.items()))
                undo.callback(table.clear)
                return table

            for whole in self.weights:
                weight = nn.Parameter(whole.values.to(whole.device), whole.requires_grad)
                for module, name in whole.slots:
                    if name in vars(module):  # FSDP1 leaves a view there, whose memory it has freed
                        undo.callback(vars(module).__setitem__, name, vars(module).pop(name))
                    restored_later(private.parameters_of(module))[name] = weight
            for module in self.modules:
                for table, key in private.sharding_hooks(module):
                    del restored_later(table)[key]
            yield
