"""Records the calls that lead to a step's gradients: each top-level module, and the torch functions between them.

The tape keeps external tensors, such as the batch, but never an activation. An activation is recorded as a result of
the call that produced it, and a replay computes it again.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from gradtool.recorder.hooks import events, private
from gradtool.recorder.hooks.calls import Kind
from gradtool.recorder.hooks.frames import Site, site_of_caller
from gradtool.recorder.hooks.functions import Use
from gradtool.recorder.hooks.steps import losses_in
from gradtool.recorder.trace.calls import (
    Call,
    CallOutput,
    ExternalTensor,
    GeneratorState,
    Preparation,
    Segment,
    backward_ends,
    with_ancestors,
)
from gradtool.recorder.trace.nests import Leaf, mapped, tensors_in
from gradtool.recorder.trace.operands import is_plain
from gradtool.recorder.trace.rng import CallState
from gradtool.training.live import is_distributed

_MAX_BYTES = 128 << 20  # of earlier micro-batches
_MAX_CALLS = 50_000
_MAX_EVAL_CALLS = 8  # module calls under no_grad, after which they are taken for an evaluation and dropped
_MAX_NO_GRAD_CALLS = 512  # the same once the step has a graph, since they may be a teacher's or a sampler's
_MAX_SHARED_UPDATES = 8  # that one forward pass may serve
# Budgets of each forward pass, so that a loop over a small cell pays only for its first calls.
_RNG_STATES, _COPIES, _PREPARATIONS = 4, 16, 32
_COPY_BYTES, _PREPARATION_BYTES = 4 << 20, 8 << 20
_FUNCTION, _PURE = Kind.FUNCTION, Use.PURE  # globals are faster than enum lookups


class Tape:
    """The calls of the current step. It runs on every top-level call of every step, so it must stay cheap."""

    def __init__(self, emit: Callable[[events.Event], None]) -> None:
        self._emit = emit
        self.called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.segment = Segment()
        self.is_open = True  # False: the next call begins the next optimizer step's trace
        self.has_graph = False
        self._outputs: dict[int, CallOutput] = {}
        self._trained_sites: set[Site] = set()  # of calls that have led to a backward pass
        self._with_weights: set[int] = set()  # ids of the called modules that have weights
        self._running: Call | None = None
        self._adding: Any = None  # the call whose arguments are being replaced by placeholders
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._segment_number = self._held_bytes = self._prepared_bytes = self._no_grad_calls = 0
        self._begin_pass()

    def _begin_pass(self) -> None:
        self._rng_budget, self._copy_budget, self._preparation_budget = _RNG_STATES, _COPIES, _PREPARATIONS
        self._is_editing_gradients = False
        self._restarts_at: Any = True  # the function whose next call starts a forward pass, or True for any

    def wants_gradients(self) -> bool:
        """Whether the top-level call has gradients enabled. A reentrant checkpoint disables them inside it."""
        return self._running.state.wants_gradients if self._running else torch.is_grad_enabled()

    def handle(self, event: events.Event) -> None:
        match event:
            case events.BackwardFinished():
                segment = self._open_segment()
                last = self._running or next(reversed(segment.calls), None)
                if last and (last is self._running or (last.kind is Kind.BACKWARD and not last.has_backward)):
                    last.has_backward = True
                    if last.site not in self._trained_sites:
                        self._trained_sites |= {call.site for call in with_ancestors([last])}
                else:
                    segment.gap = "untaped"
                segment.bad_loss = None
                self._begin_pass()
            case events.GradientsRead():
                self._is_editing_gradients = self.is_open
            case events.UpdateFinished(optimizer):
                self._optimizers.add(optimizer)
                self.close(is_shared=len(self._optimizers) > 1)

    def close(self, *, is_shared: bool = False) -> None:
        """Ends this optimizer step's trace. With `is_shared`, outputs that require grad stay for another optimizer."""
        if self.is_open:
            self.is_open = False
            self._segment_number += 1
            self._begin_pass()
            self._outputs = {
                key: output
                for key, output in (self._outputs.items() if is_shared else ())
                if self._segment_number - output.call.oldest < _MAX_SHARED_UPDATES
                and output.requires_grad
                and output.tensor() is not None
            }

    def _open_segment(self) -> Segment:
        if not self.is_open:
            self.segment, self.is_open, self.has_graph = Segment(), True, False
            self._held_bytes = self._prepared_bytes = self._no_grad_calls = 0
        return self.segment

    def forget_backward_passes(self) -> None:
        """Drops the backward passes whose gradients were cleared with no update. The next forward pass is kept."""
        self._forget_through(lambda call: call.has_backward)
        self.segment.gap = None

    def forget_model(self, weights: Collection[int]) -> None:
        """Drops the calls that use the weights with these ids. Later calls, of the next model, are kept."""

        def uses(call: Call) -> bool:
            parameters = call.function.parameters() if isinstance(call.function, nn.Module) else ()
            return any(
                id(tensor) in weights for tensor in (*(leaf.tensor for leaf in call.externals()), *parameters)
            )

        self._open_segment()
        self._forget_through(uses)
        self._outputs = {key: output for key, output in self._outputs.items() if not uses(output.call)}

    def _forget_through(self, is_last: Callable[[Call], bool]) -> None:
        ends = (index + 1 for index, call in enumerate(self.segment.calls) if is_last(call))
        self._forget(max(ends, default=0))

    def _forget(self, count: int) -> None:
        """Drops the first `count` calls recorded since the last optimizer step."""
        segment = self.segment
        forgotten, segment.calls = set(segment.calls[:count]), segment.calls[count:]
        if any(call.has_backward for call in forgotten):
            segment.gap = "too_long"
        self._outputs = {key: output for key, output in self._outputs.items() if output.call not in forgotten}
        self._held_bytes, self._no_grad_calls = sum(call.nbytes for call in segment.calls), 0
        self._rng_budget, self._copy_budget = _RNG_STATES, _COPIES

    def _make_room(self) -> None:
        """Drops old calls, so that an evaluation loop or a long accumulation does not pile up its batches."""
        calls = self.segment.calls
        if self._no_grad_calls > (_MAX_NO_GRAD_CALLS if self.has_graph else _MAX_EVAL_CALLS):
            self._forget(len(calls))
        elif self._held_bytes > _MAX_BYTES:
            if passes := backward_ends(calls):
                self._forget(passes[0])
            elif sum(call.kind is not _FUNCTION and call.nbytes > 0 for call in calls) > _MAX_EVAL_CALLS:
                self._forget(len(calls))

    def note_gap(self, reason: str) -> None:
        self._open_segment().gap = reason

    def withdraw(self) -> None:
        """Takes the running call off the tape, so that the calls inside it are recorded instead."""
        if self._running and self.segment.calls[-1:] == [self._running]:
            self._held_bytes -= self.segment.calls.pop().nbytes
        self._running = None

    def run_call(self, kind: Kind, function: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Records and runs a module, a custom or compiled function, or a backward pass."""
        if kind is Kind.OPAQUE and self._only_reads_a_dtensor(tensors_in(args)):
            return run(*args, **kwargs)
        if not self.is_open:
            self._open_segment()
        is_training = None
        if isinstance(function, nn.Module):
            is_training = function.training
            if id(function) not in self.called or self._rng_budget:
                self._note_module(function)
        if self._restarts_at is not None and kind is not Kind.BACKWARD:
            self._note_restart(function)
        self._no_grad_calls += not torch.is_grad_enabled()
        if self._no_grad_calls or self._held_bytes > _MAX_BYTES:
            self._make_room()
        call = self._running = self._add(kind, function, args, kwargs, kind is not Kind.BACKWARD, is_training)
        try:
            result = run(*args, **kwargs)
            if call and self._running is call:
                self._note_result(call, result)
            return result
        finally:
            self._running = None

    def _only_reads_a_dtensor(self, given: list[Tensor]) -> bool:
        """Whether a call takes a DTensor and nothing of the forward pass, as `full_tensor()` of a gradient does."""
        return any(map(is_distributed, given)) and not any(
            (tensor.requires_grad and torch.is_grad_enabled()) or self._is_taped_output(tensor)
            for tensor in given
        )

    def _note_module(self, module: nn.Module) -> None:
        self.called[id(module)] = module
        has_weights = next(module.parameters(), None) is not None
        (self._with_weights.add if has_weights else self._with_weights.discard)(id(module))
        while not private.parameters_of(module) and (child := next(module.children(), None)) is not None:
            module = child
        # `functional_call` will have restored the module's real weights by the time of a replay.
        is_borrowed = any(type(weight) is Tensor for weight in private.parameters_of(module).values())
        if is_borrowed and not isinstance(module, torch.jit.ScriptModule):
            self.segment.gap = "borrowed"

    def _note_restart(self, function: Any) -> None:
        """Emits an event if this call starts a forward pass, or restarts one after a skipped nonfinite loss."""
        if not torch.is_grad_enabled():
            return
        if self.segment.bad_loss and function == self._restarts_at:
            self._emit(events.LossSkipped())
            self.segment.bad_loss, self.segment.shared, self._restarts_at = None, {}, None
            # Earlier micro-batches stay, since their gradients do.
            passes = backward_ends(self.segment.calls)
            self.segment.calls = self.segment.calls[: max(passes, default=0)]
            self._rng_budget, self._copy_budget = _RNG_STATES, _COPIES
        elif self._restarts_at is True and isinstance(function, nn.Module):
            self._restarts_at = None
            self._emit(events.ForwardStarted(function))

    def run_function(self, use: Use, function: Any, args: Any, kwargs: Any) -> Any:
        """Runs a torch function, and records it if it uses a weight or the result of a recorded call."""
        wants_gradients = torch.is_grad_enabled()
        if self._is_editing_gradients and not wants_gradients:  # a hand-written clip: many calls, none needed
            return function(*args, **kwargs)
        if use is Use.NUMBER:
            result = function(*args, **kwargs)
            if type(result) is float and not math.isfinite(result):
                self._note_loss_check(args[0])
            return result
        given = tensors_in((*args, *kwargs.values()) if kwargs else args)
        is_in_graph = is_wanted = False
        for tensor in given:
            is_in_graph = is_in_graph or (wants_gradients and tensor.requires_grad)
            is_wanted = is_wanted or is_in_graph or self._is_taped_output(tensor)
        target = given[0] if use is Use.IN_PLACE and given else None
        if target is not None:
            is_wanted = self._is_taped_output(target) or (
                is_in_graph and not (target.is_leaf and target.requires_grad)
            )
        if not is_wanted:
            result = function(*args, **kwargs)
            if use is Use.RANDOM:  # the next call needs its own RNG state
                self._rng_budget = self._rng_budget or 1
            elif self._preparation_budget and use is _PURE and given:
                self._note_preparation(function, args, kwargs, given, result)
            return result
        self._open_segment()
        if self.segment.bad_loss:
            self._note_restart(function)
        call = self._add(_FUNCTION, function, args, kwargs, use is not _PURE, None)
        result = function(*args, **kwargs)
        if call:
            self._note_result(call, result if target is None else target)
        if use is Use.TEST and args:
            self._note_loss_check(args[0])
        elif function is torch.autograd.grad and args:
            self._emit(events.AutogradGradCalled(losses_in(args[0])))
        return result

    def _is_taped_output(self, tensor: Tensor) -> bool:
        output = self._outputs.get(id(tensor))
        return output is not None and output.tensor() is tensor

    def _add(
        self, kind: Kind, function: Any, args: Any, kwargs: Any, may_draw: bool, is_training: bool | None
    ) -> Call | None:
        """Appends a call that is about to be made. Returns None if it cannot be recorded."""
        with_rng = may_draw and self._rng_budget > 0
        if (with_rng or self._copy_budget) and private.is_capturing():
            return None
        if len(self.segment.calls) > _MAX_CALLS:
            self._forget(_MAX_CALLS)
        self._rng_budget -= with_rng
        try:
            state = CallState.now(with_rng)
            # Hold a model weakly, as the script may delete it to free memory. A loss module may be a temporary.
            is_model = is_training is not None and id(function) in self._with_weights
            target = weakref.ref(function) if is_model else function
            call = self._adding = Call(
                kind, target, state, site_of_caller(), self._segment_number, is_training
            )
            call.args = mapped(args, self._placeholder, 1)
            call.kwargs = mapped(kwargs, self._placeholder, 1) if kwargs else {}
        except Exception:  # an argument that cannot be inspected
            self.segment.gap = "untaped"
            return None
        finally:
            self._adding = None
        self.segment.calls.append(call)
        self._held_bytes += call.nbytes
        return call

    def _placeholder(self, leaf: Any) -> Leaf:
        call = self._adding
        if (output := self._outputs.get(id(leaf))) is not None and id(output.tensor()) == id(leaf):
            if output.call.oldest < call.oldest:
                call.oldest = output.call.oldest
            if output.requires_grad == leaf.requires_grad:
                return output
            return CallOutput(output.call, output.position, output.tensor, leaf.requires_grad, leaf.is_leaf)
        if not isinstance(leaf, Tensor):
            return GeneratorState(leaf.device, leaf.get_state())
        if (node := leaf.grad_fn) is not None:
            return ExternalTensor(leaf.detach(), private.version_of(leaf), node.name(), None)
        nbytes, copy = 0 if leaf.requires_grad else leaf.numel() * leaf.element_size(), None
        call.nbytes += nbytes
        if self._copy_budget and 0 < nbytes <= _COPY_BYTES and is_plain(leaf):
            self._copy_budget -= 1
            copy = leaf.clone()
        return ExternalTensor(leaf, private.version_of(leaf), None, copy)

    def _note_result(self, call: Call, result: Any) -> None:
        try:
            for position, tensor in enumerate(tensors_in(result)):
                requires_grad, is_leaf = tensor.requires_grad, tensor.is_leaf
                if not (is_leaf and requires_grad) or self._is_taped_output(tensor):  # not a parameter
                    output = CallOutput(call, position, weakref.ref(tensor), requires_grad, is_leaf)
                    self._outputs[id(tensor)] = output
                self.has_graph |= requires_grad
        except Exception:
            self.segment.gap = "untaped"

    def _note_preparation(
        self, function: Any, args: Any, kwargs: Any, given: list[Tensor], result: Any
    ) -> None:
        if type(result) is not Tensor or not result.is_floating_point():
            return
        nbytes = sum(tensor.numel() * tensor.element_size() for tensor in (*given, result))
        if nbytes <= _PREPARATION_BYTES:
            # Calls before the first module are free: they may all prepare data, or belong to an evaluation.
            self._preparation_budget -= self.has_graph and self.is_open and self._restarts_at is None
            kept = self._open_segment().preparations
            kept.append(Preparation(function, args, kwargs, result, site_of_caller(), nbytes))
            self._prepared_bytes += nbytes
            while self._prepared_bytes > _PREPARATION_BYTES or len(kept) > 4 * _PREPARATIONS:
                self._prepared_bytes -= kept.popleft().nbytes

    def _note_loss_check(self, tensor: Tensor) -> None:
        """Notes that the script has checked its loss and found it nonfinite, since it may now skip backward."""
        segment = self.segment
        if (
            not self.is_open
            or segment.bad_loss
            or not self._is_taped_output(tensor)
            or private.is_capturing()
        ):
            return
        may_be_loss = tensor.requires_grad and tensor.numel() == 1 and is_plain(tensor)
        if not may_be_loss or tensor.detach().isfinite():
            return
        test = self._add(_FUNCTION, torch.isnan, (tensor,), {}, False, None)
        forward = [call for call in with_ancestors([test] if test else []) if call.state.wants_gradients]
        used = with_ancestors([call for call in segment.calls if call.has_backward])
        is_evaluation = {call.is_training for call in forward} - {None} == {False} or (
            self._trained_sites and self._trained_sites.isdisjoint(call.site for call in forward)
        )
        if forward and not is_evaluation and set(used).isdisjoint(forward):
            segment.bad_loss = test
            modules = (call for call in forward if call.is_training is not None)
            self._restarts_at = next(modules, forward[0]).function
            self._emit(events.NonfiniteLossRead())
