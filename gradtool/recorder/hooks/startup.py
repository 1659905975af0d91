"""Finds the optimizers, models and Trainer or Lightning runs of a script that does not import gradtool."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from gradtool.recorder.hooks import setup
from gradtool.recorder.hooks.patches import BACKWARD, Patch
from gradtool.training.modules import weights_of

built_modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


def watch_modules() -> None:
    """Tracks each module that the script builds. Calls alone may miss a model, since a loop may call only its parts."""

    def note(module: nn.Module, *_: Any) -> None:
        built_modules[id(module)] = module

    register_module_module_registration_hook(note)
    register_module_parameter_registration_hook(note)


def watch_optimizers(on_optimizer: Callable[[Any], None]) -> None:
    def around(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        setup.optimizers.note(optimizer)
        setup.once_held.update(weights_of([optimizer]))
        on_optimizer(optimizer)

    Patch("torch.optim:Optimizer.__init__", around).switch(True)


def watch_first_backward(start: Callable[[], bool], on_backward: Callable[[], Callable[..., Any]]) -> None:
    """Starts recording at the first backward pass, for a loop with no optimizer.

    If `start()` returns true, it has only just installed the hooks, so this call is passed to them by hand.
    """

    def around(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return on_backward()(original, *args, **kwargs) if start() else original(*args, **kwargs)

    Patch(BACKWARD, around).switch(True)


def watch_spawned_ranks(on_joined: Callable[[], None]) -> None:
    """Calls `on_joined` when the processes of `torch.multiprocessing.spawn` have all ended."""

    def around(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if are_done := original(*args, **kwargs):
            on_joined()
        return are_done

    Patch("torch.multiprocessing.spawn:ProcessContext.join", around).switch(True)


def watch_fits(
    module: str,
    begin_trainer: Callable[[Any, Any, Any, Any], None],
    begin_lightning: Callable[[Any], None],
    end: Callable[[BaseException | None], None],
) -> None:
    """Patches the start and end of training in `module`, a module of transformers or Lightning just imported."""

    def on_train_begin(original: Any, handler: Any, args: Any, state: Any, /, *rest: Any, **more: Any) -> Any:
        control = original(handler, args, state, *rest, **more)
        begin_trainer(handler.model, handler.optimizer, state, args)
        return control

    def on_train_end(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        end(None)
        return original(*args, **kwargs)

    def on_fit(original: Any, loop: Any) -> Any:
        begin_lightning(loop.trainer)
        try:
            result = original(loop)
        except BaseException as error:
            end(error)
            raise
        end(None)
        return result

    Patch(f"{module}:CallbackHandler.on_train_begin", on_train_begin).switch(True)
    Patch(f"{module}:CallbackHandler.on_train_end", on_train_end).switch(True)
    Patch(f"{module}:_FitLoop.run", on_fit).switch(True)
