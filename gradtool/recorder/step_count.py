"""Numbers the steps as the user's own log does."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from weakref import WeakKeyDictionary

from torch.optim import Optimizer


class StepCount:
    """The current step: the framework's own number, or else a count of updates from 0 or from where a run resumes.

    A resumed run continues after the journal's step that produced its weights, or else from the count in the
    optimizer's loaded state. The journal is preferred: SGD has no count, and Adam's misses skipped steps.
    """

    def __init__(self, first: int = 0, given: Callable[[], int] | None = None) -> None:
        self._step, self._given = first, given
        self.is_fresh = first == 0  # false if it continues an earlier recording of this process
        self._last_seen: int | None = None
        self._state_ids: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._uncounted_updates = 0
        self._fingerprint: Callable[[], Callable[[], str]] | None = None
        self._step_after: Callable[[str], int | None] | None = None
        self._weights: str | None = None  # the latest fingerprint

    @property
    def is_given(self) -> bool:
        return self._given is not None

    @property
    def step(self) -> int:
        return self._given() if self._given else self._step

    @step.setter
    def step(self, step: int) -> None:
        self._step = step

    def advance(self) -> None:
        self._step, self._step_after = self._step + 1, None

    def has_moved(self) -> bool:
        """Whether a framework has gone on to another step since the last call."""
        earlier, self._last_seen = self._last_seen, self.step
        return self.is_given and earlier != self._last_seen

    def note_update(self, *, is_counted: bool) -> None:
        """Notes an optimizer's update. One that is no step, such as a checkpoint loader's, is not counted."""
        self._uncounted_updates += not is_counted
        if is_counted:
            self._step_after = None

    def resume_with(
        self, fingerprint: Callable[[], Callable[[], str]], step_after: Callable[[str], int | None]
    ) -> None:
        """Sets the functions that fingerprint the weights, and that look up a fingerprint in the journal."""
        self._fingerprint, self._step_after = fingerprint, None if self._step else step_after

    def new_weights(self) -> Callable[[], str | None] | None:
        """Starts fingerprinting the weights. The returned function gives None if they are the same as last time."""
        return partial(self._if_new, self._fingerprint()) if self._fingerprint else None

    def _if_new(self, fingerprint: Callable[[], str]) -> str | None:
        earlier, self._weights = self._weights, fingerprint()
        return None if self._weights == earlier else self._weights

    def look_up_weights(self) -> None:
        """Resumes from the journal's step with these weights.

        It is called at each backward pass until the first update, since a dry run may precede the checkpoint's
        loading.
        """
        step_after = self._step_after
        if step_after and (read := self.new_weights()) and (weights := read()) and not self.is_given:
            self._step = step_after(weights) or self._step

    def follow(self, optimizers: Iterable[Optimizer], updates_of: Callable[[Optimizer], int]) -> None:
        """Adopts the step count of an optimizer whose state was loaded, which replaces its `state` object."""
        for optimizer in () if self.is_given else optimizers:
            if self._state_ids.get(optimizer) != id(optimizer.state):
                self._state_ids[optimizer] = id(optimizer.state)
                if (count := updates_of(optimizer)) > self._uncounted_updates:
                    self._step = max(self._step, count)
