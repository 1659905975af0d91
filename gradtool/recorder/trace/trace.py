"""Runs code under the tracer, and finds the source of the NaN or Inf that reached its loss or a gradient."""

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
from gradtool.recorder.trace.tracer import NanSource, SourceKind, TraceContext, Tracer
from gradtool.runs.incidents import Code, Origin
from gradtool.training.modules import dotted, named_modules, unwrapped

# The cause to report if the forward pass masks a NaN, and the backward pass then multiplies it by 0.
_CAUSES_IF_MASKED_LATE: dict[str | None, str] = {"uninitialised": "uninitialised_masked_late"}


class Trace:
    def __init__(self, models: Sequence[nn.Module] = ()) -> None:
        """Modules and weights get their names from the first of `models` that has them, or else from their caller."""
        self.context = TraceContext()
        self.tracer = Tracer(self.context)
        self.loss_source: NanSource | None = None
        self.gradient_source: NanSource | None = None
        self._names: dict[int, str] = {}
        self._backward_depth = 0
        for model in models:
            self._learn_names(model)

    def _learn_names(self, model: nn.Module) -> None:
        for name, module in named_modules(model):
            self._names.setdefault(id(module), name)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.context.boundary = inspect.stack(0)[2].frame
        with intercepted(self._on_module, self._on_custom_function, self._on_backward), self.tracer:
            yield

    @contextmanager
    def untraced(self, *, is_enabled: bool = False) -> Iterator[None]:
        """Switches the tracer off for gradtool's own arithmetic, or with `is_enabled` back on inside such a block."""
        was, self.tracer.is_enabled = self.tracer.is_enabled, is_enabled
        try:
            yield
        finally:
            self.tracer.is_enabled = was

    def unwrap(self, module: nn.Module, arguments: Any) -> tuple[nn.Module, Any]:
        """The module to call in place of a wrapper such as torch.compile's, and its arguments."""
        inner = private.compiled_child(module)
        return module if inner is None else inner, arguments

    def _on_module(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with self.untraced():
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
        with self.untraced():
            self.tracer.note_arguments(args)
        self.tracer.note_custom_node(kind.__name__)
        return original(kind, *args, **kwargs)

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        context, given = self.context, tensors_in((args, kwargs))
        if id(module) not in self._names:
            self._learn_names(module)
        if not context.modules:
            self.name_state(module)
            for name, tensor in named_arguments(module, args, kwargs):
                self.tracer.name_external(tensor, SourceKind.INPUT, name)
            if context.batch_size is None:
                context.batch_size = next((len(tensor) for tensor in given if tensor.ndim), None)
        if getattr(module, "batch_first", True) is False and given and given[0].ndim == 3:
            context.batch_size = given[0].shape[1]

    def name_state(self, model: nn.Module) -> None:
        """Gives the tracer the names of the model's weights, buffers and tensor attributes."""
        for _, module in named_modules(model):
            owner = self._names.get(id(module), "")
            weights = private.parameters_of(module)
            buffers = private.buffers_of(module)
            for name, tensor in (*weights.items(), *buffers.items(), *vars(module).items()):
                if isinstance(tensor, Tensor) and tensor.grad_fn is None:
                    kind = SourceKind.WEIGHT if name in weights else SourceKind.BUFFER
                    self.tracer.name_external(tensor, kind, dotted(owner, name))

    def _on_backward(self, original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self._backward_depth:  # a reentrant checkpoint's nested pass, which may reach new weights
            with self._gradients_watched():
                return original(tensors, *args, **kwargs)
        self.note_result(tensors)
        self._backward_depth += 1
        try:
            with self._gradients_watched():
                self.backward(original, tensors, args, kwargs)
        finally:
            self._backward_depth -= 1

    def backward(self, original: Any, tensors: Any, args: Any, kwargs: Any) -> None:
        original(tensors, *args, **kwargs)

    def note_result(self, result: Any) -> None:
        """Treats the first nonfinite tensor that the step returned as its loss."""
        with self.untraced():
            for tensor in tensors_in(result):
                self.loss_source = self.loss_source or self.tracer.source_of(tensor)

    @contextmanager
    def _gradients_watched(self) -> Iterator[None]:
        def note(gradient: Tensor | None) -> None:
            with self.untraced():
                source = None if gradient is None else self.tracer.source_of(gradient)
            if source and (self.gradient_source is None or source.order < self.gradient_source.order):
                self.gradient_source = source

        trained = [leaf for leaf in self.tracer.leaves.values() if self.is_trained(leaf)]
        hooks = [leaf.register_hook(note) for leaf in trained]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def is_trained(self, leaf: Tensor) -> bool:
        return leaf.requires_grad and leaf.is_leaf

    def origin_of(self, source: NanSource) -> Origin:
        location = source.location
        module = location.modules[-1] if location.modules else None
        origin = Origin(
            phase=source.phase,
            op=location.op,
            module=None if module is None else self._names.get(id(module)),
            module_type=None if module is None else type(module).__name__,
            inputs=source.operands,
            reproduced=True,
            value=source.value,
            name=source.name,
            samples=source.samples or (),
            cause=source.cause,
            count=source.count,
            **lines_of(location.site),
        )
        if source is self.gradient_source and source.phase == "forward" and not self.loss_source:
            origin = replace(
                origin, phase="backward", cause=_CAUSES_IF_MASKED_LATE.get(source.cause, "dropped")
            )
        if source.kind is SourceKind.BUFFER:
            origin = replace(origin, cause="unfilled_buffer")
        if source.became_nan and origin.phase == "forward" and source.became_nan.site != location.site:
            origin = replace(origin, then_op=source.became_nan.op, then=_innermost(source.became_nan.site))
        return replace(origin, backward=_innermost(source.backward_code))


def named_arguments(function: Any, args: Any, kwargs: Any) -> Iterator[tuple[str, Any]]:
    """Yields the tensors among a call's arguments, each with a name such as `batch['input_ids']`."""
    try:
        inner = unwrapped(function).forward if isinstance(function, nn.Module) else function
        parameters = inspect.signature(inner).parameters.values()
        positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = [parameter.name for parameter in parameters if parameter.kind in positional]
    except (TypeError, ValueError, AttributeError):  # a builtin, or TorchScript
        names = []
    names += [f"args[{index}]" for index in range(len(names), len(args))]
    for (name, *keys), leaf in leaves(dict(zip(names, args, strict=False)) | kwargs):
        yield name + "".join(f"[{key!r}]" for key in keys), leaf


def code_at(line: Line) -> Code:
    return Code(*line, linecache.getline(*line).strip()[:200])


def _innermost(site: Site | None) -> Code | None:
    line = site and (site.library or site.user)
    return code_at(line) if line else None


def lines_of(site: Site) -> dict[str, Any]:
    """The fields of an Origin that describe this site."""
    line = site.line
    library = code_at(site.library) if site.user and site.library else None
    return {**(asdict(code_at(line)) if line else {}), "library": library}
