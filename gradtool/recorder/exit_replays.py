"""Holds the steps that a script has survived, and replays them once it has ended."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from torch.nn.modules.module import register_module_parameter_registration_hook

from gradtool.recorder.hooks.exits import stall_limit
from gradtool.recorder.trace.origins import Limit
from gradtool.recorder.trace.silence import descriptors_silenced
from gradtool.recorder.trace.taped_step import TapedStep, nbytes_of

MOST_BYTES = 256 << 20  # of host memory for copies of weights, and of a model that is kept alive for a replay
_MOST_STEPS = 3
_STALL_SECONDS = 2.0

_held: dict[TapedStep, Callable[[Limit], object]] = {}
_large: list[TapedStep] = []


def hold(step: TapedStep, replay: Callable[[Limit], object], *, is_last: bool = False) -> bool:
    """False if there is no place for it. `is_last` says that the script is ending, so nothing is kept for long."""
    if len(_held) >= _MOST_STEPS and not is_last:
        return False
    if sum(one.copied_bytes for one in (step, *_held)) > MOST_BYTES and not is_last:
        step.drop_copies()
    if nbytes_of(step.tensors()) > MOST_BYTES:
        _large.append(step)
        _watch_new_models()
    step.has_later_weights = not (step.copies or is_last)
    _held[step] = replay
    return True


def is_held(step: TapedStep) -> bool:
    return step in _held


def release(step: TapedStep) -> None:
    _held.pop(step, None)
    _large[:] = [one for one in _large if one is not step]


@cache
def _watch_new_models() -> None:
    """A script that builds another model may have counted on the memory of the last one."""

    def on_parameter(*_: object) -> None:
        while _large:
            release(_large[0])

    register_module_parameter_registration_hook(on_parameter)


def run() -> None:
    while _held:
        _held.pop(next(iter(_held)))(_after_the_script)


@contextmanager
def _after_the_script(progress: Callable[[], object]) -> Iterator[None]:
    with stall_limit(_STALL_SECONDS, progress), descriptors_silenced():
        yield


def take_all() -> list[object]:
    """For a forked child, which must neither replay its parent's steps nor free them."""
    steps: list[object] = list(_held.items())
    _held.clear()
    return steps


atexit.register(run)
