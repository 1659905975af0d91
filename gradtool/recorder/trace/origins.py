"""Finds the origin of a step's NaN: by a replay, or else by looking at its batch and its weights."""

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
from gradtool.recorder.trace.operands import flaws_of, operand_of
from gradtool.recorder.trace.replay import Replay
from gradtool.recorder.trace.sandbox import Obstacle, Sandbox
from gradtool.recorder.trace.taped_step import TapedStep, may_be_received
from gradtool.recorder.trace.trace import Trace
from gradtool.recorder.trace.tracer import Source
from gradtool.runs.incidents import Origin
from gradtool.storage.urls import hide_secrets
from gradtool.training.gradients import named_parameters
from gradtool.training.modules import named_buffers

_SAME_LOSS = 0.02  # a compiled or nondeterministic kernel in bf16 stays within this
_ERROR_LENGTH = 200

Limit = Callable[[Callable[[], object]], AbstractContextManager[Any]]


def replayed_origin(step: TapedStep, limit: Limit) -> Origin:
    """It runs the user's code again. `limit` is entered with a function that tells the replay's progress."""
    has_bad_loss = step.losses is None or any(map(flaws_of, step.losses))
    replay = Replay(step)
    try:
        with limit(
            lambda: (
                replay,
                replay.tracer.operations,
                step.team and step.team.is_waiting and time.monotonic(),
            )
        ):
            origin = replay.run()
            if origin is None and replay.tracer.has_unwritten_memory:
                origin = (replay := Replay(step, math.nan)).run()
    except Obstacle as obstacle:
        return inspected_origin(step, obstacle.args[0])
    except (Exception, Stalled, SystemExit) as error:
        text = hide_secrets(f"{type(error).__name__}: {error}")  # it goes into the journal and the page
        words = None if replay.gap else shorten(text, _ERROR_LENGTH)
        return replace(inspected_origin(step, replay.gap or "raised"), error=words)
    finally:
        if step.team:
            step.team.leave()
    if origin and (has_bad_loss or not step.losses or not replay.in_loss):
        return origin
    doubt = replay.gap or ("later_weights" if step.has_later_weights else replay.sandbox.doubt)
    symptom = _symptom(step)
    if not origin and any(call.kind in (Kind.COMPILED, Kind.COMPILED_MODULE) for call in step.calls):
        return replace(symptom, reproduced=None if doubt else False, obstacle=doubt or "eager")
    if origin or not _are_alike(step.losses or [], replay.losses):
        return replace(symptom, obstacle=doubt or "differs")
    doubt = doubt or ("read" if step.was_edited and not has_bad_loss else None)
    return replace(symptom, reproduced=None if doubt else False, obstacle=doubt)


def _are_alike(losses: Sequence[Tensor], again: Sequence[Tensor]) -> bool:
    pairs = zip(map(float, reversed(losses)), map(float, reversed(again)), strict=False)
    return all(
        not math.isfinite(one) or math.isclose(one, other, rel_tol=_SAME_LOSS, abs_tol=1e-6)
        for one, other in pairs
    )


def _symptom(step: TapedStep) -> Origin:
    if step.losses is None:
        return Origin(phase="forward")
    flaws = next(filter(None, map(flaws_of, step.losses)), None)
    return Origin(phase="forward", value=flaws.value) if flaws else Origin(phase="backward")


def inspected_origin(step: TapedStep, obstacle: str, harmless: Collection[str] = ()) -> Origin:
    """Names a weight, an input or a buffer that may have spoiled the loss. It runs nothing.

    `harmless` are the buffers that were nonfinite during sound steps.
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
    # The forward pass itself spoils running statistics.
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
            flaws = flaws_of(values)
            if flaws.nan or flaws.posinf:  # -inf may be a mask's
                return replace(
                    symptom,
                    phase=phase,
                    name=name,
                    cause=cause,
                    value=flaws.value,
                    inputs=(operand_of(values),),
                )
    return symptom


def origin_within_update(
    optimizer: Optimizer, group: dict[str, Any], weight: Tensor, gradient: Tensor, site: Site
) -> Origin | None:
    """Runs a copy of the optimizer on that gradient, and on a finite stand-in for the weight that it spoiled."""
    trace = Trace()
    trace.context.is_updating, trace.context.site = True, site
    sandbox = Sandbox(trace.tracer.has_made, {})
    trace.context.before_op = sandbox.before_op
    with suppress(Exception), sandbox.entered(None):
        stand_in = torch.nn.Parameter(weight.detach().nan_to_num(0.5, 0.5, 0.5))
        stand_in.grad = gradient.clone()
        twin = object.__new__(type(optimizer))
        # A scheduler has put a `step` there that is bound to the real one.
        vars(twin).update(
            {
                name: copy.copy(value) if isinstance(value, dict | list) else value
                for name, value in vars(optimizer).items()
                if name != "step"
            }
        )
        twin.param_groups, twin.state = [group | {"params": [stand_in]}], defaultdict(dict)
        sandbox.variables.add(type(optimizer))
        with trace.running():
            twin.step()
        if (birth := trace.tracer.birth_of(stand_in)) and birth.source is Source.COMPUTED:
            return trace.origin_of(birth)
    return None
