"""Isolates a replay from the real training, and undoes as much of it as possible.

Parameters are swapped for aliases, new leaf tensors on the same memory, so that no `.grad` changes and no DDP hook
fires. Existing tensors that the step writes to, the RNGs and the variables that it can reach are restored afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradtool.recorder.hooks import private
from gradtool.recorder.trace.nests import tensors_in
from gradtool.recorder.trace.operations import Operation
from gradtool.recorder.trace.rng import RngState, wait_for_quiet_rngs
from gradtool.recorder.trace.silence import silenced
from gradtool.recorder.trace.variables import Variables

_SMALL_BUFFER = 1 << 20  # entries


class Obstacle(Exception):
    """The step cannot be replayed. Its argument is a key of `report.causes.OBSTACLES`."""


class Sandbox:
    def __init__(
        self,
        is_new: Callable[[Tensor], bool],
        copies: Mapping[int, tuple[Tensor, Tensor]],
        before_collective: Callable[[str], None] | None = None,
    ) -> None:
        """`is_new` tells whether the replay itself allocated a tensor.

        `copies` maps a tensor's id to the tensor and a copy of its values at the step. Without `before_collective`, a
        collective raises Obstacle.
        """
        self._before_collective = before_collective
        self.caveat: str | None = None  # why the replay may differ from the real step
        self.shares_rngs = not wait_for_quiet_rngs()  # another thread uses Python's or numpy's
        self.variables = Variables()
        self._is_new, self._copies = is_new, copies
        self._undo = ExitStack()
        self._aliases: dict[int, tuple[Tensor, Tensor]] = {}
        self._isolated: set[int] = set()

    @contextmanager
    def entered(self, earlier: Variables | None, *changes: AbstractContextManager[None]) -> Iterator[None]:
        """Isolates the block: rewinds variables to the `earlier` snapshot, enters `changes`, and undoes all on exit."""
        with self._undo as undo:
            undo.callback(RngState.now().restore, only_torch=self.shares_rngs)
            undo.enter_context(silenced())
            undo.enter_context(torch.autograd.set_detect_anomaly(False))
            if earlier:
                undo.callback(earlier.snapshot_again().restore)
                earlier.restore()
            for change in changes:
                undo.enter_context(change)
            undo.callback(self.variables.restore)
            yield
            if self.shares_rngs or self.variables.has_generator:
                self.caveat = "own_generator"
            elif self.variables.has_changed_number():  # then the real step did too, from another value
                self.caveat = "stateful"

    def alias(self, tensor: Tensor, *, is_copied: bool = False) -> Tensor:
        """A tensor with the same values, but its own version and gradient. It shares the memory unless copied."""
        if hasattr(tensor, "device_mesh") and not self._before_collective:
            raise Obstacle("sharded")
        if id(tensor) not in self._aliases:
            alias = self._copies[id(tensor)][1].to(tensor.device) if id(tensor) in self._copies else tensor
            alias = alias.data.clone() if is_copied else alias.data
            if isinstance(tensor, nn.Parameter) and type(alias) is Tensor:
                alias = private.as_parameter(alias, tensor)
            vars(alias).update(vars(tensor))
            if tensor.requires_grad and tensor.is_leaf:
                alias.requires_grad_()
                for hook in private.gradient_hooks(tensor):
                    self.variables.add(hook)
                    alias.register_hook(hook)
                alias.register_post_accumulate_grad_hook(lambda leaf: setattr(leaf, "grad", None))
            self._aliases[id(tensor)] = self._aliases[id(alias)] = tensor, alias
        return self._aliases[id(tensor)][1]

    def isolate(self, model: nn.Module) -> None:
        """Swaps the model's tensors for aliases, saves its variables, and switches off its compilation."""
        if id(model) in self._isolated:
            return
        self.variables.add(model)
        for module in model.modules():
            self._isolated.add(id(module))
            private.uncompile(module)
            has_rnn_dropout = isinstance(module, nn.RNNBase) and module.dropout
            if has_rnn_dropout and next(module.parameters()).device.type != "cpu":
                self.caveat = "cudnn_dropout"
            buffers = private.buffers_of(module)
            for table in (private.parameters_of(module), buffers, vars(module)):
                for name, value in list(table.items()):
                    if isinstance(value, Tensor):
                        if not isinstance(table, dict):  # TorchScript's, which `variables` cannot restore
                            self._undo.callback(table.__setitem__, name, value)
                        # Buffers are copied, since a kernel from outside torch may update one unseen.
                        is_copied = table is buffers and value.numel() < _SMALL_BUFFER
                        table[name] = self.alias(value, is_copied=is_copied)

    def keep_gradient(self, leaf: Tensor) -> None:
        """Protects the `.grad` of a leaf that no module holds, and that therefore has no alias."""
        if id(leaf) not in self._aliases:
            self._undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None

    def before_op(self, operation: Operation, values: Sequence[Any]) -> None:
        """Saves the existing tensors and generators that an operation is about to change."""
        if operation.is_collective:
            if not self._before_collective:
                raise Obstacle("collective")
            self._before_collective(operation.name)
        for tensor in tensors_in(operation.written(values)):
            if tensor.layout == torch.strided and not self._is_new(tensor):
                self._undo.callback(tensor.data.copy_, tensor.detach().clone())
        for generator in values:
            if isinstance(generator, torch.Generator):
                self._undo.callback(generator.set_state, generator.get_state())
