"""Reports each problem of the recorder once, and lets training go on."""

from __future__ import annotations

from collections.abc import Callable

from gradtool.errors import GradtoolError, NonfiniteError, TrainingFaultError
from gradtool.messages import say, warn


def _as_warning(message: str) -> None:
    try:
        warn(f"gradtool.Recorder: {message}", RuntimeWarning)
    except RuntimeWarning:  # under `-W error`, which must not stop the training
        say(message)


class WarnOnce:
    def __init__(self, show: Callable[[str], None] = _as_warning) -> None:
        self._show = show
        self._said: set[str] = set()

    def __call__(self, message: str, kind: str | None = None) -> None:
        """Warns once for each `kind`, or else for each message."""
        if (kind or message) not in self._said:
            self._said.add(kind or message)
            self._show(f"{message}; training goes on")

    def __enter__(self) -> None:
        """Turns an exception in the block into a warning, unless it is a stop that the user asked for."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, NonfiniteError | TrainingFaultError):
            return False
        if isinstance(error, GradtoolError):
            self(str(error), kind=getattr(error, "cause", None))
        else:
            self(f"internal error in the recorder ({type(error).__name__}: {error})", kind="fault")
        return True

    def on_errors(self) -> WarnOnce:
        return self
