"""Runs in each of the command's processes, and starts a recorder at the first optimizer or backward pass."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

from gradtool.errors import NonfiniteError, TrainingFaultError
from gradtool.messages import say
from gradtool.recorder import exit_replays
from gradtool.recorder.automatic import AutomaticRecorder
from gradtool.recorder.callbacks.fits import lightning_fit, trainer_fit
from gradtool.recorder.hooks import events, setup, startup
from gradtool.recorder.launch.environment import CUT_SHORT, FOLDER, TORCH, given_settings, was_cut_short
from gradtool.recorder.process import process_hooks
from gradtool.recorder.settings import Settings
from gradtool.recorder.warn_once import WarnOnce

_STOPPED = 1


class _CommandRecorder(AutomaticRecorder):
    """The recorder of `gradtool run`. It stops the script by SystemExit, which `except Exception` does not catch."""

    def __init__(self, settings: Settings, warn: WarnOnce, note: Callable[[str], None]) -> None:
        super().__init__(settings, warn, cache(lambda folder: note(f"{FOLDER} {folder}")))
        self._note = note
        self._exit_code: int | None = None

    def handle(self, event: events.Event) -> None:
        # The script caught the exit.
        if self._exit_code is not None and isinstance(event, events.BackwardStarted):
            raise SystemExit(self._exit_code)
        try:
            super().handle(event)
        except NonfiniteError:  # it has been explained already
            raise SystemExit(_STOPPED) from None
        except TrainingFaultError:
            self._exit(_STOPPED)
        limit = self._settings.steps
        if (
            limit
            and isinstance(event, events.UpdateFinished | events.BackwardStarted)
            and self.steps >= limit
        ):
            self._note(CUT_SHORT)
            self._exit(0)

    def _exit(self, code: int) -> NoReturn:
        self._exit_code = code
        super().handle(events.TrainingEnded(is_cut_short=True))
        raise SystemExit(code) from None


def _end_with_the_ranks() -> None:
    """Exits the parent after `--steps` has ended its spawned ranks, so it does not take training for complete."""
    if was_cut_short():
        raise SystemExit(0)


class _Starter:
    """Watches the script's setup from the import of torch on, and makes the recorder when it is first needed."""

    def __init__(self, settings: Settings, note: Callable[[str], None]) -> None:
        self._settings, self._note = settings, note
        # By process id, since a forked child needs its own.
        self._recorders: dict[int, AutomaticRecorder] = {}
        startup.watch_modules()
        setup.watch_model_setup()
        startup.watch_optimizers(lambda optimizer: self.recorder().note_optimizer(optimizer))
        startup.watch_first_backward(self._start, lambda: process_hooks().steps.on_backward)
        process_hooks().steps.calls.watch_compile()
        if settings.steps:
            startup.watch_spawned_ranks(_end_with_the_ranks)

    def _start(self) -> bool:
        """Starts the recorder. Returns False if it was running already."""
        return os.getpid() not in self._recorders and bool(self.recorder())

    def recorder(self) -> AutomaticRecorder:
        if os.getpid() not in self._recorders:
            # Print to stderr, since the script may hide Python's warnings.
            warn = WarnOnce(say)
            self._recorders[os.getpid()] = _CommandRecorder(self._settings, warn, self._note)
        return self._recorders[os.getpid()]


_starters: list[_Starter] = []


def imported(module: str, note: Callable[[str], None], last_at_exit: list[Callable[[], Any]]) -> None:
    """Called by boot/sitecustomize.py after the import of torch, or of a framework's training loop."""
    if module == "torch" and not _starters and (settings := given_settings()):
        note(TORCH)
        _starters.append(_Starter(Settings(**settings), note))
        atexit.unregister(exit_replays.run)
        last_at_exit.append(exit_replays.run)
    elif module != "torch" and _starters:
        recorder = _starters[0].recorder
        startup.watch_fits(
            module,
            lambda *parts: recorder().begin_fit(trainer_fit(*parts)),
            lambda trainer: recorder().begin_fit(lightning_fit(trainer)),
            lambda error: recorder().end_fit(error),
        )
