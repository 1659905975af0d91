"""Starts, watches and cancels an array of jobs through submitit."""

from __future__ import annotations

import os
import shutil
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

from gradtool.errors import ClusterError
from gradtool.execution.context import DEFAULT_MINUTES, ClusterSettings
from gradtool.execution.slurm import JobResources, SbatchRequest, SlurmArray


def require_cluster(settings: ClusterSettings) -> None:
    """Raises unless the cluster's options are valid, and sbatch (for Slurm) and submitit are available."""
    if settings.kind == "slurm":
        SbatchRequest(settings)  # refuses bad options before any dump is read
        if not shutil.which("sbatch"):
            raise ClusterError(
                "--cluster slurm needs `sbatch`, which is not on PATH; log in to a cluster, or use --cluster local"
            )
    try:
        import submitit  # noqa: F401
    except ImportError as error:
        raise ClusterError(
            "--cluster needs submitit, from the extra gradtool[cluster]. "
            'In your clone of gradtool: pip install ".[cluster]"'
        ) from error


@contextmanager
def _isolated(folder: str, environment: Mapping[str, str]) -> Iterator[None]:
    """Runs the block in `folder`, with this environment and with stderr sent to a log.

    Jobs started inside it then print nothing to the user's terminal, and import nothing from the user's folder.
    """
    directory, stderr, variables = os.getcwd(), os.dup(2), dict(os.environ)
    with open(os.path.join(folder, "submit.log"), "a") as log, redirect_stderr(log):
        try:
            os.dup2(log.fileno(), 2)
            os.chdir(folder)
            _set_environment(environment)
            yield
        finally:
            _set_environment(variables)
            os.chdir(directory)
            os.dup2(stderr, 2)
            os.close(stderr)


@contextmanager
def _interruptible() -> Iterator[None]:
    """Lets child processes receive SIGINT, which submitit uses to cancel local jobs.

    They would otherwise inherit an ignored SIGINT, as gradtool has when a script starts it with `&`.
    """
    is_ignored = signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    if is_ignored:
        signal.signal(signal.SIGINT, lambda *_: None)  # a handler is not inherited
    try:
        yield
    finally:
        if is_ignored:
            signal.signal(signal.SIGINT, signal.SIG_IGN)


def _set_environment(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


class JobArray:
    def __init__(self, settings: ClusterSettings, logs: str, resources: JobResources) -> None:
        import submitit

        self._logs = logs
        self._jobs: list[Any] = []
        self._request = SbatchRequest(settings) if settings.kind == "slurm" else None
        self._slurm_array: SlurmArray | None = None
        self._executor: Any
        if self._request:
            self._executor = submitit.SlurmExecutor(logs, max_num_timeout=0)
            self._executor.update_parameters(
                array_parallelism=settings.jobs, **self._request.parameters(resources)
            )
        else:
            self._executor = submitit.LocalExecutor(logs, max_num_timeout=0)
            # submitit ends a job this long before its limit; the default would use up half of a short one.
            self._executor.update_parameters(
                timeout_min=settings.minutes or DEFAULT_MINUTES, signal_delay_s=10
            )

    def submit(self, function: Callable[[Any], None], arguments: Sequence[Any]) -> None:
        try:
            with (
                _isolated(self._logs, self._request.environment if self._request else os.environ),
                _interruptible(),
            ):
                self._jobs = self._executor.map_array(function, arguments)
                if self._request:
                    self._slurm_array = SlurmArray(self._jobs[0].job_id, self._request)
        except (RuntimeError, OSError) as error:
            cause = "; ".join(str(error).strip().splitlines()[:3]) or type(error).__name__
            raise ClusterError(f"the jobs could not be submitted: {cause}") from error

    def log_of(self, job: int) -> str:
        return str(self._jobs[job].paths.stderr)

    def any_running(self) -> bool:
        if self._slurm_array:
            return self._slurm_array.any_running()
        return any(job.state == "RUNNING" for job in self._jobs)

    def cancel(self) -> None:
        if self._slurm_array:
            self._slurm_array.cancel()
            return
        for job in self._jobs:
            job.cancel()
