"""Reports the outermost calls of a training loop: modules, compiled functions, and the torch functions between them.

A call is outermost if CallHooks, a TorchFunctionMode, is on the thread's mode stack. The mode is popped within a
module, a backward pass, an optimizer and a data loader, so these run as they would without gradtool. Modules are
patched because a global forward pre-hook gets no keyword arguments, and breaks compiled graphs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import lru_cache, partial, wraps
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gradtool.recorder.hooks import private
from gradtool.recorder.hooks.functions import Use, use_of
from gradtool.recorder.hooks.patches import FUNCTION_APPLY, MODULE_CALL, Patch
from gradtool.recorder.hooks.private import function_modes, pop_function_mode, push_function_mode
from gradtool.training.modules import PARALLEL

Watcher = Callable[[nn.Module, Any, Any], None]
_PLAIN, _GRADIENT, _BACKWARD = Use.PLAIN, Use.GRADIENT, Use.BACKWARD


class Kind(Enum):
    """What an outermost call calls."""

    FUNCTION = "function"
    MODULE = "module"
    COMPILED_MODULE = "compiled module"
    OPAQUE = "opaque"  # a custom autograd Function, or a TorchScript function
    COMPILED = "compiled"  # a compiled function
    BACKWARD = "backward"


@lru_cache(maxsize=1024)
def _classify(module_type: type) -> tuple[Kind, bool]:
    """The Kind of a module's calls, and whether it is a parallel wrapper such as DDP. Cached, since it is hot."""
    kind = Kind.COMPILED_MODULE if private.is_compiled(module_type) else Kind.MODULE
    return kind, issubclass(module_type, PARALLEL)


