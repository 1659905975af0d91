"""Collects a run's hyperparameters, versions and command line, for `gradtool compare`."""

from __future__ import annotations

import math
import platform
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradtool.recorder import events
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.hooks import events as hooks
from gradtool.recorder.hooks import setup
from gradtool.recorder.hooks.steps import inner_optimizer
from gradtool.recorder.process import process_hooks
from gradtool.recorder.trace.calls import last_pass
from gradtool.runs.settings import Setting, command_line_settings, flat_settings

_LIBRARIES = (
    "torch",
    "transformers",
    "lightning",
    "pytorch_lightning",
    "accelerate",
    "deepspeed",
    "peft",
    "trl",
)
_CUDNN_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)


class SettingsListener:
    """Attaches the settings to the first step's measurement, and again once a `Recorder` knows the optimizer."""

    def __init__(self, model: AuditedModel, arguments: Callable[[], Mapping[str, Any]]) -> None:
        """`arguments` returns the Trainer's arguments or Lightning's hyperparameters."""
        self._model, self._arguments = model, arguments
        self._dtypes: set[torch.dtype] = set()  # those that the forward pass computes in
        self._clip: float | None = None
        self._is_noted = self._is_complete = False

    def handle(self, event: hooks.Event) -> None:
        if self._is_complete:
            return
        match event:
            case events.Observed(hooks.BackwardFinished()):
                process = process_hooks()
                self._dtypes.update(call.dtype for call in process.outputs.calls)
                for call in last_pass(process.tape.segment.calls):
                    self._dtypes.update(call.state.autocast.values())
            case events.Observed(hooks.Clipping(_, limit)):
                # A second clip may only measure the norm.
                self._clip = min(float(limit), self._clip or math.inf)
            case events.Committed(measurement) if self._model.optimizers or not self._is_noted:
                self._is_noted, self._is_complete = True, bool(self._model.optimizers)
                measurement.settings = self._settings(measurement)

    def _settings(self, measurement: events.Measurement) -> dict[str, Setting]:
        model, stack = self._model, self._model.stack
        weights = [weight for weight in stack.weights.values() if weight.is_floating_point()]
        dtypes, devices = {weight.dtype for weight in weights}, {weight.device.type for weight in weights}
        schedulers = (
            scheduler
            for scheduler in setup.schedulers
            if inner_optimizer(scheduler.optimizer) in model.optimizers
        )
        found = {
            **dict(_optimizer_settings(model.optimizers)),
            "scheduler": _listed(type(scheduler).__name__ for scheduler in schedulers),
            "clip": self._clip,
            "accumulation": model.passes or None,
            "ranks": stack.rank_group.world,
            "dtype": _listed(_name_of(weight.dtype) for weight in weights if weight.requires_grad),
            "frozen_dtype": _listed(_name_of(weight.dtype) for weight in weights if not weight.requires_grad),
            "compute_dtype": _name_of(
                max(dtypes | self._dtypes, key=lambda dtype: torch.finfo(dtype).eps, default="")
            ),
            "tf32": _uses_tf32(module for _, module in stack.modules) if "cuda" in devices else None,
            "loss_scale": measurement.scaler_scale,
            "device": _listed(devices),
            "threads": torch.get_num_threads(),
            "seed": torch.initial_seed(),
            "version.python": platform.python_version(),
            **{
                f"version.{name}": str(sys.modules[name].__version__)
                for name in _LIBRARIES
                if _has_version(name)
            },
        }
        known = {name: value for name, value in found.items() if value is not None}
        return flat_settings(known) | command_line_settings(sys.argv) | flat_settings(self._arguments())


def _optimizer_settings(optimizers: Iterable[Optimizer]) -> Iterator[tuple[str, Any]]:
    """The optimizers' classes and hyperparameters, with a list where the parameter groups differ."""
    ordered = sorted(
        optimizers, key=lambda optimizer: (type(optimizer).__name__, len(optimizer.param_groups[0]["params"]))
    )
    groups = [group for optimizer in ordered for group in optimizer.param_groups]
    yield "optimizer", _listed(type(optimizer).__name__ for optimizer in ordered)
    for key in dict.fromkeys(key for optimizer in ordered for key in getattr(optimizer, "defaults", ())):
        values = [group.get(f"initial_{key}", group[key]) for group in groups if key in group]
        values = [value.tolist() if isinstance(value, torch.Tensor) else value for value in values]
        distinct = list({repr(value): value for value in values}.values())
        yield f"optimizer.{key}", distinct[0] if len(distinct) == 1 else distinct


def _uses_tf32(modules: Iterable[nn.Module]) -> bool:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    is_on = [matmul.allow_tf32, cudnn.allow_tf32] if torch.__version__ < "2.9" else []
    is_on = is_on or [backend.fp32_precision == "tf32" for backend in (matmul, cudnn.conv)]  # type: ignore[attr-defined]
    return is_on[0] or (is_on[1] and any(isinstance(module, _CUDNN_LAYERS) for module in modules))


def _has_version(library: str) -> bool:
    return hasattr(sys.modules.get(library), "__version__")


def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _listed(names: Iterable[str]) -> str | None:
    return ", ".join(sorted(set(names))) or None
