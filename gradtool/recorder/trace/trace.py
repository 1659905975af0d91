"""Runs code under the tracer, and finds the birth that reached its loss or a gradient."""

from __future__ import annotations

import inspect
import linecache
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor, nn

from gradtool.recorder.hooks import private
from gradtool.recorder.hooks.frames import Line, Site
from gradtool.recorder.hooks.tracing import intercepted
from gradtool.recorder.trace.nests import leaves, tensors_in
from gradtool.recorder.trace.tracer import Birth, Source, TraceContext, Tracer
from gradtool.runs.incidents import Code, Origin
from gradtool.training.modules import dotted, named_modules, unwrapped

# What a cause becomes if the forward pass masks its NaN, and the backward pass multiplies that by 0.
_TOO_LATE: dict[str | None, str] = {"uninitialised": "uninitialised_masked_late"}


class Trace:
    def __init__(self, models: Sequence[nn.Module] = ()) -> None:
        """Modules and weights are named as in the first of `models` that has them, else as in their caller."""
        self.context = TraceContext()
        self.tracer = Tracer(self.context)
        self.in_loss: Birth | None = None
        self.in_gradients: Birth | None = None
        self._names: dict[int, str] = {}
        self._depth = 0
        for model in models:
            self._learn(model)

    def _learn(self, model: nn.Module) -> None:
        for name, module in named_modules(model):
            self._names.setdefault(id(module), name)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.context.boundary = inspect.stack(0)[2].frame
        with intercepted(self._on_module, self._on_custom_function, self._on_backward), self.tracer:
            yield

    @contextmanager
    def aside(self, *, is_listening: bool = False) -> Iterator[None]:
        """For gradtool's own arithmetic."""
        was, self.tracer.is_listening = self.tracer.is_listening, is_listening
        try:
            yield
        finally:
            self.tracer.is_listening = was

    def unwrap(self, module: nn.Module, arguments: Any) -> tuple[nn.Module, Any]:
        """What is called in the module's place, and with what."""
        inner = private.compiled_child(module)
        return module if inner is None else inner, arguments

    def _on_module(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with self.aside():
            outer = None
            while module is not outer:
                outer, (module, (args, kwargs)) = module, self.unwrap(module, (args, kwargs))
            self._enter(module, args, kwargs)
        self.context.modules.append(module)
        try:
            return original(module, *args, **kwargs)
        finally:
            self.context.modules.pop()

    def _on_custom_function(self, original: Any, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self.aside():
            self.tracer.note_arguments(args)
        self.tracer.note_custom_node(kind.__name__)
        return original(kind, *args, **kwargs)

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        context, given = self.context, tensors_in((args, kwargs))
        if id(module) not in self._names:
            self._learn(module)
        if not context.modules:
            self.introduce_state(module)
            for name, tensor in named_arguments(module, args, kwargs):
                self.tracer.introduce(tensor, Source.INPUT, name)
            if context.batch_size is None:
                context.batch_size = next((len(tensor) for tensor in given if tensor.ndim), None)
        if getattr(module, "batch_first", True) is False and given and given[0].ndim == 3:
            context.batch_size = given[0].shape[1]

    def introduce_state(self, model: nn.Module) -> None:
        for _, module in named_modules(model):
            owner = self._names.get(id(module), "")
            weights = private.parameters_of(module)
            for name, tensor in (
                *weights.items(),
                *private.buffers_of(module).items(),
                *vars(module).items(),
            ):
                if isinstance(tensor, Tensor) and tensor.grad_fn is None:
                    source = Source.WEIGHT if name in weights else Source.BUFFER
                    self.tracer.introduce(tensor, source, dotted(owner, name))

    def _on_backward(self, original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self._depth:  # a reentrant checkpoint's, whose parameters may be new
            with self._gradients_watched():
                return original(tensors, *args, **kwargs)
        self.note_result(tensors)
        self._depth += 1
        try:
            with self._gradients_watched():
                self.backward(original, tensors, args, kwargs)
        finally:
            self._depth -= 1

    def backward(self, original: Any, tensors: Any, args: Any, kwargs: Any) -> None:
        original(tensors, *args, **kwargs)

    def note_result(self, result: Any) -> None:
        with self.aside():
            for tensor in tensors_in(result):
                self.in_loss = self.in_loss or self.tracer.birth_of(tensor)

    @contextmanager
    def _gradients_watched(self) -> Iterator[None]:
        def note(gradient: Tensor | None) -> None:
            with self.aside():
                birth = None if gradient is None else self.tracer.birth_of(gradient)
            if birth and (self.in_gradients is None or birth.order < self.in_gradients.order):
                self.in_gradients = birth

        trained = [leaf for leaf in self.tracer.leaves.values() if self.is_trained(leaf)]
        hooks = [leaf.register_hook(note) for leaf in trained]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def is_trained(self, leaf: Tensor) -> bool:
        return leaf.requires_grad and leaf.is_leaf

    def origin_of(self, birth: Birth) -> Origin:
        place = birth.place
        module = place.modules[-1] if place.modules else None
        origin = Origin(
            phase=birth.phase,
            op=place.op,
            module=None if module is None else self._names.get(id(module)),
            module_type=None if module is None else type(module).__name__,
            inputs=birth.operands,
            reproduced=True,
            value=birth.value,
            name=birth.name,
            samples=birth.samples or (),
            cause=birth.cause,
            count=birth.count,
            **lines_of(place.site),
        )
        if birth is self.in_gradients and birth.phase == "forward" and not self.in_loss:
            origin = replace(origin, phase="backward", cause=_TOO_LATE.get(birth.cause, "dropped"))
        if birth.source is Source.BUFFER:
            origin = replace(origin, cause="unfilled_buffer")
        if birth.then and origin.phase == "forward" and birth.then.site != place.site:
            origin = replace(origin, then_op=birth.then.op, then=_innermost(birth.then.site))
        return replace(origin, backward=_innermost(birth.own_backward))


def named_arguments(function: Any, args: Any, kwargs: Any) -> Iterator[tuple[str, Any]]:
    """The leaves of a call's arguments, each named as the callee would write it."""
    try:
        inner = unwrapped(function).forward if isinstance(function, nn.Module) else function
        parameters = inspect.signature(inner).parameters.values()
        names = [
            one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
        ]
    except (TypeError, ValueError, AttributeError):  # a builtin, or TorchScript
        names = []
    named = {names[at] if at < len(names) else f"args[{at}]": value for at, value in enumerate(args)} | kwargs
    for (name, *keys), leaf in leaves(named):
        yield name + "".join(f"[{key!r}]" for key in keys), leaf


def code_at(line: Line) -> Code:
    return Code(*line, linecache.getline(*line).strip()[:200])


def _innermost(site: Site | None) -> Code | None:
    line = site and (site.library or site.user)
    return code_at(line) if line else None


def lines_of(site: Site) -> dict[str, Any]:
    """As an Origin's fields."""
    line = site.line
    library = code_at(site.library) if site.user and site.library else None
    return {**(asdict(code_at(line)) if line else {}), "library": library}
