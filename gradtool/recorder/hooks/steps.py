"""Turns backward passes, clips, scalers and optimizer steps into events."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradtool.recorder.hooks import events, private, setup
from gradtool.recorder.hooks.calls import CallHooks, CallListener, Kind
from gradtool.recorder.hooks.frames import Site
from gradtool.recorder.hooks.in_backward import BackwardOptimizers, backward_optimizers
from gradtool.recorder.hooks.logits import LogitHooks
from gradtool.recorder.hooks.patches import BACKWARD, SCALE, Patch
from gradtool.recorder.hooks.warning_sites import on_new_filter, on_warning, switch_filter
from gradtool.recorder.warn_once import WarnOnce
from gradtool.training import clipping
from gradtool.training.loss_scale import register_optimizer

_CLIP = events.GradientsRead("clip")


class StepHooks:
    """Owns the patches and optimizer hooks. Public `on_...` methods are also used by the patches in stacks/."""

    def __init__(self, deliver: Callable[[events.Event], None], listener: CallListener) -> None:
        self._deliver = deliver
        self.calls = CallHooks(listener, self._on_gradient)
        self.logits = LogitHooks(self.calls)
        self.warn = WarnOnce()  # replaced by that of the latest recorder
        self.patches: list[Patch] = []
        self._libraries: dict[str, list[Patch]] = {}
        self._handles: list[Any] = []
        self._is_in_backward = self._is_wrapped_update = False
        # Running optimizers, outermost first, each with whether the mode was on.
        self._updating: list[tuple[Optimizer, bool]] = []
        self._scaler: Any = None  # the GradScaler that scaled the latest loss
        self._mutes = 0  # shared by all threads, since a GPU's backward pass has its own
        self.training_thread: threading.Thread | None = None  # the thread that calls backward
        self._lock = threading.RLock()

    def install(self, *, patches: bool) -> None:
        """Installs the hooks. Without `patches`, it uses only torch's public hooks, and reports only updates."""
        if not self._handles:
            self.training_thread, self._updating = None, []
            self._handles = [
                register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)),
                register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)),
            ]
        if patches and not self.patches:
            self.calls.install()
            self.patches = [
                Patch(BACKWARD, self.on_backward, breaks_graph=True),
                Patch(SCALE, self.on_scale),
                Patch("torch.amp:GradScaler.unscale_", self.on_unscale),
                Patch("torch.amp:GradScaler.step", self._on_scaler_step),
                Patch("torch.optim:Optimizer.zero_grad", self._on_zero_grad),
                Patch("torch.nn:Module.zero_grad", self._on_zero_grad),
                Patch("torch.nn:Module._apply", self._on_conversion),
                Patch("torch.nn.utils:clip_grad_value_", partial(self._on_clip, "clip_value")),
                Patch("torch.optim.lr_scheduler:_enable_get_lr_call.__enter__", self._on_scheduler),
                Patch("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", self._on_loading),
                Patch("torch.distributed.distributed_c10d:_update_default_pg", self._on_default_group),
                Patch("warnings:_showwarnmsg", on_warning),
                Patch("warnings:_add_filter", on_new_filter),
            ]
            switch_filter(True)
            on_clip = partial(self._on_clip, "max_norm")
            if hasattr(torch.nn.utils, "get_total_norm"):  # since torch 2.6
                # `clip_grad_norm_` calls the private names, and Accelerate the public ones. The public
                # `get_total_norm` is not patched, since a single rank may call it.
                self.patches += [
                    Patch("torch.nn.utils.clip_grad:_get_total_norm", partial(self.on_reader, _CLIP)),
                    Patch("torch.nn.utils.clip_grad:_clip_grads_with_norm_", on_clip),
                    Patch("torch.nn.utils:clip_grads_with_norm_", on_clip),
                ]
            else:
                self.patches.append(Patch("torch.nn.utils:clip_grad_norm_", on_clip))
            clipping.observers.append(self._note_clip)
            for patch in self.patches:
                patch.switch(True)
        if patches:
            self.calls.push_mode()

    def add_patches(self, library: str, patches: Callable[[StepHooks], list[Patch]]) -> None:
        """Installs the patches for a framework such as DeepSpeed, once."""
        if self.patches and library not in self._libraries:
            self._libraries[library] = patches(self)
            for patch in self._libraries[library]:
                patch.switch(True)
                if not patch.is_found:
                    self.warn(f"this {library} lacks {patch.name}, so the recorder cannot see calls to it")

    def uninstall(self) -> None:
        self.calls.uninstall()
        self.logits = LogitHooks(self.calls)
        self.patches += chain(*self._libraries.values())
        self._libraries = {}
        backward_optimizers.cache_clear()
        clipping.observers.clear()
        switch_filter(False)
        while self.patches:
            self.patches.pop().switch(False)
        while self._handles:
            self._handles.pop().remove()

    def emit(self, event: events.Event) -> None:
        if not (self._mutes or private.is_capturing()):
            with self._lock, self.muted():
                self._deliver(event)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Reports no events and no calls within the block."""
        was_on = self.calls.pop_mode()
        self._mutes += 1
        try:
            yield
        finally:
            self._mutes -= 1
            if was_on:
                self.calls.push_mode()

    def _on_gradient(self) -> None:
        if self.calls.has_unread_gradients and not self._mutes:
            self.calls.has_unread_gradients = False
            self.emit(events.GradientsRead("script"))

    def on_reader(self, event: events.Event, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Sends `event`, and then runs a function that reads or changes the gradients."""
        with self.calls.paused() as was_on:
            if was_on:
                self.emit(event)
            return original(*args, **kwargs)

    def _on_conversion(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs `Module.to` unrecorded. It swaps DTensors, which fails if the tape has a weak reference to one."""
        with self.calls.paused():
            return original(*args, **kwargs)

    def _on_zero_grad(self, original: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.on_reader(events.GradientsRead("zero_grad", owner), original, owner, *args, **kwargs)

    def _on_clip(self, limit_name: str, original: Any, /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self._note_clip(weights, args[0] if args else kwargs.get(limit_name, 0), limit_name == "max_norm")
        with self.calls.paused() as was_on:
            self.calls.has_unread_gradients |= was_on  # the script may still read them itself
            return original(weights, *args, **kwargs)

    def _note_clip(self, weights: list[Tensor], limit: float, is_of_norm: bool) -> None:
        with self.calls.paused() as was_on:
            if was_on:
                self.emit(_CLIP)
                self.emit(events.Clipping(weights, limit, is_of_norm))

    def _on_scheduler(self, original: Any, context: Any) -> Any:
        """Notes a scheduler's creation or step. At both, torch enters this context to compute the learning rate."""
        if context.o.last_epoch <= 0 and context.o not in setup.schedulers:
            setup.schedulers.note(context.o)
        else:
            # DeepSpeed steps the scheduler at the end of its own step, so the update is over.
            if self._is_wrapped_update and len(self._updating) == 1:
                self._after_step()
            self.emit(events.SchedulerStepped(context.o))
        return original(context)

    def on_unscale(self, original: Any, scaler: Any, optimizer: Optimizer) -> Any:
        register_optimizer(optimizer)
        return self.on_reader(events.GradientsRead("unscale"), original, scaler, optimizer)

    def on_scale(self, original: Any, scaler: Any, outputs: Any) -> Any:
        self._scaler = scaler if scaler.is_enabled() else None
        return original(scaler, outputs)

    def _on_loading(self, original: Any, batches: Any) -> Any:
        with self.calls.paused() as was_on:
            batch = original(batches)
            if was_on:
                self.emit(events.BatchLoaded(batches, batch))
            return batch

    def _on_default_group(self, original: Any, group: Any) -> Any:
        if group is None:
            self.emit(events.ProcessGroupEnding())
        return original(group)

    def on_backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_thread()
        if self._mutes or private.is_capturing():
            with self.muted():
                return original(tensors, *args, **kwargs)
        while self._updating:  # left over from an update that raised
            self._leave_update()
        calls = self.calls
        with calls.paused() as was_on:
            is_reported = (was_on or calls.is_calling_backward) and not calls.is_transformed()
            calls.is_calling_backward = False
            self.emit(events.BackwardStarted(tensors))
            losses = losses_in(tensors)
            with self.muted():
                self._is_in_backward = True
                try:
                    if is_reported:
                        calls.listener.run_call(Kind.BACKWARD, original, original, (tensors, *args), kwargs)
                    else:
                        original(tensors, *args, **kwargs)
                finally:
                    self._is_in_backward = False
            self.emit(events.BackwardFinished(losses, self._scaler))
            if (stepped := backward_optimizers()).gradients:
                self._report_update(stepped)
        self.calls.has_unread_gradients = True
        if not is_reported:  # the mode is off, so no read of `.grad` would be seen
            self._on_gradient()
        return None

    def _report_update(self, stepped: BackwardOptimizers) -> None:
        try:
            self._start_update(stepped, stepped)
        finally:
            stepped.release()
        self.emit(events.UpdateFinished(stepped))

    def _check_thread(self) -> None:
        """Stops recording if a second thread trains. Reading a gradient that another thread clears would crash."""
        thread = threading.current_thread() if private.graph_task() == -1 else self.training_thread
        if thread is not self.training_thread:
            with self._lock, self.muted():
                if self.training_thread and self.training_thread.is_alive():
                    self._deliver(events.SecondThreadTrains())
                self.training_thread = thread

    def _on_scaler_step(self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        step = partial(original, scaler, optimizer, *args, **kwargs)
        if not scaler.is_enabled():
            return step()
        register_optimizer(optimizer)
        return self.as_update(partial(inner_optimizer, optimizer), step)

    def as_update(self, find: Callable[[], Optimizer | None], step: Callable[[], Any]) -> Any:
        """Reports a scaler's or a framework's step, which may run the optimizer or skip it, as one update."""
        optimizer = None
        with self.warn.on_errors():
            optimizer = None if self._mutes or self._updating else find()
        if optimizer is None:
            return step()
        self.emit(events.UpdateStarted(optimizer))
        self._updating.append((optimizer, self.calls.pop_mode()))
        self._is_wrapped_update = True
        try:
            return step()
        finally:
            self._is_wrapped_update = False
            self._after_step()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if self._is_in_backward:
            with self.warn.on_errors():
                backward_optimizers().before_step(optimizer)
        if self._mutes:
            return None
        if optimizer not in setup.optimizers:  # it was made before recording began
            setup.optimizers.note(optimizer, Site())
        outermost = self._updating[0][0] if self._updating else optimizer
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            self._start_update(outermost, optimizer)
        self._updating.append((optimizer, self.calls.pop_mode()))
        if not callable(closure):
            return None
        closure = self._reported(closure, outermost)
        return (
            (args, kwargs | {"closure": closure})
            if kwargs.get("closure")
            else ((args[0], closure, *args[2:]), kwargs)
        )

    def _start_update(self, optimizer: Optimizer, running: Optimizer) -> None:
        self.calls.has_unread_gradients = False
        self.emit(events.UpdateStarted(optimizer))
        self.emit(events.OptimizerRuns(optimizer, running))

    def _reported(self, closure: Any, optimizer: Optimizer) -> Any:
        """Wraps an optimizer's closure, which runs forward and backward. The update starts when it returns."""

        @wraps(closure, updated=())
        def reported(*args: Any, **kwargs: Any) -> Any:
            updating, self._updating = self._updating, []
            if any(was_on for _, was_on in updating):
                self.calls.push_mode()
            try:
                loss = closure(*args, **kwargs)
                self._start_update(optimizer, optimizer)
                return loss
            except BaseException:
                updating = []  # the update ends here
                raise
            finally:
                if updating:
                    self._updating = updating
                    self.calls.pop_mode()

        return reported

    def _leave_update(self) -> Optimizer:
        optimizer, was_on = self._updating.pop()
        if was_on:
            self.calls.push_mode()
        return optimizer

    def _after_step(self, *_: Any) -> None:
        if self._updating and not self._mutes:
            optimizer = self._leave_update()
            if not self._updating:
                self._scaler = None
                self.emit(events.UpdateFinished(optimizer))


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate, Lightning and DeepSpeed."""
    while hasattr(getattr(optimizer, "optimizer", None), "param_groups") and "param_groups" not in vars(
        optimizer
    ):
        optimizer = optimizer.optimizer
    return optimizer


def losses_in(roots: Any) -> list[Tensor]:
    """Copies of the scalar tensors among the roots of a backward pass."""
    roots = roots if isinstance(roots, list | tuple) else [roots]
    return [root.detach().clone() for root in roots if isinstance(root, Tensor) and root.numel() == 1]
