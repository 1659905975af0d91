"""A command's output: notices, errors and progress on stderr, the report on stdout."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable, Iterator
from typing import TextIO, TypeVar

from gradtool.cli.progress import ProgressBar
from gradtool.errors import FileError
from gradtool.execution.listener import Listener
from gradtool.messages import printable, say
from gradtool.report.formats import Report, write_report

CLEAN, FINDING, ERROR = 0, 1, 2
_MOST_REPEATS = 3
Result = TypeVar("Result")


class Console(Listener):
    def __init__(self) -> None:
        super().__init__()
        self.errors: list[FileError] = []
        self.found = False
        self.notices: list[str] = []  # with the errors, and with the repeats that the terminal leaves out
        self._repeats: dict[str, int] = {}
        self._bar = ProgressBar()

    @property
    def exit_code(self) -> int:
        if self.errors:
            return ERROR
        return FINDING if self.found else CLEAN

    def show(self, message: str) -> None:
        """Prints a notice, unless three with the same cause have been printed."""
        self.notices.append(message)
        cause = message.partition(": ")[2] or message
        self._repeats[cause] = self._repeats.get(cause, 0) + 1
        if self._repeats[cause] <= _MOST_REPEATS:
            self._bar.hide()
            say(message)

    def at_dump(self, path: str, done: int, count: int) -> None:
        self._bar.at_dump(printable(path), done, count)

    def expect(self, nbytes: int) -> None:
        self._bar.expect(nbytes)

    def advance(self, nbytes: int) -> None:
        self._bar.advance(nbytes)

    def fail(self, error: FileError) -> None:
        self.errors.append(error)
        self._bar.hide()
        self.notices.append(f"error: {error}")
        say(self.notices[-1])

    def report_finding(self, message: str) -> None:
        self.found = True
        self.notify(message)

    def rest(self) -> None:
        """Hides the progress bar while the command waits."""
        self._bar.hide()

    def successes(self, outcomes: Iterable[Result | FileError]) -> Iterator[Result]:
        for outcome in outcomes:
            if isinstance(outcome, FileError):
                self.fail(outcome)
            else:
                yield outcome

    def close(self) -> None:
        self._bar.hide()
        for cause, count in self._repeats.items():
            if count > _MOST_REPEATS:
                say(f"and {count - _MOST_REPEATS:,} more like it: {cause}")

    def write(
        self,
        report: Report,
        form: str,
        path: str | None = None,
        *,
        force: bool = False,
        to_stderr: bool = False,
    ) -> None:
        if path is not None and path != "-":
            from gradtool.cli.report_file import refuse_data_file, save_report

            text = io.StringIO()
            refuse_data_file(path)
            write_report(report, form, text)
            if text.getvalue() or not self.errors:  # an earlier report is better than an empty one
                save_report(path, text.getvalue(), force=force)
            return
        stream = sys.stderr if to_stderr else sys.stdout
        terminal = stream.isatty()
        write_report(report, form, _BelowBar(stream, self._bar) if terminal else stream, terminal=terminal)  # type: ignore[arg-type]
        stream.flush()


class _BelowBar:
    """A terminal stream that clears the progress bar before it writes."""

    def __init__(self, stream: TextIO, bar: ProgressBar) -> None:
        self._stream, self._bar = stream, bar

    def write(self, text: str) -> int:
        self._bar.hide()
        self._bar.line_is_free = text.endswith("\n") if text else self._bar.line_is_free
        return self._stream.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)
