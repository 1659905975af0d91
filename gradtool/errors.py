"""The exceptions. Each message names the file, the cause and what to do."""

from __future__ import annotations


class GradtoolError(Exception):
    """The base class of errors that the user can fix. The command line prints it and exits 2."""


class UsageError(GradtoolError, ValueError):
    """An invalid argument, or arguments that conflict."""


class EngineError(GradtoolError):
    """The engine or device that was asked for cannot do the work."""


class ClusterError(GradtoolError):
    """Jobs could not be submitted, or did not finish."""


class NonfiniteError(GradtoolError, FloatingPointError):
    """Raised at a step with NaN or Inf by a recorder with `on_nonfinite="stop"`."""


class TrainingFaultError(GradtoolError):
    """Raised at a miswired step, a divergence or a stall by a recorder with `on_fault="stop"`."""


class FileError(GradtoolError):
    """An error in one file or folder. The other inputs can still be processed."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class DumpError(FileError):
    """An input that is missing, damaged, ambiguous or not a dump."""


class UnreadableError(DumpError):
    """An input that exists, and may be intact, but that an error of the system or network kept from being read."""


class WriteError(FileError):
    """An output that could not be written. Whatever was there before is untouched."""


def os_cause(error: OSError) -> str:
    """The operating system's message for an error, without the errno and path that `str` adds."""
    cause = error.strerror or str(error)
    return cause[:1].lower() + cause[1:]
