import os
import sys
import tempfile
import time
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Annotated, Literal

import typer

from gradtool.cli.console import Console
from gradtool.errors import GradtoolError, WriteError, os_cause
from gradtool.messages import say

if TYPE_CHECKING:
    from gradtool.recorder.launch.environment import Notes

_CANNOT_RUN, _NOT_FOUND = 126, 127  # as in a shell


def run(
    console: Console,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The training command.")],
    *,
    output: Annotated[
        str | None,
        typer.Option(
            "-o",
            "--output",
            metavar="FOLDER",
            help="The folder to record in. [default: a new one in ./gradtool-runs]",
        ),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Stop after N optimizer steps, with exit code 0.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit 1 if the command succeeds but the verdict is not healthy.")
    ] = False,
    on_fault: Annotated[
        Literal["warn", "stop"],
        typer.Option(
            help="On a bug in the training step, a divergence or a stall: warn, or also stop with exit code 1."
        ),
    ] = "warn",
    every: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help="Save the full gradients every N steps, not only at spikes and NaNs."
        ),
    ] = None,
    on_nonfinite: Annotated[
        Literal["warn", "skip", "stop"],
        typer.Option(
            help="On NaN or Inf: warn and continue, skip that update, or stop before it with exit code 1."
        ),
    ] = "warn",
    replay: Annotated[
        Literal["auto", "always", "never"],
        typer.Option(
            help="When to re-run a step that made a NaN, to find the line. auto waits until the run cannot recover or "
            "has ended, unless --on-nonfinite is skip or stop."
        ),
    ] = "auto",
    no_batch: Annotated[
        bool, typer.Option("--no-batch", help="Do not save the batch of a spike or NaN, as for private data.")
    ] = False,
) -> None:
    """Record and diagnose an unmodified PyTorch training command.

    It records each step's loss and gradient norms in a journal, which `diagnose`, `timeline` and `compare` read. It
    reports bugs in the training step, such as weights that get no gradient, and names the line that made the first NaN.

    The command keeps its stdout, signals and exit code. gradtool's messages and verdict go to stderr.

    \b
    Examples:
      gradtool run -- python train.py
      gradtool run --steps 20 --check -- python train.py
      gradtool run -o grads --on-nonfinite skip -- torchrun --nproc-per-node 8 train.py
    """
    from gradtool.recorder.launch.environment import environment_for, read_notes
    from gradtool.recorder.launch.process import die_by, run_command
    from gradtool.storage.urls import hide_secrets

    folder = _checked_folder(output or _new_folder())
    settings = {
        "folder": folder,
        "every": every,
        "on_nonfinite": on_nonfinite,
        "save_batch": not no_batch,
        "replay": replay,
        "on_fault": on_fault,
        "steps": steps,
        "command": os.urandom(4).hex(),
    }
    kinds, sizes = ["inconclusive"], _journal_sizes(folder)
    with _notes_file(folder) as file:
        try:
            code = run_command(command, environment_for(settings, file.name))
        except OSError as error:
            cause = "for a script, give `python SCRIPT`" if command[0].endswith(".py") else os_cause(error)
            say(f"error: cannot run {hide_secrets(command[0])}: {cause}")
            sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN)
        # A failure to report must not change the command's exit code.
        with suppress(OSError, SystemExit):
            kinds = _report_verdicts(console, read_notes(file.name), folder, sizes, code)
    if code < 0:
        die_by(-code)
    # Some faults show only once the script has ended, when there is nothing left to stop.
    is_at_fault = on_fault == "stop" and not {"miswired", "diverged", "stalled"}.isdisjoint(kinds)
    sys.exit(code or int(is_at_fault or (check and any(kind != "healthy" for kind in kinds))))


def _new_folder() -> str:
    """Names a new output folder. All tasks of one `srun` get the same name."""
    job, step = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_STEP_ID")
    if job and step and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return os.path.join("gradtool-runs", f"slurm-{job}.{step}")
    return os.path.join("gradtool-runs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.getpid()}")


def _nearest_existing(path: str) -> str:
    return path if os.path.lexists(path) else _nearest_existing(os.path.dirname(path))


def _notes_file(folder: str) -> IO[bytes]:
    """Creates the temporary file in which the command's processes report what they recorded."""
    from gradtool.storage.writer import writing

    with suppress(OSError):
        return tempfile.NamedTemporaryFile(prefix="gradtool-run-")
    with writing(nearest := _nearest_existing(folder)):
        return tempfile.NamedTemporaryFile(prefix=".gradtool-run-", dir=nearest)


def _checked_folder(folder: str) -> str:
    """Checks now that the output folder can be written, since it is created only at the first recorded step."""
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


def _report_verdicts(
    console: Console, notes: "Notes", folder: str, sizes: dict[str, int], code: int
) -> list[str]:
    """Prints each recorded folder's verdict, and returns their kinds. Under `srun`, only task 0 does.

    A journal that has grown past its entry in `sizes` was written by this command.
    """
    # Ranks on other nodes leave no notes, so only the journals' growth shows that they recorded.
    is_from_other_nodes = not (notes.saw_torch or notes.refusals) and _journal_sizes(folder) != sizes
    folders = notes.folders or ([folder] if is_from_other_nodes else [])
    journals = {recorded_folder: sorted(_journal_sizes(recorded_folder)) for recorded_folder in folders}
    if not any(journals.values()):
        say(f"nothing was recorded: {_why_nothing_was_recorded(notes)}")
        return ["inconclusive"]
    kinds = []
    for recorded_folder, paths in journals.items() if os.environ.get("SLURM_PROCID", "0") == "0" else ():
        try:
            kinds += [_report_verdict(console, recorded_folder, paths, code)] if paths else []
        except Exception as error:
            say(
                f"no verdict on {recorded_folder}: {error if isinstance(error, GradtoolError) else repr(error)}"
            )
            kinds.append("inconclusive")
    return kinds


def _report_verdict(console: Console, folder: str, journals: list[str], code: int) -> str:
    from gradtool.examination import examine
    from gradtool.execution.context import Context
    from gradtool.report.diagnosis import build_diagnosis
    from gradtool.report.diagnosis_output import diagnose_report
    from gradtool.report.origin import shown_path
    from gradtool.runs.reading import RunReader, RunSettings

    recorded, errors = RunReader(Context(console), list(map(shown_path, journals)), RunSettings()).read()
    if recorded.is_empty:
        raise errors[0] if errors else GradtoolError("it holds no step")
    how = f"by signal {-code}" if code < 0 else f"with exit code {code}"
    ending = f"; the command ended {how}" if code else ""
    say(f"recorded in {shown_path(folder)}{ending}")
    diagnosis = build_diagnosis(recorded, examine(recorded), partial=bool(errors))
    console.write(diagnose_report(diagnosis, recorded, errors), "table", to_stderr=True)
    return diagnosis.verdict.kind


def _why_nothing_was_recorded(notes: "Notes") -> str:
    if notes.refusals:
        return notes.refusals[0]
    if notes.saw_torch:
        return "the command imported torch, but no backward pass left gradients for an update"
    if notes.saw_python:
        return "none of the command's Python processes imported torch"
    return (
        "the command started no Python, or one that does not get PYTHONPATH (as with -I, -E or a container)"
    )