class CallListener(Protocol):
    def run_call(self, kind: Kind, function: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Handles an intercepted call: must return `run(*args, **kwargs)`.

        `function` is the module or function that the script called. Keep that, not `run`, to replay the call later.
        """

    def run_function(self, use: Use, function: Any, args: Any, kwargs: Any) -> Any:
        """Runs a torch function, and returns its result."""

    def withdraw(self) -> None:
        """Drops the running module's call, which cannot be replayed. The calls within it are reported instead."""

    def note_gap(self, reason: str) -> None:
        """Notes that part of the step cannot be reported."""


class CallHooks(TorchFunctionMode):
    def __init__(self, listener: CallListener, on_gradient: Callable[[], None]) -> None:
        self.listener, self._on_gradient = listener, on_gradient
        self.is_installed = False
        self.is_calling_backward = False  # within `Tensor.backward`, where torch has popped the mode
        self.has_unread_gradients = False
        # Called with each module, its arguments and its result, after it returns. They do not see into compiled code.
        self.watchers: list[Watcher] = []
        self._module_watchers: dict[int, Watcher] = {}  # watchers of a single module, by its id
        self.call_patches: list[Patch] = []  # on only within an outermost call
        self.function_watcher: Callable[[Any, Any, Any], None] | None = None  # for outermost torch functions
        self._entry_patches: list[Patch] = []  # intercept modules, autograd Functions and TorchScript
        # Whether those are off for the current call; None between calls.
        self._is_unpatched: bool | None = None
        self._compile: Patch | None = None
        self._has_missed_compiles = False  # something was compiled before `torch.compile` was patched
        self._backends: dict[int, Any] = {}
        self._on_function_eagerly: Callable[..., Any] = self._on_function

    def watch_compile(self) -> None:
        """Patches `torch.compile`. Only functions that are compiled after this can be replayed."""
        # A new Patch for each recording, since a library may have wrapped torch.compile meanwhile.
        self._compile = self._compile or Patch("torch:compile", self._on_compile)
        self._compile.switch(True)

    def install(self) -> None:
        # Before patching, so dynamo sees Module's real methods.
        skip_code, self._backends = private.load_dynamo()
        if private.TAPE in private.lacking:
            return
        # If dynamo compiled this frame after a graph break, it would recurse for ever.
        skip_code(CallHooks.__torch_function__.__code__)
        self._on_function_eagerly = torch.compiler.disable(self._on_function)
        self._entry_patches = [
            Patch(MODULE_CALL, self._on_module),
            Patch(FUNCTION_APPLY, self._on_custom_function),
            Patch("torch.jit:ScriptFunction.__call__", self._on_script_function),
        ]
        self._has_missed_compiles = self._compile is None and any(self._backends.values())
        self.watch_compile()
        self._switch_entry_patches(True)
        self.is_installed = True

    def uninstall(self) -> None:
        self.pop_mode()
        self._switch_entry_patches(False)
        if self._compile:
            self._compile.switch(False)
        self.is_installed, self._entry_patches, self._compile = False, [], None
        self.switch_call_patches(False)
        self.watchers, self._module_watchers, self.call_patches, self.function_watcher = [], {}, [], None

    def switch_watcher(self, watcher: Watcher, is_on: bool) -> None:
        if is_on != (watcher in self.watchers):
            self.watchers = [other for other in self.watchers if other != watcher] + [watcher] * is_on

    def watch_modules(self, watcher: Watcher, modules: Iterable[int]) -> None:
        """Sends this watcher the calls of the modules with these ids, in place of those that it watched before."""
        others = {key: other for key, other in self._module_watchers.items() if other != watcher}
        self._module_watchers = others | dict.fromkeys(modules, watcher)

    def switch_call_patches(self, is_on: bool) -> None:
        """Turns on or off the patches for the inside of an outermost call. They stay off where code may be compiled."""
        for patch in self.call_patches:
            patch.switch(is_on and self._is_unpatched is False)

    def _switch_entry_patches(self, on: bool) -> None:
        for patch in self._entry_patches:
            patch.switch(on)

    def pop_mode(self) -> bool:
        """Removes this TorchFunctionMode from the thread's mode stack, and returns whether it was there."""
        if not function_modes():
            return False
        top = pop_function_mode()
        if top is self:
            return True
        was_on = self.pop_mode()
        push_function_mode(top)
        return was_on

    def push_mode(self) -> None:
        """Inserts the mode below the user's, which pop from the top, and above `torch.device`, which must be lowest."""
        if not self.is_installed:
            return
        if not function_modes():
            push_function_mode(self)
            return
        others = [mode for mode in [pop_function_mode() for _ in range(function_modes())] if mode is not self]
        for mode in sorted(
            [self, *reversed(others)], key=lambda mode: type(mode) is not private.DeviceContext
        ):
            push_function_mode(mode)

    @contextmanager
    def paused(self) -> Iterator[bool]:
        """Reports no calls within the block. Yields whether they were being reported."""
        was_on = self.pop_mode()
        try:
            yield was_on
        finally:
            if was_on:
                self.push_mode()

    def is_transformed(self) -> bool:
        """Whether a tracer or a torch.func transform is running, whose tensors must not be kept."""
        return bool(
            private.dispatch_modes()
            or private.is_under_torch_func()
            or private.is_jit_tracing()
            or (any(self._backends.values()) and private.compile_context())
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or not self.is_installed or (use := use_of(func)) is _PLAIN:
            return func(*args, **kwargs) if kwargs else func(*args)
        if use is _GRADIENT and not self.has_unread_gradients:  # a clip reads each `.grad` twice
            return func(*args)
        # `torch.compiler.disable` doubles the handler's cost, so use it only once something is compiled.
        handler = self._on_function_eagerly if any(self._backends.values()) else self._on_function
        return handler(use, func, args, kwargs or {})

    def _on_function(self, use: Use, function: Any, args: Any, kwargs: Any) -> Any:
        if use is _GRADIENT:
            self._on_gradient()
        elif use is _BACKWARD:
            self.is_calling_backward = True
            try:
                return function(*args, **kwargs)
            finally:
                self.is_calling_backward = False
        elif not self.is_transformed():
            if self.function_watcher:
                self.function_watcher(function, args, kwargs)
            return self.listener.run_function(use, function, args, kwargs)
        return function(*args, **kwargs)

    def _report(self, kind: Kind, function: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs an outermost call through the listener. The caller has popped the mode, and this pushes it back."""
        # torch.compile must see torch unpatched. A function that is only decorated, as in DeepSpeed, does not count.
        is_compiled = kind is Kind.COMPILED or kind is Kind.COMPILED_MODULE
        unpatches = is_compiled or self._has_missed_compiles or private.has_compiled()
        outer, self._is_unpatched = self._is_unpatched, unpatches
        try:
            if unpatches:
                self._switch_entry_patches(False)
            if self.call_patches:
                self.switch_call_patches(True)
            if self.is_transformed():
                return run(*args, **kwargs)
            return self.listener.run_call(kind, function, run, args, kwargs)
        finally:
            if self._is_unpatched:
                self._switch_entry_patches(True)
            self._is_unpatched = outer
            if self.call_patches:
                self.switch_call_patches(True)
            self.push_mode()

    def _unpatch(self) -> None:
        """Removes gradtool's patches for the rest of the current call, since something is about to be compiled."""
        if self._is_unpatched is False:
            self._is_unpatched = True
            self._switch_entry_patches(False)
            self.switch_call_patches(False)

    def _on_module(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        kind, is_parallel = _classify(type(module))  # type: ignore[arg-type]
        if not self.pop_mode():
            if kind is Kind.COMPILED_MODULE:
                self._unpatch()
            result = original(module, *args, **kwargs)
            if self.watchers or id(module) in self._module_watchers:
                self._notify_watchers(module, args, result)
            return result
        if is_parallel:
            # Lightning runs its whole training_step as DDP's forward, through a method that it installs for one call.
            variables = vars(module.module)
            if getattr(variables.get("forward"), "__name__", None) == "wrapped_forward":
                variables["forward"] = self._reported_within()(variables["forward"])
        result = self._report(kind, module, partial(original, module), args, kwargs)
        if self.watchers or id(module) in self._module_watchers:
            with self.paused():
                self._notify_watchers(module, args, result)
        return result

    def _notify_watchers(self, module: nn.Module, args: Any, result: Any) -> None:
        """Passes a finished module call to the watchers. The TorchFunctionMode must be popped first."""
        if not self.is_transformed():
            for watcher in self.watchers:
                watcher(module, args, result)
            if module_watcher := self._module_watchers.get(id(module)):
                module_watcher(module, args, result)

    @contextmanager
    def _reported_within(self) -> Iterator[None]:
        """Reports the calls within the block as outermost, instead of the module call around it."""
        self.listener.withdraw()
        self._switch_entry_patches(True)
        self.push_mode()
        try:
            yield
        finally:
            self.pop_mode()

    def _on_custom_function(self, original: Any, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kind.__name__ == "CompiledFunction":  # compiled before recording began
            with self.paused() as was_on:
                if was_on:
                    self.listener.note_gap("compiled")
                return original(kind, *args, **kwargs)
        apply = original.__get__(kind)
        return (
            self._report(Kind.OPAQUE, apply, apply, args, kwargs)
            if self.pop_mode()
            else apply(*args, **kwargs)
        )

    def _on_script_function(self, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, function)
        return (
            self._report(Kind.OPAQUE, function, run, args, kwargs)
            if self.pop_mode()
            else run(*args, **kwargs)
        )

    def _on_compile(self, original: Any, model: Any = None, *options: Any, **keywords: Any) -> Any:
        """Wraps what `torch.compile` returns, so that its calls are reported."""
        if model is None:
            return lambda function: self._on_compile(original, function, *options, **keywords)
        if self._entry_patches and getattr(model, "__func__", None) is self._entry_patches[0].patched:
            # `Module.compile` passed the patched method.
            model = self._entry_patches[0].original.__get__(model.__self__)
        self._unpatch()
        compiled = original(model, *options, **keywords)
        if isinstance(compiled, nn.Module | type) or compiled is model:
            return compiled
        is_module = getattr(model, "__name__", None) == "_call_impl"
        kind, function = (Kind.COMPILED_MODULE, model.__self__) if is_module else (Kind.COMPILED, model)

        @wraps(compiled)
        def reported(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return compiled(*args, **kwargs)
            if not self.pop_mode():
                self._unpatch()
                return compiled(*args, **kwargs)
            if not is_module:
                self._on_gradient()  # a compiled function may change the gradients unseen
            return self._report(kind, function, compiled, args, kwargs)

        return reported
