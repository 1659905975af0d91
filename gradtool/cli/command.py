"""Turns a command's function into what typer runs, and its exceptions into messages."""

import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from gradtool.cli.console import ERROR, Console
from gradtool.cli.options import DEBUG
from gradtool.errors import GradtoolError, os_cause
from gradtool.messages import say

_CLOSED_PIPE = 141  # as if by SIGPIPE


def as_command(function: Callable[..., None], *, debug: bool) -> Callable[..., int]:
    """Wraps a command so that it gets a Console as its first argument, and returns an exit code.

    A parameter whose type is a NamedTuple becomes one flag for each field.
    """
    declared = list(inspect.signature(function).parameters.values())[1:]
    groups = {
        parameter.name: parameter.annotation
        for parameter in declared
        if hasattr(parameter.annotation, "_fields")
    }
    flat = [
        member.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in declared
        for member in (
            inspect.signature(groups[parameter.name]).parameters.values()
            if parameter.name in groups
            else [parameter]
        )
    ]
    flat.append(inspect.Parameter("debug", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=DEBUG))

    def command(**values: Any) -> int:
        del values["debug"]  # it may stand before the command too, so the caller looks for it
        grouped = {
            name: group(*(values.pop(field) for field in group._fields)) for name, group in groups.items()
        }
        console = Console()
        try:
            try:
                function(console, **values, **grouped)
            finally:
                console.close()
        except Exception as error:
            return _report_error(error, debug)
        return console.exit_code

    command.__doc__ = function.__doc__
    command.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return command


def _report_error(error: Exception, debug: bool) -> int:
    """Prints the error as one line, and returns the exit code."""
    if isinstance(error, OSError):
        # What is left in stdout's buffer would fail again at exit, and noisily.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):
            return _CLOSED_PIPE
    if debug:
        sys.excepthook(type(error), error, error.__traceback__)
    if isinstance(error, GradtoolError):
        say(f"error: {error}")
    elif isinstance(error, OSError):
        say(f"error: {error.filename or 'standard output'}: {os_cause(error)}")
    elif isinstance(error, MemoryError):
        say("error: out of memory")
    else:
        say(f"error: unexpected {type(error).__name__}: {error}; run again with --debug for the traceback")
    return ERROR
