import os
import sys
import tempfile
import time
from contextlib import suppress
from enum import Enum
from typing import IO, TYPE_CHECKING, Annotated

import typer

from gradtool.cli.console import Console
from gradtool.errors import GradtoolError, WriteError, os_cause
from gradtool.messages import say

if TYPE_CHECKING:
    from gradtool.recorder.launch.environment import Notes

_CANNOT_RUN, _NOT_FOUND = 126, 127  # as in a shell


class OnNonfinite(str, Enum):
    warn = "warn"
    skip = "skip"
    stop = "stop"


class OnFault(str, Enum):
    warn = "warn"
    stop = "stop"


class Replay(str, Enum):
    auto = "auto"
    always = "always"
    never = "never"


def run(
    console: Console,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What starts the training.")],
    *,
    output: Annotated[
        str | None,
        typer.Option(
            "-o", "--output", metavar="FOLDER", help="Where to record. [default: a new one in gradtool-runs]"
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="End the command after N updates, with exit code 0."),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit 1 if the command ends well but the verdict is not healthy.")
    ] = False,
    on_fault: Annotated[
        OnFault,
        typer.Option(
            help="At a miswired step, a divergence or a stall: say so, or also stop with exit code 1."
        ),
    ] = OnFault.warn,
    every: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Also dump the gradients every N steps.")
    ] = None,
    on_nonfinite: Annotated[
        OnNonfinite, typer.Option(help="Go on, skip that update, or stop before it with exit code 1.")
    ] = OnNonfinite.warn,
    replay: Annotated[
        Replay,
        typer.Option(
            help="When to run a bad step again to find its line. auto: once the run is lost or has ended, "
            "or at once with skip or stop."
        ),
    ] = Replay.auto,
    no_batch: Annotated[
        bool, typer.Option("--no-batch", help="Do not save a bad step's batch, as for private data.")
    ] = False,
) -> None:
    """Record any PyTorch training unchanged. Say when its step is miswired, and where a NaN is born.

    Standard output, signals and the exit code are the command's own. The verdict goes to stderr.

    \b
    Examples:
      gradtool run -- python train.py
      gradtool run --steps 20 --check -- python train.py
      gradtool run -o grads --on-nonfinite skip -- torchrun --nproc-per-node 8 train.py
    """
    from gradtool.recorder.launch.environment import environment_for, read_notes
    from gradtool.recorder.launch.process import die_by, run_command
    from gradtool.storage.urls import hide_secrets

    folder = _usable(output or _new_folder())
    settings = {
        "folder": folder,
        "every": every,
        "on_nonfinite": on_nonfinite.value,
        "save_batch": not no_batch,
        "replay": replay.value,
        "on_fault": on_fault.value,
        "steps": steps,
        "command": os.urandom(4).hex(),
    }
    kinds, sizes = ["inconclusive"], _journal_sizes(folder)
    with _notes_file(folder) as file:
        try:
            code = run_command(command, environment_for(settings, file.name))
        except OSError as error:
            hint = "; for a script, give `python SCRIPT`" * command[0].endswith(".py")
            say(f"error: cannot run {hide_secrets(command[0])}: {os_cause(error)}{hint}")
            sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN)
        # Whatever goes wrong from here on, the ending stays the command's.
        with suppress(OSError, SystemExit):
            kinds = _tell_verdicts(console, read_notes(file.name), folder, sizes, code)
    if code < 0:
        die_by(-code)
    # Some faults show only once the script has ended, when there is nothing left to stop.
    is_at_fault = on_fault is OnFault.stop and not {"miswired", "diverged", "stalled"}.isdisjoint(kinds)
    sys.exit(code or int(is_at_fault or (check and any(kind != "healthy" for kind in kinds))))


def _new_folder() -> str:
    """The tasks of one `srun` share one."""
    job, step = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_STEP_ID")
    if job and step and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return os.path.join("gradtool-runs", f"slurm-{job}.{step}")
    return os.path.join("gradtool-runs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.getpid()}")


