"""Builds the sbatch options and environment for a job array, and polls and cancels it.

A flag overrides the user's SBATCH_ variable, which overrides gradtool's default. submitit writes options into the job
script, where sbatch ranks them below the variables, so the overridden value of each conflict is left out.
"""

from __future__ import annotations

import os
import re
import subprocess
from typing import Any, NamedTuple

from gradtool.errors import ClusterError, UsageError
from gradtool.execution.context import DEFAULT_MINUTES, ClusterSettings

_MAX_FAILED_QUERIES = 30
# Removed from the environment: they describe an enclosing allocation, or filter what squeue and scancel see.
_REMOVED_PREFIXES = ("SLURM_", "SLURMD_", "SUBMITIT_", "SQUEUE_", "SCANCEL_")
_CONNECTION_VARIABLES = (
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_CLUSTERS",
    "SLURM_JWT",
    "SLURM_SACK_SOCKET",
)
# Options that are refused: the jobs would not start, or gradtool could not find them or their logs.
_RESERVED = ("array", "error", "output", "parsable", "quiet", "test-only", "wait", "wrap")
# Options whose SBATCH_ variables are meant for the user's own scripts. --sbatch can still set them.
_NOT_INHERITED = ("cpus-per-gpu", "export", "signal")
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")  # sbatch takes only one
_GPUS = ("gpus", "gpus-per-node", "gpus-per-task")
_VARIABLES = {"array": "ARRAY_INX", "mem": "MEM_PER_NODE", "switches": "REQ_SWITCH", "time": "TIMELIMIT"}


class JobResources(NamedTuple):
    """The resources to request for each job."""

    cpus: int
    megabytes: int
    gpu: bool


def _variable(option: str) -> str:
    return "SBATCH_" + _VARIABLES.get(option, option.upper().replace("-", "_"))


class SbatchRequest:
    """The sbatch options and environment that result from the flags and the user's variables."""

    def __init__(self, settings: ClusterSettings) -> None:
        flags = {
            "partition": settings.partition,
            "account": settings.account,
            "time": settings.minutes,
            "mem": settings.megabytes,
        }
        self._options: dict[str, str | bool] = {name: str(value) for name, value in flags.items() if value}
        self._options.update(map(_parse_option, settings.sbatch))
        overruled = {*self._options, *_RESERVED, *_NOT_INHERITED}
        if overruled.intersection(_MEMORY):
            overruled.update(_MEMORY)
        dropped = set(map(_variable, overruled))
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if name not in dropped
            and (name in _CONNECTION_VARIABLES or not name.startswith(_REMOVED_PREFIXES))
        }
        # squeue and scancel must ask the cluster that sbatch submits to, and all three read this variable.
        if cluster := self._given("clusters") or self.environment.get("SLURM_CLUSTERS"):
            if "," in cluster or cluster == "all":
                raise UsageError(
                    f"'{cluster}' names more than one Slurm cluster; choose one with --sbatch clusters=NAME"
                )
            self.environment["SLURM_CLUSTERS"] = cluster

    def _given(self, option: str) -> str:
        """The option's value from a flag or an SBATCH_ variable, or ""."""
        return str(self._options.get(option) or self.environment.get(_variable(option), ""))

    def parameters(self, resources: JobResources) -> dict[str, Any]:
        """The keyword arguments for submitit's SlurmExecutor."""
        has_gpu = any(map(self._given, _GPUS)) or "gpu" in self._given("gres")
        return {
            "job_name": "gradtool",
            "time": DEFAULT_MINUTES,
            "cpus_per_task": None if self._given("cpus-per-gpu") else resources.cpus,
            "mem": None if any(map(self._given, _MEMORY)) else resources.megabytes,
            "gpus_per_node": 1 if resources.gpu and not has_gpu else None,
            "wckey": None,  # clusters that enforce wckeys refuse submitit's default
            "use_srun": False,  # a job is one process, and srun would obey the user's SRUN_ variables
            "additional_parameters": {name.replace("-", "_"): value for name, value in self._options.items()},
        }


def _parse_option(text: str) -> tuple[str, str | bool]:
    found = re.fullmatch(r"(?:--)?([a-z][a-z-]+)(?:=(.+))?", text)
    if not found:
        raise UsageError(f"--sbatch takes one option by its long name, such as qos=high, not {text!r}")
    if found[1] in _RESERVED:
        raise UsageError(
            f"--sbatch {found[1]} is not allowed: gradtool could not track its jobs or find their logs"
        )
    return found[1], found[2] or True


class SlurmArray:
    """A job array that has been submitted to Slurm."""

    def __init__(self, job: str, request: SbatchRequest) -> None:
        self._id, self._environment = job.partition("_")[0], request.environment
        self._failed_queries = 0

    def _run(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(command, env=self._environment, capture_output=True, text=True, check=False)

    def any_running(self) -> bool:
        """Whether any job is pending or running. Uses squeue: submitit needs sacct, which some clusters lack."""
        query = self._run("squeue", "--all", "--noheader", "--format=%F", f"--jobs={self._id}")
        if query.returncode and "Invalid job id" not in query.stderr:
            self._failed_queries += 1
            if self._failed_queries > _MAX_FAILED_QUERIES:
                raise ClusterError(f"squeue keeps failing: {query.stderr.strip()}")
            return True
        self._failed_queries = 0
        return self._id in query.stdout.split()

    def cancel(self) -> None:
        self._run("scancel", self._id)
