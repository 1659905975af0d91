"""Lets a step be run again, and undoes what it can of that.

Parameters are swapped for new leaves on the same memory, so that no `.grad` changes and no hook of DDP's fires.
Older tensors that the step writes to, the RNGs and the variables that it reaches are put back afterwards.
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
from gradtool.recorder.trace.rng import RngState, others_stop_drawing
from gradtool.recorder.trace.silence import silenced
from gradtool.recorder.trace.variables import Variables

_SMALL_BUFFER = 1 << 20  # entries


class Obstacle(Exception):
    """The step cannot be replayed. Its argument is a key of `report.causes.OBSTACLES`."""


class Sandbox:
    def __init__(
        self,
        has_made: Callable[[Tensor], bool],
        earlier: Mapping[int, tuple[Tensor, Tensor]],
        before_collective: Callable[[str], None] | None = None,
    ) -> None:
        """`earlier` has tensors by their ids, each with the values that it had at the step.

        Without `before_collective`, a step that talks to other ranks cannot be run.
        """
        self._before_collective = before_collective
        self.doubt: str | None = None  # why the replay may differ from the step
        self.shares_rngs = not others_stop_drawing()  # Python's and numpy's, with another thread
        self.variables = Variables()
        self._has_made, self._earlier = has_made, earlier
        self._undo = ExitStack()
        self._aliases: dict[int, tuple[Tensor, Tensor]] = {}
        self._adopted: set[int] = set()

    @contextmanager
    def entered(self, earlier: Variables | None, *changes: AbstractContextManager[None]) -> Iterator[None]:
        """`changes` are entered once the variables are as they were."""
        with self._undo as undo:
            undo.callback(RngState.now().restore, only_torch=self.shares_rngs)
            undo.enter_context(silenced())
            undo.enter_context(torch.autograd.set_detect_anomaly(False))
            if earlier:
                undo.callback(earlier.as_they_are_now().restore)
                earlier.restore()
            for change in changes:
                undo.enter_context(change)
            undo.callback(self.variables.restore)
            yield
            if self.shares_rngs or self.variables.has_generator:
                self.doubt = "own_generator"
            elif self.variables.has_moved_a_counter():  # so did the step, which began from another count
                self.doubt = "stateful"

    def alias(self, tensor: Tensor, *, is_copied: bool = False) -> Tensor:
        """With a version and a gradient of its own, and as a rule on the same memory."""
        if hasattr(tensor, "device_mesh") and not self._before_collective:
            raise Obstacle("sharded")
        if id(tensor) not in self._aliases:
            alias = self._earlier[id(tensor)][1].to(tensor.device) if id(tensor) in self._earlier else tensor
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

    def adopt(self, model: nn.Module) -> None:
        if id(model) in self._adopted:
            return
        self.variables.add(model)
        for module in model.modules():
            self._adopted.add(id(module))
            private.uncompile(module)
            if (
                isinstance(module, nn.RNNBase)
                and module.dropout
                and next(module.parameters()).device.type != "cpu"
            ):
                self.doubt = "cudnn_dropout"
            buffers = private.buffers_of(module)
            for table in (private.parameters_of(module), buffers, vars(module)):
                for name, value in list(table.items()):
                    if isinstance(value, Tensor):
                        if not isinstance(table, dict):  # a script module's, which `variables` cannot restore
                            self._undo.callback(table.__setitem__, name, value)
                        # A kernel from outside torch may update a buffer unseen.
                        table[name] = self.alias(
                            value, is_copied=table is buffers and value.numel() < _SMALL_BUFFER
                        )

    def keep_gradient(self, leaf: Tensor) -> None:
        """For a leaf that no module holds, and so was not swapped."""
        if id(leaf) not in self._aliases:
            self._undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None

    def before_op(self, operation: Operation, values: Sequence[Any]) -> None:
        if operation.is_collective:
            if not self._before_collective:
                raise Obstacle("collective")
            self._before_collective(operation.name)
        for tensor in tensors_in(operation.written(values)):
            if tensor.layout == torch.strided and not self._has_made(tensor):
                self._undo.callback(tensor.data.copy_, tensor.detach().clone())
        for generator in values:
            if isinstance(generator, torch.Generator):
                self._undo.callback(generator.set_state, generator.get_state())
