"""Numbers the steps as the user knows them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from weakref import WeakKeyDictionary

from torch.optim import Optimizer


class StepCount:
    """A framework's own number, if `given`. Else the updates from 0, or from where a loaded optimizer left off."""

    def __init__(self, first: int = 0, given: Callable[[], int] | None = None) -> None:
        self._own, self._given = first, given
        self._measured: int | None = None
        self._states: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._idle_updates = 0

    @property
    def is_given(self) -> bool:
        return self._given is not None

    @property
    def step(self) -> int:
        return self._given() if self._given else self._own

    @step.setter
    def step(self, step: int) -> None:
        self._own = step

    def advance(self) -> None:
        self._own += 1

    def has_moved(self) -> bool:
        """Whether a framework has gone on to another step since the last call."""
        earlier, self._measured = self._measured, self.step
        return self.is_given and earlier != self._measured

    def note_update(self, *, is_counted: bool) -> None:
        self._idle_updates += not is_counted

    def follow(self, optimizers: Iterable[Optimizer]) -> None:
        """Takes up the count of an optimizer whose state has been loaded, which makes that a new object."""
        for optimizer in () if self.is_given else optimizers:
            if self._states.get(optimizer) != id(optimizer.state):
                self._states[optimizer] = id(optimizer.state)
                if (count := _count_in(optimizer)) > self._idle_updates:
                    self._own = max(self._own, count)


def _count_in(optimizer: Optimizer) -> int:
    """torch's optimizers count for each weight; Apex's and others for each group."""
    with suppress(TypeError, ValueError, RuntimeError, AttributeError):
        return max(
            int(state.get("step", 0)) for state in (*optimizer.state.values(), *optimizer.param_groups)
        )
    return 0
