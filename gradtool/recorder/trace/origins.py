"""Finds the origin of a step's NaN: by a replay, or else by inspecting its batch and weights."""

from __future__ import annotations

import copy
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradtool.recorder.hooks.calls import Kind
from gradtool.recorder.hooks.exits import Stalled
from gradtool.recorder.hooks.frames import Site
from gradtool.recorder.trace.operands import count_nonfinite, operand_of
from gradtool.recorder.trace.replay import Replay
from gradtool.recorder.trace.sandbox import Obstacle, Sandbox
from gradtool.recorder.trace.taped_step import TapedStep, may_be_received
from gradtool.recorder.trace.trace import Trace
from gradtool.recorder.trace.tracer import SourceKind
from gradtool.runs.incidents import Origin
from gradtool.storage.urls import hide_secrets
from gradtool.training.gradients import named_parameters
from gradtool.training.modules import named_buffers

_LOSS_TOLERANCE = 0.02  # a compiled or nondeterministic kernel in bf16 stays within this
_ERROR_LENGTH = 200

Limit = Callable[[Callable[[], object]], AbstractContextManager[Any]]


def replayed_origin(step: TapedStep, limit: Limit) -> Origin:
    """Replays the step, which runs the user's code again.

    `limit` gives a context manager that may end a stalled replay. It is passed a function whose result changes as
    long as the replay makes progress.
    """
    has_bad_loss = step.losses is None or any(map(count_nonfinite, step.losses))
    replay = Replay(step)

    def progress() -> object:
        return (
            replay,
            replay.tracer.operations,
            step.rank_group and step.rank_group.is_waiting and time.monotonic(),
        )

    try:
        with limit(progress):
            origin = replay.run()
            if origin is None and replay.tracer.has_unwritten_memory:
                origin = (replay := Replay(step, math.nan)).run()
    except Obstacle as obstacle:
        return inspected_origin(step, obstacle.args[0])
    except (Exception, Stalled, SystemExit) as error:
        text = hide_secrets(f"{type(error).__name__}: {error}")  # it goes into the journal and the page
        message = None if replay.gap else shorten(text, _ERROR_LENGTH)
        return replace(inspected_origin(step, replay.gap or "raised"), error=message)
    finally:
        if step.rank_group:
            step.rank_group.leave()
    if origin and (has_bad_loss or not step.losses or not replay.loss_source):
        return origin
    caveat = replay.gap or ("later_weights" if step.has_later_weights else replay.sandbox.caveat)
    symptom = _symptom(step)
    if not origin and any(call.kind in (Kind.COMPILED, Kind.COMPILED_MODULE) for call in step.calls):
        return replace(symptom, reproduced=None if caveat else False, obstacle=caveat or "eager")
    if origin or not _losses_match(step.losses or [], replay.losses):
        return replace(symptom, obstacle=caveat or "differs")
    caveat = caveat or ("read" if step.was_edited and not has_bad_loss else None)
    return replace(symptom, reproduced=None if caveat else False, obstacle=caveat)


def _losses_match(losses: Sequence[Tensor], replayed: Sequence[Tensor]) -> bool:
    pairs = zip(map(float, reversed(losses)), map(float, reversed(replayed)), strict=False)
    return all(
        not math.isfinite(real) or math.isclose(real, again, rel_tol=_LOSS_TOLERANCE, abs_tol=1e-6)
        for real, again in pairs
    )


def _symptom(step: TapedStep) -> Origin:
    """An Origin with only the phase: backward if the losses are finite, and otherwise forward."""
    if step.losses is None:
        return Origin(phase="forward")
    counts = next(filter(None, map(count_nonfinite, step.losses)), None)
    return Origin(phase="forward", value=counts.value) if counts else Origin(phase="backward")


def inspected_origin(step: TapedStep, obstacle: str, harmless: Collection[str] = ()) -> Origin:
    """Looks for a NaN or Inf in the weights, inputs and buffers, without running any of the user's code.

    `harmless` names the buffers that were also nonfinite during finite steps.
    """
    symptom = replace(_symptom(step), obstacle=obstacle)
    if symptom.phase != "forward":
        return symptom
    weights = [pair for model in step.models for pair in named_parameters(model).items()]
    inputs = [
        (name, tensor)
        for name, call, tensor in step.inputs()
        if call.is_training is not None and not may_be_received(call, tensor)
    ]
    # A NaN in running statistics is an effect of the forward pass, not a cause.
    buffers = [
        (name, buffer)
        for model in step.models
        for name, buffer in named_buffers(model).items()
        if name not in harmless and ".running_" not in f".{name}"
    ]
    if step.has_later_weights:
        weights = buffers = []
    for phase, cause, named in (
        ("weights", None, weights),
        ("input", None, inputs),
        ("weights", "unfilled_buffer", buffers),
    ):
        for name, tensor in named:
            values = step.copies.get(id(tensor), (None, tensor))[1] if phase == "weights" else tensor
            counts = count_nonfinite(values)
            if counts.nan or counts.posinf:  # -inf may be a mask's
                found = replace(symptom, phase=phase, name=name, cause=cause)
                return replace(found, value=counts.value, inputs=(operand_of(values),))
    return symptom


def origin_within_update(
    optimizer: Optimizer, group: dict[str, Any], weight: Tensor, gradient: Tensor, site: Site
) -> Origin | None:
    """Traces a copy of the optimizer on this gradient, with a finite stand-in for the weight that became NaN."""
    trace = Trace()
    trace.context.is_updating, trace.context.site = True, site
    sandbox = Sandbox(trace.tracer.is_new, {})
    trace.context.before_op = sandbox.before_op
    with suppress(Exception), sandbox.entered(None):
        stand_in = torch.nn.Parameter(weight.detach().nan_to_num(0.5, 0.5, 0.5))
        stand_in.grad = gradient.clone()
        twin = object.__new__(type(optimizer))
        for name, value in vars(optimizer).items():
            if name != "step":  # a scheduler puts one there that is bound to the real optimizer
                vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list) else value
        twin.param_groups, twin.state = [group | {"params": [stand_in]}], defaultdict(dict)
        sandbox.variables.add(type(optimizer))
        with trace.running():
            twin.step()
        if (source := trace.tracer.source_of(stand_in)) and source.kind is SourceKind.COMPUTED:
            return trace.origin_of(source)
    return None
