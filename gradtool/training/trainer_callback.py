"""The recorder as a callback for the Hugging Face Trainer.

The Trainer clips, or with max_grad_norm=0 multiplies by a factor all the same, before its first callback after
backward (`on_pre_optimizer_step`). One NaN is everywhere by then. So this records from inside autograd, at the
very end of each step's last backward pass.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from accelerate.state import GradientState
from torch import Tensor
from transformers import TrainerCallback

from gradtool.training.gradients import carried_scale
from gradtool.training.recorder import Recorder
from gradtool.training.saving import PathLike


class TrainerRecorder(TrainerCallback):
    """Takes the Recorder's arguments, less the model. Steps count from 1, as in trainer_state.json."""

    def __init__(self, folder: PathLike, every: int | None = None, **options: Any) -> None:
        self._new_recorder = partial(Recorder, folder=folder, every=every, **options)
        self._recorder: Recorder | None = None
        self._step: int | None = None  # while one is waiting to be recorded
        self._loss_terms: list[Tensor] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._close()
        self._recorder = self._new_recorder(model=parts["model"])
        self._hook = parts["model"].register_forward_hook(torch.compiler.disable(self._watch_outputs))

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._step, self._optimizer, self._loss_terms = state.global_step + 1, parts["optimizer"], []

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._close()

    def _close(self) -> None:
        if self._recorder:
            self._recorder.close()
            self._hook.remove()
            self._recorder = None

    def _watch_outputs(self, model: Any, inputs: Any, output: Any) -> None:
        """The outputs' hooks run in the outermost backward pass; under checkpointing, a parameter's may not."""
        loss: Any
        if isinstance(output, Mapping):
            loss, members = output.get("loss"), list(output.values())
        else:
            members = list(output) if isinstance(output, tuple | list) else [output]
            loss = members[0]
        for member in members:
            if isinstance(member, Tensor) and member.requires_grad:
                value = member.detach().clone() if member.numel() == 1 and member is loss else None
                member.register_hook(partial(self._on_backward, value))

    def _on_backward(self, loss: Tensor | None, gradient: Tensor) -> None:
        if loss is not None:
            # The loss's own gradient is its weight in the step: accumulation and loss scale together.
            self._loss_terms.append((loss.double() * gradient).sum())
        if GradientState().sync_gradients:
            # Queued twice over, so as to come after the callbacks with which DDP and FSDP finish reducing.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(self._record))

    def _record(self) -> None:
        if self._recorder is None or self._step is None:
            return
        step, self._step = self._step, None
        scale = carried_scale(getattr(self._optimizer, "scaler", None))
        loss = sum(map(float, self._loss_terms)) / (scale or 1) if self._loss_terms else None
        self._recorder.record(step, loss, scale, lr=self._optimizer.param_groups[0].get("lr"))
