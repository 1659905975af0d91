"""Keeps the nonfinite steps that a script has survived, and replays them after it has ended."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from torch.nn.modules.module import register_module_parameter_registration_hook

from gradtool.recorder.hooks.exits import stall_limit
from gradtool.recorder.trace.origins import Limit
from gradtool.recorder.trace.silence import writes_discarded
from gradtool.recorder.trace.taped_step import TapedStep, nbytes_of

MOST_BYTES = 256 << 20  # for copies of weights on the host, and for a model that is kept alive
_MAX_STEPS = 3
_STALL_SECONDS = 2.0

_held: dict[TapedStep, Callable[[Limit], object]] = {}
_large_steps: list[TapedStep] = []


def hold(step: TapedStep, replay: Callable[[Limit], object], *, is_last: bool = False) -> bool:
    """Queues a step for a replay at exit. Returns False if the queue is full.

    `is_last` says that the script is already ending, so the limits on memory do not apply.
    """
    if len(_held) >= _MAX_STEPS and not is_last:
        return False
    if sum(other.copied_bytes for other in (step, *_held)) > MOST_BYTES and not is_last:
        step.drop_copies()
    if nbytes_of(step.tensors()) > MOST_BYTES:
        _large_steps.append(step)
        _watch_new_models()
    step.has_later_weights = not (step.copies or is_last)
    _held[step] = replay
    return True


def is_held(step: TapedStep) -> bool:
    return step in _held


def release(step: TapedStep) -> None:
    _held.pop(step, None)
    _large_steps[:] = [other for other in _large_steps if other is not step]


@cache
def _watch_new_models() -> None:
    """Releases large steps when the script builds another model, which may need the old model's memory."""

    def on_parameter(*_: object) -> None:
        while _large_steps:
            release(_large_steps[0])

    register_module_parameter_registration_hook(on_parameter)


def run() -> None:
    while _held:
        _held.pop(next(iter(_held)))(_after_the_script)


@contextmanager
def _after_the_script(progress: Callable[[], object]) -> Iterator[None]:
    with writes_discarded(), stall_limit(_STALL_SECONDS, progress):
        yield


def take_all() -> list[object]:
    """Removes and returns all queued steps. A forked child must keep them, since freeing them runs finalizers."""
    steps: list[object] = list(_held.items())
    _held.clear()
    return steps


atexit.register(run)
