"""`gradtool.explain`: traces one call of a function, for a notebook or a debugger."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradtool.errors import UsageError
from gradtool.recorder.hooks import private
from gradtool.recorder.hooks.tracing import scalers_seen
from gradtool.recorder.process import process_hooks
from gradtool.recorder.trace.trace import Trace
from gradtool.recorder.trace.tracer import NanSource, SourceKind
from gradtool.report.origin import Explanation, explanation_of


def explain(step: Callable[[], Any]) -> Explanation | None:
    """Calls `step()` once, and returns the origin of the NaN or Inf in its loss, gradients, weights or result.

    Returns None if all are finite. The step has its usual effects. If it raises because of a NaN, that NaN is
    explained.
    """
    if not callable(step):
        raise UsageError(f"explain needs a function that runs the step, not a {type(step).__name__}")
    if name := private.lacking.get(private.REPLAY):
        raise UsageError(f"explain needs {name}, which this version of torch lacks")
    trace = Trace()

    def set_updating(is_updating: bool, *_: object) -> None:
        trace.context.is_updating = is_updating

    with (
        process_hooks().muted(),
        scalers_seen() as scalers,
        register_optimizer_step_pre_hook(partial(set_updating, True)),
        register_optimizer_step_post_hook(partial(set_updating, False)),
    ):
        source = _traced_source(trace, step)
    if source is None or (scalers and source.phase == "backward" and source.cause == "fp16_overflow"):
        return None
    origin = trace.origin_of(source)
    return explanation_of(replace(origin, cause="epsilon") if _is_lost_epsilon(source) else origin)


def _traced_source(trace: Trace, step: Callable[[], Any]) -> NanSource | None:
    try:
        with trace.running():
            result = step()
    except Exception:
        if source := trace.loss_source or trace.gradient_source or trace.tracer.last_checked:
            return source
        raise
    if not trace.gradient_source:
        trace.note_result(result)
    weights = (trace.tracer.source_of(leaf) for leaf in trace.tracer.leaves.values())
    updated = next((source for source in weights if source and source.kind is SourceKind.COMPUTED), None)
    checked = trace.tracer.last_checked if isinstance(result, float) and not math.isfinite(result) else None
    return trace.loss_source or trace.gradient_source or updated or checked


def _is_lost_epsilon(source: NanSource) -> bool:
    """Whether Adam divided by 0 because its epsilon rounds to 0 in fp16."""
    is_half = any(operand.dtype == "float16" for operand in source.operands)
    return source.phase == "optimizer" and source.location.op == "addcdiv" and is_half
