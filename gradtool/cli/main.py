"""The entry point. Only the command that was asked for is imported."""

import gc
import io
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import takewhile
from types import FrameType
from typing import Annotated, Any, NoReturn

import typer

from gradtool.cli.command import as_command
from gradtool.cli.console import ERROR
from gradtool.cli.options import DEBUG
from gradtool.cli.usual_arguments import parse_usual
from gradtool.messages import say
from gradtool.storage.urls import without_secrets
from gradtool.version import __version__

# Each command is a function in the module of the same name.
COMMANDS = (
    "run",
    "norm",
    "check",
    "info",
    "stats",
    "clip",
    "diff",
    "combine",
    "convert",
    "timeline",
    "diagnose",
    "compare",
    "batch",
    "recover",
)
# The base class of typer's usage errors. It is click's or typer's own, by typer's version.
_CommandLineError: Any = typer.BadParameter.__base__


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"gradtool {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
    debug: DEBUG = False,
) -> None:
    """Finds what went wrong in a training run, and measures, clips and compares saved gradients.

    \b
    Examples:
      gradtool run -- python train.py
      gradtool norm dump.safetensors --p inf
      gradtool check dump.safetensors
      gradtool clip dump.safetensors --max-norm 1 -o clipped.safetensors
      gradtool diagnose run/
      gradtool compare one/ two/

    Exit codes: 0 nothing found, 1 a finding, 2 an error.
    """


def _commands_needed(arguments: list[str]) -> Sequence[str]:
    if arguments and arguments[0] in COMMANDS:
        return arguments[:1]
    return () if arguments == ["--version"] else COMMANDS


def build_app(arguments: list[str]) -> typer.Typer:
    # Plain help: rich's would take longer to import than a small dump takes to scan.
    settings = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
    app = typer.Typer(
        rich_markup_mode=None, pretty_exceptions_enable=False, no_args_is_help=True, context_settings=settings
    )
    app.callback()(_root)
    for name in _commands_needed(arguments):
        # Flags after the first word of `gradtool run`'s command belong to that command.
        app.command(name, context_settings={"allow_interspersed_args": name != "run"})(
            _command(name, arguments)
        )
    return app


def _command(name: str, arguments: list[str]) -> Callable[..., int]:
    debug = "--debug" in takewhile("--".__ne__, arguments)
    return as_command(getattr(import_module(f"gradtool.cli.{name}"), name), debug=debug)


def _without_secrets(argument: str) -> str:
    """Hides the password and query of a URL, which may follow a flag, as in `--log=s3://...`."""
    if "://" not in argument or not (found := re.search(r"(?i)(?<!^-)[a-z][a-z0-9+]*://", argument)):
        return argument
    return argument[: found.start()] + without_secrets(argument[found.start() :])


def run(arguments: list[str]) -> int:
    """Runs a command line, and returns its exit code."""
    if next((argument for argument in arguments if argument in COMMANDS), None) != "run":
        arguments = list(map(_without_secrets, arguments))
        if arguments and arguments[0] in COMMANDS:
            command = _command(arguments[0], arguments)
            if (values := parse_usual(command, arguments[1:])) is not None:
                return command(**values)
    try:
        return int(build_app(arguments)(arguments, prog_name="gradtool", standalone_mode=False) or 0)
    except _CommandLineError as error:
        if not arguments:
            print(error.format_message(), file=sys.stderr)
            return ERROR
        name = f" {arguments[0]}" if arguments[0] in COMMANDS else ""
        say(f"error: {' '.join(error.format_message().split())} See `gradtool{name} --help`.")
        return ERROR


class _Stopped(SystemExit):
    def __init__(self, exit_code: int) -> None:
        super().__init__(exit_code)
        self.exit_code = exit_code


def _stop(number: int, frame: FrameType | None) -> None:
    """Raises at a signal, so that temporary files are removed and jobs cancelled. Later signals are ignored."""
    for ignored in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ignored, lambda *_: None)
    raise _Stopped(128 + number)


def main() -> NoReturn:
    gc.set_threshold(200_000)  # big headers make many objects, and no cycles
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115 (closed by `2>&-`)
    if not sys.stdout:
        say("error: standard output is closed")
        sys.exit(ERROR)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Buffered even under PYTHONUNBUFFERED, which would make a system call of every row.
        sys.stdout.reconfigure(
            errors="backslashreplace", write_through=False, line_buffering=sys.stdout.isatty()
        )
    try:
        code, is_stopped = run(sys.argv[1:]), False
    except _Stopped as stop:
        code, is_stopped = stop.exit_code, True
    if is_stopped:
        # A signal can land while the thread pool's lock is held, and Python would then wait for its threads for ever.
        gc.collect()
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(code)
    gc.freeze()  # spares the collections at exit
    sys.exit(code)
