"""The recorder that a training loop calls by itself."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor, nn

from gradtool.recorder.curves import OnNorms
from gradtool.recorder.hooks import events
from gradtool.recorder.machine import RecordCalled
from gradtool.recorder.models import FoundModel
from gradtool.recorder.process import process_hooks
from gradtool.recorder.recording import Recording
from gradtool.recorder.settings import Settings
from gradtool.recorder.step_count import StepCount
from gradtool.recorder.warn_once import WarnOnce
from gradtool.training import live
from gradtool.training.eager import eager
from gradtool.training.saving import PathLike


class Recorder:
    """Appends each step's per-tensor figures to a journal in `folder`, and writes a full dump when it matters.

    Dumps are written every `every` steps, at the first nonfinite step, and when the joint norm is over
    `spike_factor` times its recent median. An alarm is then quiet for `cooldown` steps, and alarms keep three dumps.
    Beyond `budget_bytes` the oldest dumps go, but never the first of each kind of alarm.

    It announces a nonfinite loss, gradient or update, and saves the batch unless `save_batch` is false. Then
    `on_nonfinite` goes on ("warn"), skips that update ("skip"), or raises NonfiniteError ("stop").

    To find the line, it runs the step again. With `replay="auto"` that waits until the run is lost or the process
    ends, unless it is to skip or stop. "always" replays at once. With "never" or False, torch is not patched.

    It also announces a miswired step, a divergence and a stall. With `on_fault="stop"` it then raises
    TrainingFaultError.

    `on_norms(norms, step)` is given each step's norms by block, for a logger, on the rank that writes the journal.

    In a distributed run, every rank makes one and calls `record`. Under DDP, `per_rank` also journals each
    rank's own gradients before the all-reduce. A failed write warns, and never raises.
    """

    def __init__(
        self,
        model: nn.Module,
        folder: PathLike,
        every: int | None = None,
        *,
        cooldown: int = 20,
        spike_factor: float = 3.0,
        budget_bytes: float = 50e9,
        per_rank: bool = False,
        on_nonfinite: str = "warn",
        save_batch: bool = True,
        on_norms: OnNorms | None = None,
        replay: str | bool = "auto",
        on_fault: str = "warn",
    ) -> None:
        self._settings = Settings(
            folder,
            every,
            cooldown,
            spike_factor,
            budget_bytes,
            per_rank,
            on_nonfinite,
            save_batch,
            on_norms,
            replay,
            on_fault,
        )
        self._model, self._warn = FoundModel(model, [model]), WarnOnce()
        self._last_step = -math.inf
        self._recording: Recording | None = None
        self._open()  # a model that cannot be recorded is refused now, and not in the loop

    def _open(self) -> Recording:
        with process_hooks().steps.calls.paused():
            recording = self._new_recording()
        process_hooks().subscribe(self, self._warn, patches=self._settings.replay != "never")
        return recording

    def _new_recording(self) -> Recording:
        self._recording = Recording(self._model, self._settings, self._warn, StepCount())
        return self._recording

    def __enter__(self) -> Recorder:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._close(next(iter(exception[1:]), None))

    def __del__(self) -> None:
        if vars(self).get("_recording"):  # its last line may still be waiting for another rank's loss
            with process_hooks().steps.calls.paused():
                self.handle(events.TrainingEnded())

    def close(self) -> None:
        """Removes the hooks, and writes any line that was waiting for another rank's loss."""
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        try:
            with process_hooks().muted():
                self.handle(events.TrainingEnded(error))
        finally:
            process_hooks().unsubscribe(self)

    def handle(self, event: events.Event) -> None:
        """For the hooks."""
        if self._recording and isinstance(event, events.TrainingEnded):
            recording, self._recording = self._recording, None
            recording.close(event)
        elif self._recording:
            self._recording.handle(event)

    @eager
    def record(
        self, step: int, loss: float | Tensor | None = None, scaler: Any = None, *, lr: float | None = None
    ) -> None:
        """Call it after backward, and before any clipping. `scaler` is a GradScaler, or the scale as a number."""
        recording, hooks = self._recording or self._open(), process_hooks()
        with hooks.muted():
            event = RecordCalled(int(step), _number(loss), _number(lr), scaler)
            if event.step < self._last_step:
                self._warn("the step went back, which reads as a resume; count steps over all epochs")
            self._last_step = event.step
            with self._warn.on_errors():
                if not recording.machine.stack.refresh():
                    recording.close(events.TrainingEnded())
                    recording = self._new_recording()
                recording.handle(event)
            if not recording.machine.optimizers:  # so no update may end the step
                hooks.tape.close()


def _number(value: Any) -> float | None:
    """Of any numeric type; the mean, if there are several."""
    if value is None:
        return None
    values = live.whole(value.detach()) if isinstance(value, Tensor) else value
    return float(values.mean() if math.prod(getattr(values, "shape", ())) > 1 else values)
