"""Runs a taped step again under the tracer."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradtool.recorder.hooks import private
from gradtool.recorder.hooks.calls import Kind
from gradtool.recorder.hooks.steps import losses_in
from gradtool.recorder.trace.calls import (
    Call,
    CallOutput,
    ExternalTensor,
    GeneratorState,
    Preparation,
    with_ancestors,
)
from gradtool.recorder.trace.nests import mapped, tensors_in
from gradtool.recorder.trace.operands import flaws_of
from gradtool.recorder.trace.sandbox import Obstacle, Sandbox
from gradtool.recorder.trace.silence import silenced
from gradtool.recorder.trace.taped_step import TapedStep, may_be_received
from gradtool.recorder.trace.trace import Trace, named_arguments
from gradtool.recorder.trace.tracer import Birth, Source
from gradtool.recorder.trace.unsharded import Cast, Unsharded
from gradtool.runs.incidents import Origin
from gradtool.training.modules import is_wrapper


class _CallDone(BaseException):
    """Ends a compiled function that holds the whole step, once its backward pass is over."""


def _end_call(*_: Any) -> None:
    raise _CallDone


class Replay(Trace):
    def __init__(self, step: TapedStep, fill: float = 0.0) -> None:
        """`fill` stands for memory that is used unwritten, whose values at the step cannot be had."""
        super().__init__(step.models)
        self.gap = step.gap
        self.losses: list[Tensor] = []  # as they went into backward
        self.sandbox = Sandbox(
            self.tracer.has_made, step.copies, step.team.before_collective if step.team else None
        )
        self._unsharded = Unsharded((), (), {})
        self._step = step
        self._results: dict[Call, list[Tensor]] = {}
        self._inputs: dict[ExternalTensor, Tensor] = {}
        self._lookalikes: dict[ExternalTensor, list[Tensor]] = {}
        self._received: list[Tensor] = []
        self._call: Call | None = None
        self._ends: list[Call] = []  # that give the gradients
        self._first_node = 0
        self.context.fill = fill
        self.context.before_op, self.context.after_op = self.sandbox.before_op, self._after_op

    def run(self) -> Origin | None:
        """Raises Obstacle, or whatever the step raises."""
        calls, is_unfinished = self._step.calls, self._step.losses is None
        # With no backward pass, the loop has assigned what `autograd.grad` gave.
        ends = [call for call in calls if call.has_backward] or [
            call for call in calls if call.function is torch.autograd.grad
        ][-1:]
        self._ends = ends = calls[-1:] if is_unfinished else ends
        if not ends:
            raise Obstacle(self.gap or "untaped")
        calls = calls[: calls.index(ends[-1]) + 1]
        needed = set(calls if is_unfinished else with_ancestors(ends))
        last_uses = {maker: call for call in calls for maker in call.makers()}
        self._lookalikes = {leaf: [] for call in calls for leaf in call.externals() if leaf.node}
        self._first_node = private.next_node_number()
        self._unsharded = self._step.team.gather() if self._step.team else self._unsharded
        with (
            self.sandbox.entered(self._step.variables, self._unsharded.installed()),
            register_optimizer_step_pre_hook(_end_call),
        ):
            for model in self._step.models:
                self._refuse_shards(model)
                self.sandbox.adopt(model)
                self.introduce_state(model)
            try:
                with self.running():
                    for call in calls:
                        with suppress(*() if call in needed else (Exception,)):  # a metric is no loss
                            self._again(call)
                        for done in [
                            one for one in (call, *call.makers()) if last_uses.get(one, call) is call
                        ]:
                            self._results.pop(done, None)
                        if self.in_loss or self.in_gradients:
                            break
            except Exception:
                if not (self.in_loss or (is_unfinished and self.tracer.last_read)):
                    raise
        birth = self.in_loss or self.in_gradients or (self.tracer.last_read if is_unfinished else None)
        is_given = birth and birth.tensor is not None and any(map(birth.tensor.is_set_to, self._received))
        if birth and (is_given or birth.source is Source.RECEIVED):
            raise Obstacle("received")
        return self._followed_back(birth) if birth else None

    def _again(self, call: Call) -> None:
        self._call, self.context.site = call, call.site
        function: Any = call.function
        with self.aside():
            try:
                args, kwargs = mapped((call.args, call.kwargs), self._value)
            except LookupError:  # it came after the backward pass, in a call that was ended there
                return
            for name, leaf in named_arguments(function, call.args, call.kwargs):
                if isinstance(leaf, ExternalTensor) and not leaf.node:
                    source = Source.WEIGHT if isinstance(leaf.tensor, nn.Parameter) else Source.INPUT
                    self.tracer.introduce(
                        self._inputs[leaf], source, None if name.startswith("args[") else name
                    )
                    self._received += [self._inputs[leaf]] * may_be_received(call, leaf.tensor)
            for thing in (function, *args, *kwargs.values()):
                self.sandbox.variables.add(thing)
            if isinstance(function, nn.Module):
                self.sandbox.adopt(function)
                if function.training != call.is_training:
                    function.train(bool(call.is_training))
        # Looked up anew, so that the trace's patches are called.
        if call.kind is Kind.BACKWARD:
            function = torch.autograd.backward
        elif isinstance(getattr(function, "__self__", None), torch.autograd.function.FunctionMeta):
            function = function.__self__.apply
        elif function is torch.autograd.grad and call in self._ends:
            function = self._grad
        with suppress(_CallDone), call.state.restored(only_torch=self.sandbox.shares_rngs):
            result = function(*args, **kwargs)
            is_in_place = call.kind is Kind.FUNCTION and not tensors_in(result)
            self._results[call] = tensors_in(args)[:1] if is_in_place else tensors_in(result)

    def _grad(self, losses: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = torch.autograd.grad(self._unscaled(losses), *args, **kwargs)
        self.note_result(losses)
        with self.aside():
            births = filter(None, map(self.tracer.birth_of, tensors_in(gradients)))
            self.in_gradients = min(births, key=lambda birth: birth.order, default=None)
        return gradients

    def _unscaled(self, roots: Any) -> list[Tensor]:
        """Without the loss scale, so that an overflow which it alone caused does not recur."""
        self.losses += losses_in(roots)
        scale = self._step.loss_scale
        return [root / scale if scale > 1 else root for root in tensors_in(roots)]

    def _value(self, leaf: CallOutput | ExternalTensor | GeneratorState) -> Any:
        if isinstance(leaf, GeneratorState):
            return torch.Generator(leaf.device).set_state(leaf.state)
        if isinstance(leaf, CallOutput):
            tensor = self._results[leaf.call][leaf.position]
            if leaf.requires_grad and not tensor.requires_grad:
                tensor = tensor.requires_grad_() if leaf.is_leaf else self._unseen_graph(tensor)
            return tensor
        if leaf.node:
            found = [tensor for tensor in self._lookalikes[leaf] if tensor.grad_fn]
            named = [tensor for tensor in found if tensor.grad_fn and tensor.grad_fn.name() == leaf.node]
            return (named or found)[0] if found else self._unseen_graph(leaf.tensor)
        if (earlier := leaf.as_it_was()) is None:
            raise Obstacle("changed")
        is_data = earlier is leaf.tensor and leaf.copy is not None  # then a later copy may be of other values
        self._inputs[leaf] = self.sandbox.alias(earlier.detach() if is_data else earlier)
        return self._inputs[leaf]

    def _unseen_graph(self, tensor: Tensor) -> Tensor:
        def reached(_: Tensor) -> None:
            self.gap = self.gap or "untaped"

        if flaws_of(tensor):
            raise Obstacle(self.gap or "untaped")
        leaf = tensor.data.requires_grad_()
        leaf.register_hook(reached)
        with torch.enable_grad():
            return leaf.clone()

    def _after_op(self, results: list[Tensor]) -> None:
        """A tensor that a module left in an attribute, or that a hook kept, is known again by its values."""
        for leaf, found in self._lookalikes.items():
            found += [tensor for tensor in results if _looks_like(tensor, leaf.tensor)]

    def _refuse_shards(self, model: nn.Module) -> None:
        """Such as a frozen reference model's, whose weights have not been gathered."""
        for module in model.modules():
            if private.sharding_hooks(module) or (
                private.is_fsdp1(module) and id(module) not in self._unsharded.casts
            ):
                raise Obstacle("sharded")

    def unwrap(self, module: nn.Module, arguments: Any) -> tuple[nn.Module, Any]:
        if not self.context.modules:
            self._refuse_shards(module)
        self.sandbox.adopt(module)
        if getattr(module, "device_ids", None) and is_wrapper(module):  # then it moves the inputs
            arguments = Cast(next(module.parameters()).device)(arguments)
        elif cast := self._unsharded.casts.get(id(module)):
            with self.aside(is_listening=True):
                arguments = cast(arguments)
        inner: Any = getattr(module, "module", None)
        return (
            (inner, arguments)
            if is_wrapper(module) or private.is_fsdp1(module)
            else super().unwrap(module, arguments)
        )

    def backward(self, original: Any, tensors: Any, args: Any, kwargs: Any) -> None:
        roots = self._unscaled(tensors)
        if not self.in_loss:
            _refuse_older_graph(roots, self._first_node)
            for leaf in self.tracer.leaves.values():
                self.sandbox.keep_gradient(leaf)
            super().backward(original, roots, args, kwargs)
        if self._call and self._call.kind is not Kind.BACKWARD:
            raise _CallDone

    def is_trained(self, leaf: Tensor) -> bool:
        """An input may require a gradient for a penalty's sake, and its own is then of no consequence."""
        has_parameters = any(isinstance(one, nn.Parameter) for one in self.tracer.leaves.values())
        return super().is_trained(leaf) and (isinstance(leaf, nn.Parameter) or not has_parameters)

    def _followed_back(self, birth: Birth) -> Origin:
        """A bad input may have been made in the loop itself, from sound data."""
        origin = self.origin_of(birth)
        made = (
            _preparation_of(birth.tensor, self._step.preparations) if birth.source is Source.INPUT else None
        )
        if made is None:
            return origin
        trace = Trace()
        trace.context.site, trace.context.batch_size = made.site, self.context.batch_size
        with silenced(), trace.running():
            trace.note_result(made.function(*made.args, **made.kwargs))
        if trace.in_loss is None or trace.in_loss.source is not Source.COMPUTED:
            return origin
        born = trace.origin_of(trace.in_loss)
        # It is the model's input only if it was made before the model was given it.
        phase = "input" if origin.module_type and origin.name else "forward"
        name = origin.name if phase == "input" else None
        return replace(born, phase=phase, name=name, samples=origin.samples or born.samples)


def _looks_like(tensor: Tensor, other: Tensor) -> bool:
    kinds = [(one.shape, one.dtype, one.device, one.layout) for one in (tensor, other)]
    if kinds[0] != kinds[1] or tensor.layout != torch.strided:
        return False
    closeness = 64 * torch.finfo(tensor.dtype).eps
    usual = float(other.nan_to_num(0, 0, 0).abs().mean())
    return torch.allclose(tensor, other, closeness, closeness * usual, equal_nan=True)


def _refuse_older_graph(roots: Sequence[Tensor], first_node: int) -> None:
    """Backward must not run on into the real step's graph."""
    waiting, seen = [root.grad_fn for root in roots], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            if private.node_number(node) < first_node:
                raise Obstacle("untaped")
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]


def _preparation_of(tensor: Tensor | None, preparations: Sequence[Preparation]) -> Preparation | None:
    """The call that made the first of the tensor's nonfinite ancestors out of finite ones."""
    for made in reversed(preparations):
        if tensor is not None and made.result.device == tensor.device and made.result.is_set_to(tensor):
            tensor = next((one for one in tensors_in((made.args, made.kwargs)) if flaws_of(one)), None)
            if tensor is None:
                return made
    return None
