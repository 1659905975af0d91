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
from gradtool.recorder.trace.graph import leaves_under
from gradtool.recorder.trace.nests import mapped, tensors_in
from gradtool.recorder.trace.operands import count_nonfinite
from gradtool.recorder.trace.sandbox import Obstacle, Sandbox
from gradtool.recorder.trace.silence import silenced
from gradtool.recorder.trace.taped_step import TapedStep, may_be_received
from gradtool.recorder.trace.trace import Trace, named_arguments
from gradtool.recorder.trace.tracer import NanSource, SourceKind
from gradtool.recorder.trace.unsharded import Cast, Unsharded
from gradtool.runs.incidents import Origin
from gradtool.training.modules import is_wrapper


class _CallDone(BaseException):
    """Ends a compiled function that contains the whole step, after its backward pass and before its update."""


def _end_call(*_: Any) -> None:
    raise _CallDone


class Replay(Trace):
    def __init__(self, step: TapedStep, fill: float = 0.0) -> None:
        """Uninitialised memory is set to `fill`, since its contents at the real step are unknown."""
        super().__init__(step.models)
        self.gap = step.gap
        self.losses: list[Tensor] = []  # as passed to backward
        self.sandbox = Sandbox(
            self.tracer.is_new, step.copies, step.rank_group.before_collective if step.rank_group else None
        )
        self._unsharded = Unsharded((), (), {})
        self._step = step
        self._results: dict[Call, list[Tensor]] = {}
        self._inputs: dict[ExternalTensor, Tensor] = {}
        self._lookalikes: dict[ExternalTensor, list[Tensor]] = {}
        self._received: list[Tensor] = []  # inputs that may come from another pipeline stage
        self._call: Call | None = None
        self._gradient_calls: list[Call] = []
        self._first_node = 0
        self.context.fill = fill
        self.context.before_op, self.context.after_op = self.sandbox.before_op, self._after_op

    def run(self) -> Origin | None:
        """Replays the step, and returns its NaN's origin, or None if finite. Raises Obstacle, or the step's error."""
        calls, is_unfinished = self._step.calls, self._step.losses is None
        # With no backward pass, the loop has assigned the result of its last `autograd.grad`.
        grads = [call for call in calls if call.function is torch.autograd.grad]
        ends = calls[-1:] if is_unfinished else [call for call in calls if call.has_backward] or grads[-1:]
        if not ends:
            raise Obstacle(self.gap or "untaped")
        self._gradient_calls, calls = ends, calls[: calls.index(ends[-1]) + 1]
        self._lookalikes = {leaf: [] for call in calls for leaf in call.externals() if leaf.node}
        self._first_node = private.next_node_number()
        self._unsharded = self._step.rank_group.gather() if self._step.rank_group else self._unsharded
        with (
            self.sandbox.entered(self._step.variables, self._unsharded.installed()),
            register_optimizer_step_pre_hook(_end_call),
        ):
            for model in self._step.models:
                self._refuse_shards(model)
                self.sandbox.isolate(model)
                self.name_state(model)
            try:
                with self.running():
                    self._replay_calls(calls, set(calls if is_unfinished else with_ancestors(ends)))
            except Exception:
                if not (self.loss_source or (is_unfinished and self.tracer.last_checked)):
                    raise
        source = self.loss_source or self.gradient_source
        if not (source := source or (self.tracer.last_checked if is_unfinished else None)):
            return None
        is_received = source.tensor is not None and any(map(source.tensor.is_set_to, self._received))
        if is_received or source.kind is SourceKind.RECEIVED:
            raise Obstacle("received")
        return self._origin_in_loop(source)

    def _replay_calls(self, calls: list[Call], needed: set[Call]) -> None:
        """Runs the calls until a NaN reaches the loss or a gradient. Errors of calls not in `needed` are ignored."""
        last_uses = {producer: call for call in calls for producer in call.producers()}
        for call in calls:
            with suppress(*() if call in needed else (Exception,)):
                self._replay_call(call)
            for producer in (call, *call.producers()):
                if last_uses.get(producer, call) is call:
                    self._results.pop(producer, None)
            if self.loss_source or self.gradient_source:
                return

    def _replay_call(self, call: Call) -> None:
        self._call, self.context.site = call, call.site
        function: Any = call.function
        with self.untraced():
            try:
                args, kwargs = mapped((call.args, call.kwargs), self._resolve)
            except LookupError:  # its input came from a call that _CallDone ended
                return
            for name, leaf in named_arguments(function, call.args, call.kwargs):
                if isinstance(leaf, ExternalTensor) and not leaf.node:
                    kind = SourceKind.WEIGHT if isinstance(leaf.tensor, nn.Parameter) else SourceKind.INPUT
                    tensor = self._inputs[leaf]
                    self.tracer.name_external(tensor, kind, None if name.startswith("args[") else name)
                    if may_be_received(call, leaf.tensor):
                        self._received.append(tensor)
            for target in (function, *args, *kwargs.values()):
                self.sandbox.variables.add(target)
            if isinstance(function, nn.Module):
                self.sandbox.isolate(function)
                if function.training != call.is_training:
                    function.train(bool(call.is_training))
        # Look the function up again, so that the trace's patches apply.
        if call.kind is Kind.BACKWARD:
            function = torch.autograd.backward
        elif isinstance(getattr(function, "__self__", None), torch.autograd.function.FunctionMeta):
            function = function.__self__.apply
        elif function is torch.autograd.grad and call in self._gradient_calls:
            function = self._grad
        with suppress(_CallDone), call.state.restored(only_torch=self.sandbox.shares_rngs):
            result = function(*args, **kwargs)
            is_in_place = call.kind is Kind.FUNCTION and not tensors_in(result)
            self._results[call] = tensors_in(args)[:1] if is_in_place else tensors_in(result)

    def _grad(self, losses: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = torch.autograd.grad(self._unscaled(losses), *args, **kwargs)
        self.note_result(losses)
        with self.untraced():
            sources = filter(None, map(self.tracer.source_of, tensors_in(gradients)))
            self.gradient_source = min(sources, key=lambda source: source.order, default=None)
        return gradients

    def _unscaled(self, roots: Any) -> list[Tensor]:
        """Divides the losses by the loss scale, so that an overflow that only the scale caused does not recur."""
        self.losses += losses_in(roots)
        scale = self._step.loss_scale
        return [root / scale if scale > 1 else root for root in tensors_in(roots)]

    def _resolve(self, leaf: CallOutput | ExternalTensor | GeneratorState) -> Any:
        """The value to pass in place of one of the tape's placeholders."""
        if isinstance(leaf, GeneratorState):
            return torch.Generator(leaf.device).set_state(leaf.state)
        if isinstance(leaf, CallOutput):
            tensor = self._results[leaf.call][leaf.position]
            if leaf.requires_grad and not tensor.requires_grad:
                tensor = tensor.requires_grad_() if leaf.is_leaf else self._detached_stand_in(tensor)
            return tensor
        if leaf.node:
            found = [tensor for tensor in self._lookalikes[leaf] if tensor.grad_fn]
            named = [tensor for tensor in found if tensor.grad_fn and tensor.grad_fn.name() == leaf.node]
            return (named or found)[0] if found else self._detached_stand_in(leaf.tensor)
        if (earlier := leaf.original_values()) is None:
            raise Obstacle("changed")
        # Data is detached to get a fresh alias: the script may have reused the tensor for other values.
        is_data = earlier is leaf.tensor and leaf.copy is not None
        self._inputs[leaf] = self.sandbox.alias(earlier.detach() if is_data else earlier)
        return self._inputs[leaf]

    def _detached_stand_in(self, tensor: Tensor) -> Tensor:
        """Replaces a tensor whose graph was not taped. If a gradient reaches it, the replay is incomplete."""

        def reached(_: Tensor) -> None:
            self.gap = self.gap or "untaped"

        if count_nonfinite(tensor):
            raise Obstacle(self.gap or "untaped")
        leaf = tensor.data.requires_grad_()
        leaf.register_hook(reached)
        with torch.enable_grad():
            return leaf.clone()

    def _after_op(self, results: list[Tensor]) -> None:
        """Recognises, by its values, a tensor that a module left in an attribute or that a hook kept."""
        for leaf, found in self._lookalikes.items():
            found += [tensor for tensor in results if _looks_like(tensor, leaf.tensor)]

    def _refuse_shards(self, model: nn.Module) -> None:
        """Raises Obstacle for a sharded model whose weights were not gathered, such as a frozen reference."""
        for module in model.modules():
            is_other_fsdp1 = private.is_fsdp1(module) and id(module) not in self._unsharded.casts
            if is_other_fsdp1 or private.sharding_hooks(module):
                raise Obstacle("sharded")

    def unwrap(self, module: nn.Module, arguments: Any) -> tuple[nn.Module, Any]:
        if not self.context.modules:
            self._refuse_shards(module)
        self.sandbox.isolate(module)
        if getattr(module, "device_ids", None) and is_wrapper(module):  # DDP would move the inputs
            arguments = Cast(next(module.parameters()).device)(arguments)
        elif cast := self._unsharded.casts.get(id(module)):
            with self.untraced(is_enabled=True):
                arguments = cast(arguments)
        if is_wrapper(module) or private.is_fsdp1(module):
            inner: Any = module.module
            return inner, arguments
        return super().unwrap(module, arguments)

    def backward(self, original: Any, tensors: Any, args: Any, kwargs: Any) -> None:
        roots = self._unscaled(tensors)
        if not self.loss_source:
            _refuse_older_graph(roots, self._first_node)
            for leaf in self.tracer.leaves.values():
                self.sandbox.keep_gradient(leaf)
            super().backward(original, roots, args, kwargs)
        if self._call and self._call.kind is not Kind.BACKWARD:
            raise _CallDone

    def is_trained(self, leaf: Tensor) -> bool:
        """Whether a leaf is a trained weight, and not an input that requires grad only for a gradient penalty."""
        has_parameters = any(isinstance(other, nn.Parameter) for other in self.tracer.leaves.values())
        return super().is_trained(leaf) and (isinstance(leaf, nn.Parameter) or not has_parameters)

    def _origin_in_loop(self, source: NanSource) -> Origin:
        """Converts the tracer's finding to an Origin. A NaN input is traced to the loop's line that computed it."""
        origin = self.origin_of(source)
        is_input = source.kind is SourceKind.INPUT
        preparation = _preparation_of(source.tensor, self._step.preparations) if is_input else None
        if preparation is None:
            return origin
        trace = Trace()
        trace.context.site, trace.context.batch_size = preparation.site, self.context.batch_size
        with silenced(), trace.running():
            trace.note_result(preparation.function(*preparation.args, **preparation.kwargs))
        if trace.loss_source is None or trace.loss_source.kind is not SourceKind.COMPUTED:
            return origin
        computed = trace.origin_of(trace.loss_source)
        # It counts as an input only if it was computed before being passed to a module.
        phase = "input" if origin.module_type and origin.name else "forward"
        name = origin.name if phase == "input" else None
        return replace(computed, phase=phase, name=name, samples=origin.samples or computed.samples)


def _looks_like(tensor: Tensor, other: Tensor) -> bool:
    kinds = [(side.shape, side.dtype, side.device, side.layout) for side in (tensor, other)]
    if kinds[0] != kinds[1] or tensor.layout != torch.strided:
        return False
    tolerance = 64 * torch.finfo(tensor.dtype).eps
    scale = float(other.nan_to_num(0, 0, 0).abs().mean())
    return torch.allclose(tensor, other, tolerance, tolerance * scale, equal_nan=True)


def _refuse_older_graph(roots: Sequence[Tensor], first_node: int) -> None:
    """Raises Obstacle if backward would continue into the real step's graph."""
    nodes: set[Any] = set()
    for root in roots:
        list(leaves_under(root.grad_fn, nodes))
    if any(private.node_number(node) < first_node for node in nodes):
        raise Obstacle("untaped")


def _preparation_of(tensor: Tensor | None, preparations: Sequence[Preparation]) -> Preparation | None:
    """Traces a NaN or Inf in `tensor` back to the data preparation call that produced it from finite inputs."""
    for call in reversed(preparations):
        if tensor is not None and call.result.device == tensor.device and call.result.is_set_to(tensor):
            tensor = next(
                (given for given in tensors_in((call.args, call.kwargs)) if count_nonfinite(given)), None
            )
            if tensor is None:
                return call
    return None
