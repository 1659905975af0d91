"""The torch hooks and the tape of recorded calls. A process has one of each, shared by all its recorders."""

from __future__ import annotations

import multiprocessing
import os
import sys
import threading
import weakref
from contextlib import AbstractContextManager
from functools import cache

from gradtool.recorder import exit_replays
from gradtool.recorder.fingerprints.outputs import OutputWatcher
from gradtool.recorder.hooks import events, private
from gradtool.recorder.hooks.exits import before_threads_end
from gradtool.recorder.hooks.steps import StepHooks
from gradtool.recorder.stacks import patch_libraries
from gradtool.recorder.trace.tape import Tape
from gradtool.recorder.warn_once import WarnOnce

# Keeps the parent's batches alive in a forked child. Freeing pinned memory calls CUDA, which aborts the child.
_inherited: list[object] = []


class ProcessHooks:
    """Installs the hooks while any recorder is subscribed, and delivers their events."""

    def __init__(self) -> None:
        self._listeners: weakref.WeakSet[events.Listener] = weakref.WeakSet()
        self._concurrent_threads: list[threading.Thread] = []  # found training at the same time
        self.tape = Tape(self._emit)
        self._make_hooks()
        os.register_at_fork(after_in_child=self._in_child)
        before_threads_end(self._on_exit)

    def _make_hooks(self) -> None:
        self.steps = StepHooks(self._deliver, self.tape)
        self.outputs = OutputWatcher(self.steps.calls, self._wants_gradients)

    def _wants_gradients(self) -> bool:
        return self.tape.wants_gradients()

    def expect_first_step(self) -> None:
        """Measures the modules' outputs until the next backward pass, after which a recording may begin."""
        self.outputs.switch(self, self.steps.calls.is_installed)

    def subscribe(self, listener: events.Listener, warn: WarnOnce, *, patches: bool = True) -> None:
        """Sends events to the listener until it unsubscribes or is collected. Only this thread's calls are taped."""
        if self._concurrent_threads and all(thread.is_alive() for thread in self._concurrent_threads):
            return
        self._listeners.add(listener)
        self.steps.warn = warn
        self.steps.install(patches=patches)
        self.expect_first_step()
        patch_libraries(self.steps)
        for part, name in private.lacking.items() if patches else ():
            warn(f"this torch lacks {name}, so {part}")
        for patch in self.steps.patches:
            if not patch.is_found:
                warn(f"this torch lacks {patch.name}, so the recorder cannot see calls to it")

    def unsubscribe(self, listener: events.Listener) -> None:
        self._listeners.discard(listener)
        self.uninstall_if_unused()

    def uninstall_if_unused(self) -> None:
        if not self._listeners:
            self.steps.uninstall()
            self.tape = self.steps.calls.listener = Tape(self._emit)
            self.outputs = OutputWatcher(self.steps.calls, self._wants_gradients)

    def muted(self) -> AbstractContextManager[None]:
        return self.steps.muted()

    def _emit(self, event: events.Event) -> None:
        self.steps.emit(event)

    def _deliver(self, event: events.Event) -> None:
        if isinstance(event, events.ForwardStarted | events.BackwardFinished):
            patch_libraries(self.steps)
        if isinstance(event, events.BackwardStarted):
            self.outputs.before_backward(event.roots)
        self.tape.handle(event)
        for listener in list(self._listeners):
            listener.handle(event)
        if isinstance(event, events.BackwardFinished):
            self.outputs.calls = []
            self.outputs.switch(self, False)
        if isinstance(event, events.SecondThreadTrains):
            self._concurrent_threads = [
                *filter(None, [self.steps.training_thread]),
                threading.current_thread(),
            ]
            self._listeners.clear()
        self.uninstall_if_unused()

    def _in_child(self) -> None:
        _inherited.append((self.tape, list(self._listeners), exit_replays.take_all()))
        self._listeners.clear()
        self.steps.uninstall()
        self.tape = Tape(self._emit)
        self._make_hooks()  # another thread may have held the old hooks' lock at the fork

    def _on_exit(self) -> None:
        if self._listeners:
            with self.muted():
                self._deliver(events.TrainingEnded(getattr(sys, "last_value", None), is_exiting=True))
            self._listeners.clear()
            self.uninstall_if_unused()
        if multiprocessing.parent_process():  # multiprocessing's workers do not run atexit handlers
            exit_replays.run()


@cache
def process_hooks() -> ProcessHooks:
    return ProcessHooks()
