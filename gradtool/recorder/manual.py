"""The public Recorder, which a training loop calls at each step."""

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
    """Appends each step's gradient statistics to a journal in `folder`, and explains NaNs, spikes and faults.

    In a distributed run, every rank makes a Recorder on the same folder and calls `record`. A failed write gives a
    warning, and never raises.

    Args:
        model: The model as it is trained, with any DDP or FSDP wrapper.
        folder: Where the journal, the gradient dumps and the batches go.
        every: Also dump the full gradients every so many steps. Spikes and nonfinite steps are dumped anyway; three
            such dumps are kept.
        cooldown: The steps after a spike's or a NaN's dump in which no other of that kind is written.
        spike_factor: A gradient norm over this multiple of its recent median is a spike.
        budget_bytes: The disk space for dumps and batches. The oldest dumps are deleted to stay within it, but never
            that of the first spike, overflow or NaN.
        per_rank: Under DDP, also journal each rank's gradients before the all-reduce.
        on_nonfinite: At a NaN or Inf, "warn" goes on, "skip" skips the update, and "stop" raises NonfiniteError.
        save_batch: Whether to save the batch of a spike or a nonfinite step.
        on_norms: Called as `on_norms(norms, step)` with each step's norms by block, on the rank that writes the
            journal.
        replay: When to run a nonfinite step again, to find the line that made the NaN. "auto" waits until the run is
            lost or the process ends, unless the step is to be skipped or to stop the run. "always" replays at once.
            With "never" or False, torch is not patched.
        on_fault: At a miswired step, a divergence or a stall, "warn" goes on, and "stop" raises TrainingFaultError.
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
        self._open()  # raises now, and not in the loop, if the model cannot be recorded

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
        """Receives the hooks' events. Not for users."""
        if self._recording and isinstance(event, events.TrainingEnded):
            recording, self._recording = self._recording, None
            recording.close(event)
        elif self._recording:
            self._recording.handle(event)

    @eager
    def record(
        self, step: int, loss: float | Tensor | None = None, scaler: Any = None, *, lr: float | None = None
    ) -> None:
        """Records a step. Call it after backward and before clipping. `scaler` is a GradScaler or the loss scale."""
        recording, hooks = self._recording or self._open(), process_hooks()
        with hooks.muted():
            event = RecordCalled(int(step), _number(loss), _number(lr), scaler)
            if event.step < self._last_step:
                self._warn(
                    "the step number went back, which gradtool takes for a resume; do not restart it at each epoch"
                )
            self._last_step = event.step
            with self._warn.on_errors():
                if not recording.machine.stack.refresh():
                    recording.close(events.TrainingEnded())
                    recording = self._new_recording()
                recording.handle(event)
            if not recording.machine.optimizers:  # no update will come to end the step
                hooks.tape.close()


def _number(value: Any) -> float | None:
    """Converts a number, an array or a tensor to a float: the mean, if it has several values."""
    if value is None:
        return None
    values = live.whole(value.detach()) if isinstance(value, Tensor) else value
    return float(values.mean() if math.prod(getattr(values, "shape", ())) > 1 else values)