def _nearest_existing(path: str) -> str:
    return path if os.path.lexists(path) else _nearest_existing(os.path.dirname(path))


def _notes_file(folder: str) -> IO[bytes]:
    """Where the command's processes say what they have recorded."""
    from gradtool.storage.writer import writing

    with suppress(OSError):
        return tempfile.NamedTemporaryFile(prefix="gradtool-run-")
    with writing(nearest := _nearest_existing(folder)):
        return tempfile.NamedTemporaryFile(prefix=".gradtool-run-", dir=nearest)


def _usable(folder: str) -> str:
    """It is made only once there is something to record, but a slip must not show after hours."""
    from gradtool.storage.urls import without_secrets
    from gradtool.storage.writer import refuse_url

    refuse_url(without_secrets(folder))
    nearest = _nearest_existing(path := os.path.abspath(folder))
    if not os.path.isdir(nearest):
        raise WriteError(nearest, "is not a folder; name another with -o")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise WriteError(nearest, "cannot be written to; name another folder with -o")
    return path


def _journal_sizes(folder: str) -> dict[str, int]:
    from gradtool.inventory.file_names import is_journal

    with suppress(OSError):
        return {entry.path: entry.stat().st_size for entry in os.scandir(folder) if is_journal(entry.name)}
    return {}


def _tell_verdicts(
    console: Console, notes: "Notes", folder: str, sizes: dict[str, int], code: int
) -> list[str]:
    """Returns their kinds; of the tasks of one `srun`, only the first has any. `sizes` are from before the command."""
    # Ranks on other nodes leave no notes, so only the journals' growth shows that they recorded.
    is_from_other_nodes = not (notes.saw_torch or notes.refusals) and _journal_sizes(folder) != sizes
    homes = notes.folders or ([folder] if is_from_other_nodes else [])
    journals = {home: sorted(_journal_sizes(home)) for home in homes}
    if not any(journals.values()):
        say(f"nothing was recorded: {_why_nothing(notes)}")
        return ["inconclusive"]
    kinds = []
    for home, paths in journals.items() if os.environ.get("SLURM_PROCID", "0") == "0" else ():
        try:
            kinds += [_tell_verdict(console, home, paths, code)] if paths else []
        except Exception as error:
            say(f"no verdict on {home}: {error if isinstance(error, GradtoolError) else repr(error)}")
            kinds.append("inconclusive")
    return kinds


def _tell_verdict(console: Console, folder: str, journals: list[str], code: int) -> str:
    from gradtool.examination import examine
    from gradtool.execution.context import Context
    from gradtool.report.diagnose import diagnose_report
    from gradtool.report.diagnosis import worded
    from gradtool.report.origin import shown_path
    from gradtool.runs.reading import RunReader, RunSettings

    recorded, errors = RunReader(Context(console), list(map(shown_path, journals)), RunSettings()).read()
    if recorded.is_empty:
        raise errors[0] if errors else GradtoolError("it holds no step")
    ending = f"; the command ended {f'by signal {-code}' if code < 0 else f'with exit code {code}'}" * bool(
        code
    )
    say(f"recorded in {shown_path(folder)}{ending}")
    diagnosis = worded(recorded, examine(recorded), partial=bool(errors))
    console.write(diagnose_report(diagnosis, recorded, errors), "table", to_stderr=True)
    return diagnosis.verdict.kind


def _why_nothing(notes: "Notes") -> str:
    if notes.refusals:
        return notes.refusals[0]
    if notes.saw_torch:
        return "the command trained nothing that can be seen: no backward pass left gradients for an update"
    if notes.saw_python:
        return "the command saw no training: none of its Python processes imported torch"
    return (
        "the command started no Python, or one that does not get PYTHONPATH (as with -I, -E or a container)"
    )
