"""Numbers the steps as the user knows them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from weakref import WeakKeyDictionary

from torch.optim import Optimizer


class StepCount:
    """A framework's own number, if `given`. Else the updates from 0, or from where a resumed run left off.

    That is the journal's step that left these weights, or else the count in the optimizer's loaded state. The first is
    better: SGD has no count, and Adam's misses the steps that a scaler skipped.
    """

    def __init__(self, first: int = 0, given: Callable[[], int] | None = None) -> None:
        self._own, self._given = first, given
        self.is_fresh = first == 0  # else it goes on from an earlier recording of this process
        self._measured: int | None = None
        self._states: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._idle_updates = 0
        self._fingerprint: Callable[[], Callable[[], str]] | None = None
        self._step_after: Callable[[str], int | None] | None = None
        self._weights: str | None = None  # the latest fingerprint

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
        self._own, self._step_after = self._own + 1, None

    def has_moved(self) -> bool:
        """Whether a framework has gone on to another step since the last call."""
        earlier, self._measured = self._measured, self.step
        return self.is_given and earlier != self._measured

    def note_update(self, *, is_counted: bool) -> None:
        self._idle_updates += not is_counted
        if is_counted:
            self._step_after = None

    def resume_with(
        self, fingerprint: Callable[[], Callable[[], str]], step_after: Callable[[str], int | None]
    ) -> None:
        self._fingerprint, self._step_after = fingerprint, None if self._own else step_after

    def new_weights(self) -> Callable[[], str | None] | None:
        """Reads the fingerprint that the weights have now, which is None if it is the one that was read last."""
        return partial(self._if_new, self._fingerprint()) if self._fingerprint else None

    def _if_new(self, fingerprint: Callable[[], str]) -> str | None:
        earlier, self._weights = self._weights, fingerprint()
        return None if self._weights == earlier else self._weights

    def look_up_weights(self) -> None:
        """At each backward pass before the first update, since a dry run may come before a checkpoint is loaded."""
        step_after = self._step_after
        if step_after and (read := self.new_weights()) and (weights := read()) and not self.is_given:
            self._own = step_after(weights) or self._own

    def follow(self, optimizers: Iterable[Optimizer], updates_of: Callable[[Optimizer], int]) -> None:
        """Takes up the count of an optimizer whose state has been loaded, which makes that a new object."""
        for optimizer in () if self.is_given else optimizers:
            if self._states.get(optimizer) != id(optimizer.state):
                self._states[optimizer] = id(optimizer.state)
                if (count := updates_of(optimizer)) > self._idle_updates:
                    self._own = max(self._own, count)
