"""Runs a command transparently: with the files, the signals and the exit status that it would have from a shell."""

from __future__ import annotations

import os
import resource
import select
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import FrameType
from typing import NoReturn

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_SIGNALLING_TIME = 0.1  # seconds; Slurm and systemd signal a job's processes one by one


class _GroupSignalProbe:
    """Tells a signal sent to the whole process group, which the command got too, from one sent to gradtool alone.

    Only the second must be forwarded: a repeated SIGINT would interrupt a script that is saving its checkpoint. The
    probe is a process in the same group that blocks the signals, and reports which are pending.
    """

    def __init__(self) -> None:
        questions, self._questions = os.pipe()
        self._answers, answers = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:  # it inherits the caller's blocked signals
            try:
                for unused in (self._questions, self._answers, 0, 1, 2):
                    with suppress(OSError):
                        if unused not in (questions, answers):
                            os.close(unused)
                while asked := os.read(questions, 1):
                    os.write(answers, bytes([self._consume_pending(asked[0])]))
            finally:
                os._exit(0)
        os.close(questions)
        os.close(answers)

    @staticmethod
    def _consume_pending(number: int) -> bool:
        if number not in signal.sigpending():
            select.select([], [], [], _SIGNALLING_TIME)
        return number in signal.sigpending() and bool(signal.sigwait([number]))

    def got(self, number: int) -> bool:
        try:
            os.write(self._questions, bytes([number]))
            return os.read(self._answers, 1) == b"\1"
        except OSError:
            return False

    def close(self) -> None:
        os.close(self._questions)
        os.close(self._answers)
        os.waitpid(self._pid, 0)


def run_command(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns the command's exit code, or minus the signal that ended it. Raises OSError if it cannot start."""
    numbers = [number for number in _FORWARDED if signal.getsignal(number) is not signal.SIG_IGN]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    probe = _GroupSignalProbe()
    child: subprocess.Popen[bytes] | None = None

    def forward(number: int, frame: FrameType | None) -> None:
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        if child and not probe.got(number):
            child.send_signal(number)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def prepare() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _die_with_parent()

    handlers = {number: signal.signal(number, forward) for number in numbers}
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return child.wait()
    finally:
        child = None
        probe.close()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _die_with_parent() -> None:
    """On Linux, has the kernel kill this child if gradtool dies, since SIGKILL cannot be forwarded."""
    import ctypes

    set_parent_death_signal = 1
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def die_by(number: int) -> NoReturn:
    """Ends this process by the signal that ended the command, so that a shell or Slurm sees the same status."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # do not overwrite the command's core file
    with suppress(OSError):  # SIGKILL has no handler
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    os._exit(128 + number)
