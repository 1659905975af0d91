"""Notes the calls that lead to a step's gradients: each outermost module, and the few functions between them.

The tape holds what came from outside, such as the batch, and never an activation: those are named by the call that
made them, and a replay makes them again.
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

_MOST_BYTES = 128 << 20  # of earlier micro-batches
_MOST_CALLS = 50_000
_MOST_EVALUATIONS = 8  # modules in a row that make no graph
_MOST_BESIDE_A_GRAPH = 512  # of those, which may be a teacher's or a sampler's
_MOST_SHARED = 8  # updates that one forward pass may serve
# For each forward pass, so that a loop over a small cell pays for its first calls only.
_RNG_STATES, _COPIES, _PREPARATIONS = 4, 16, 32
_COPY_BYTES, _PREPARATION_BYTES = 4 << 20, 8 << 20
_FUNCTION, _PURE = Kind.FUNCTION, Use.PURE


class Tape:
    def __init__(self, emit: Callable[[events.Event], None]) -> None:
        self._emit = emit
        self.called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.segment = Segment()
        self.is_open = True  # else the next call begins a new segment
        self.has_graph = False
        self._outputs: dict[int, CallOutput] = {}
        self._trained_sites: set[Site] = set()  # of calls that have led to a backward pass
        self._owners: set[int] = set()  # the ids of the called modules that have weights
        self._running: Call | None = None
        self._adding: Any = None  # the call whose arguments are being replaced by stand-ins
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._number = self._held = self._prepared = self._evaluations = 0
        self._begin_pass()

    def _begin_pass(self) -> None:
        self._rng_states, self._copies, self._preparations = _RNG_STATES, _COPIES, _PREPARATIONS
        self._is_editing_gradients = False
        self._restarts_at: Any = True  # the function whose next call starts a forward pass; True for any

    def wants_gradients(self) -> bool:
        """Whether the outermost call does. Within it, reentrant checkpointing turns them off."""
        return self._running.state.wants_gradients if self._running else torch.is_grad_enabled()

    def handle(self, event: events.Event) -> None:
        match event:
            case events.BackwardFinished():
                segment = self._opened()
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
        """Ends the segment. `is_shared` says that another update may use its results."""
        if self.is_open:
            self.is_open = False
            self._number += 1
            self._begin_pass()
            self._outputs = {
                key: output
                for key, output in (self._outputs.items() if is_shared else ())
                if self._number - output.call.oldest < _MOST_SHARED
                and output.requires_grad
                and output.tensor() is not None
            }

    def _opened(self) -> Segment:
        if not self.is_open:
            self.segment, self.is_open, self.has_graph = Segment(), True, False
            self._held = self._prepared = self._evaluations = 0
        return self.segment

    def forget_backward_passes(self) -> None:
        """Their gradients were cleared with no update. The next forward pass has begun already."""
        self._forget_through(lambda call: call.has_backward)
        self.segment.gap = None

    def forget_model(self, weights: Collection[int]) -> None:
        """Lets go of a model, by its weights' ids. The next one's step may have begun."""

        def uses(call: Call) -> bool:
            own = call.function.parameters() if isinstance(call.function, nn.Module) else ()
            return any(id(one) in weights for one in (*(leaf.tensor for leaf in call.externals()), *own))

        self._opened()
        self._forget_through(uses)
        self._outputs = {key: output for key, output in self._outputs.items() if not uses(output.call)}

    def _forget_through(self, is_last: Callable[[Call], bool]) -> None:
        self._forget(max((at + 1 for at, call in enumerate(self.segment.calls) if is_last(call)), default=0))

    def _forget(self, count: int) -> None:
        segment = self.segment
        forgotten, segment.calls = set(segment.calls[:count]), segment.calls[count:]
        if any(call.has_backward for call in forgotten):
            segment.gap = "too_long"
        self._outputs = {key: output for key, output in self._outputs.items() if output.call not in forgotten}
        self._held, self._evaluations = sum(call.nbytes for call in segment.calls), 0
        self._rng_states, self._copies = _RNG_STATES, _COPIES

    def _make_room(self) -> None:
        """Keeps an evaluation loop, or a long accumulation, from piling up its batches."""
        calls = self.segment.calls
        if self._evaluations > (_MOST_BESIDE_A_GRAPH if self.has_graph else _MOST_EVALUATIONS):
            self._forget(len(calls))
        elif self._held > _MOST_BYTES:
            if passes := backward_ends(calls):
                self._forget(passes[0])
            elif sum(call.kind is not _FUNCTION and call.nbytes > 0 for call in calls) > _MOST_EVALUATIONS:
                self._forget(len(calls))

    def note_gap(self, reason: str) -> None:
        self._opened().gap = reason

    def withdraw(self) -> None:
        if self._running and self.segment.calls[-1:] == [self._running]:
            self._held -= self.segment.calls.pop().nbytes
        self._running = None

    def run_call(self, kind: Kind, function: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if kind is Kind.OPAQUE and self._only_reads_a_dtensor(tensors_in(args)):
            return run(*args, **kwargs)
        if not self.is_open:
            self._opened()
        is_training = None
        if isinstance(function, nn.Module):
            is_training = function.training
            if id(function) not in self.called or self._rng_states:
                self._note_module(function)
        if self._restarts_at is not None and kind is not Kind.BACKWARD:
            self._note_restart(function)
        self._evaluations += not torch.is_grad_enabled()
        if self._evaluations or self._held > _MOST_BYTES:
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
        """Whether it takes a DTensor and nothing of the forward pass, as `full_tensor()` of a gradient does."""
        return any(map(is_distributed, given)) and not any(
            (one.requires_grad and torch.is_grad_enabled()) or self._has_made(one) for one in given
        )

    def _note_module(self, module: nn.Module) -> None:
        self.called[id(module)] = module
        has_weights = next(module.parameters(), None) is not None
        (self._owners.add if has_weights else self._owners.discard)(id(module))
        while not private.parameters_of(module) and (child := next(module.children(), None)) is not None:
            module = child
        # `functional_call` will have put the module's own back by the time of a replay.
        is_borrowed = any(type(weight) is Tensor for weight in private.parameters_of(module).values())
        if is_borrowed and not isinstance(module, torch.jit.ScriptModule):
            self.segment.gap = "borrowed"

    def _note_restart(self, function: Any) -> None:
        if not torch.is_grad_enabled():
            return
        if self.segment.bad_loss and function == self._restarts_at:
            self._emit(events.LossSkipped())
            self.segment.bad_loss, self.segment.shared, self._restarts_at = None, {}, None
            # Earlier micro-batches stay, since their gradients do.
            passes = backward_ends(self.segment.calls)
            self.segment.calls = self.segment.calls[: max(passes, default=0)]
            self._rng_states, self._copies = _RNG_STATES, _COPIES
        elif self._restarts_at is True and isinstance(function, nn.Module):
            self._restarts_at = None
            self._emit(events.ForwardStarted(function))

    def run_function(self, use: Use, function: Any, args: Any, kwargs: Any) -> Any:
        wants_gradients = torch.is_grad_enabled()
        if self._is_editing_gradients and not wants_gradients:  # a clip by hand, in many calls of no interest
            return function(*args, **kwargs)
        if use is Use.NUMBER:
            result = function(*args, **kwargs)
            if type(result) is float and not math.isfinite(result):
                self._note_test(args[0])
            return result
        given = tensors_in((*args, *kwargs.values()) if kwargs else args)
        is_in_graph = is_wanted = False
        for tensor in given:
            is_in_graph = is_in_graph or (wants_gradients and tensor.requires_grad)
            is_wanted = is_wanted or is_in_graph or self._has_made(tensor)
        target = given[0] if use is Use.IN_PLACE and given else None
        if target is not None:
            is_wanted = self._has_made(target) or (
                is_in_graph and not (target.is_leaf and target.requires_grad)
            )
        if not is_wanted:
            result = function(*args, **kwargs)
            if use is Use.RANDOM:  # the next call does not go on from the last one's RNG state
                self._rng_states = self._rng_states or 1
            elif self._preparations and use is _PURE and given:
                self._note_preparation(function, args, kwargs, given, result)
            return result
        self._opened()
        if self.segment.bad_loss:
            self._note_restart(function)
        call = self._add(_FUNCTION, function, args, kwargs, use is not _PURE, None)
        result = function(*args, **kwargs)
        if call:
            self._note_result(call, result if target is None else target)
        if use is Use.TEST and args:
            self._note_test(args[0])
        elif function is torch.autograd.grad and args:
            self._emit(events.AutogradGradCalled(losses_in(args[0])))
        return result

    def _has_made(self, tensor: Tensor) -> bool:
        output = self._outputs.get(id(tensor))
        return output is not None and output.tensor() is tensor

    def _add(
        self, kind: Kind, function: Any, args: Any, kwargs: Any, may_draw: bool, is_training: bool | None
    ) -> Call | None:
        """Before the call is made."""
        with_rng = may_draw and self._rng_states > 0
        if (with_rng or self._copies) and private.is_capturing():
            return None
        if len(self.segment.calls) > _MOST_CALLS:
            self._forget(_MOST_CALLS)
        self._rng_states -= with_rng
        try:
            state = CallState.now(with_rng)
            # The script may drop a model to have its memory back. A loss module may be made for one call.
            target = (
                weakref.ref(function)
                if is_training is not None and id(function) in self._owners
                else function
            )
            call = self._adding = Call(kind, target, state, site_of_caller(), self._number, is_training)
            call.args, call.kwargs = (
                mapped(args, self._stand_in, 1),
                mapped(kwargs, self._stand_in, 1) if kwargs else {},
            )
        except Exception:  # an argument that cannot be looked into
            self.segment.gap = "untaped"
            return None
        finally:
            self._adding = None
        self.segment.calls.append(call)
        self._held += call.nbytes
        return call

    def _stand_in(self, leaf: Any) -> Leaf:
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
        if self._copies and 0 < nbytes <= _COPY_BYTES and is_plain(leaf):
            self._copies -= 1
            copy = leaf.clone()
        return ExternalTensor(leaf, private.version_of(leaf), None, copy)

    def _note_result(self, call: Call, result: Any) -> None:
        try:
            for position, tensor in enumerate(tensors_in(result)):
                requires_grad, is_leaf = tensor.requires_grad, tensor.is_leaf
                if not (is_leaf and requires_grad) or self._has_made(tensor):  # not a parameter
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
            # Before the first module, any number may be the data's; an evaluation has them too.
            self._preparations -= self.has_graph and self.is_open and self._restarts_at is None
            kept = self._opened().preparations
            kept.append(Preparation(function, args, kwargs, result, site_of_caller(), nbytes))
            self._prepared += nbytes
            while self._prepared > _PREPARATION_BYTES or len(kept) > 4 * _PREPARATIONS:
                self._prepared -= kept.popleft().nbytes

    def _note_test(self, tensor: Tensor) -> None:
        """The script has looked at what may be its loss. If that is nonfinite, it may give up before backward."""
        segment = self.segment
        if not self.is_open or segment.bad_loss or not self._has_made(tensor) or private.is_capturing():
            return
        if (
            not (tensor.requires_grad and tensor.numel() == 1 and is_plain(tensor))
            or tensor.detach().isfinite()
        ):
            return
        test = self._add(_FUNCTION, torch.isnan, (tensor,), {}, False, None)
        forward = [call for call in with_ancestors([test] if test else []) if call.state.wants_gradients]
        used = with_ancestors([call for call in segment.calls if call.has_backward])
        is_evaluation = {call.is_training for call in forward} - {None} == {False} or (
            self._trained_sites and self._trained_sites.isdisjoint(call.site for call in forward)
        )
        if forward and not is_evaluation and set(used).isdisjoint(forward):
            segment.bad_loss = test
            self._restarts_at = next(
                (call for call in forward if call.is_training is not None), forward[0]
            ).function
            self._emit(events.NonfiniteLossRead())
