"""The tracer for a callable, in a notebook or a debugger."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradtool.errors import UsageError
from gradtool.recorder.hooks import private
from gradtool.recorder.hooks.tracing import scalers_seen
from gradtool.recorder.process import process_hooks
from gradtool.recorder.trace.trace import Trace
from gradtool.recorder.trace.tracer import Birth, Source
from gradtool.report.origin import Explanation, explanation_of


def explain(step: Callable[[], Any]) -> Explanation | None:
    """Calls `step()` once, and says where the NaN or Inf in its loss, gradients, weights or result was born.

    None if there is none. The step has its usual effects. If it raises for a NaN, that NaN is explained.
    """
    if not callable(step):
        raise UsageError(f"give a function that runs the step, not a {type(step).__name__}")
    if name := private.lacking.get(private.REPLAY):
        raise UsageError(f"this torch lacks {name}, which the tracer needs")
    trace = Trace()
    with ExitStack() as stack:
        stack.enter_context(process_hooks().muted())
        scalers = stack.enter_context(scalers_seen())
        stack.enter_context(
            register_optimizer_step_pre_hook(lambda *_: setattr(trace.context, "is_updating", True))
        )
        stack.enter_context(
            register_optimizer_step_post_hook(lambda *_: setattr(trace.context, "is_updating", False))
        )
        birth = _culprit(trace, step)
    if birth is None or (scalers and birth.phase == "backward" and birth.cause == "fp16_overflow"):
        return None
    origin = trace.origin_of(birth)
    return explanation_of(replace(origin, cause="epsilon") if _is_lost_epsilon(birth) else origin)


def _culprit(trace: Trace, step: Callable[[], Any]) -> Birth | None:
    try:
        with trace.running():
            result = step()
    except Exception:
        if birth := trace.in_loss or trace.in_gradients or trace.tracer.last_read:
            return birth
        raise
    if not trace.in_gradients:
        trace.note_result(result)
    weights = (trace.tracer.birth_of(leaf) for leaf in trace.tracer.leaves.values())
    updated = next((birth for birth in weights if birth and birth.source is Source.COMPUTED), None)
    is_bad_number = isinstance(result, float) and not math.isfinite(result)
    return (
        trace.in_loss or trace.in_gradients or updated or (trace.tracer.last_read if is_bad_number else None)
    )


def _is_lost_epsilon(birth: Birth) -> bool:
    is_half = any(operand.dtype == "float16" for operand in birth.operands)
    return birth.phase == "optimizer" and birth.place.op == "addcdiv" and is_half
