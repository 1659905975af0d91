"""`make test-slurm`: scans through a real one-node Slurm."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.execution.test_cluster import (
    check_a_killed_worker_is_retried,
    check_ctrl_c_cancels_the_jobs,
    check_nodes_need_not_agree_on_inodes,
    make_run,
    sabotage,
    wait_for,
)
from tests.slurm.one_node import OTHER_PARTITION, PARTITION, one_node_slurm
from tests.support import GRADTOOL, run_process

pytestmark = pytest.mark.slurm
SLURM = ["--cluster", "slurm", "--partition", PARTITION, "--time-limit", "5"]


@pytest.fixture(scope="module", autouse=True)
def slurm():
    # Not under pytest's folder, whose path is too long for a socket.
    with (
        tempfile.TemporaryDirectory() as folder,
        one_node_slurm(Path(folder)) as environment,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in environment.items():
            patch.setenv(name, value)
        yield


def jobs_so_far():
    """What Slurm knows of each, oldest first."""
    lines = subprocess.check_output(["scontrol", "--oneliner", "show", "job"], text=True).splitlines()
    jobs = [dict(re.findall(r"(\S+?)=(.*?)(?= +\S+=| *$)", line)) for line in lines if "=" in line]
    return sorted(jobs, key=lambda job: int(job["JobId"]))


def scan(folder, *flags, variables=(), within=(), engine="native"):
    """Requires the result of one machine at the first attempt. Returns the last job."""
    arguments = ["norm", make_run(folder), "--total", "--engine", engine]
    done = subprocess.run(
        [*within, *GRADTOOL, *arguments, "--cluster", "slurm", "--jobs", "2", *map(str, flags)],
        env=os.environ | dict(variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    alone = run_process(*arguments)
    assert (done.returncode, done.stderr, done.stdout) == (0, alone.stderr, alone.stdout)
    return jobs_so_far()[-1]


@pytest.mark.parametrize(("command", "jobs"), [("norm", 3), ("stats", 1), ("diagnose", 2)])
def test_the_result_is_that_of_one_machine(cli, tmp_path, command, jobs):
    arguments = [command, make_run(tmp_path / "run"), "--format", "json"]
    on_slurm = cli(*arguments, *SLURM, "--jobs", jobs, "--account", "any", "--work-dir", tmp_path / "work")
    assert on_slurm.code < 2, on_slurm.err
    assert on_slurm[:2] == cli(*arguments, *["--no-cache"] * (command == "diagnose"))[:2]
    assert list((tmp_path / "work").rglob("*.pickle"))


def test_a_killed_worker_is_retried(tmp_path):
    check_a_killed_worker_is_retried(tmp_path, SLURM)


def test_ctrl_c_cancels_the_jobs(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SCANCEL_PARTITION", OTHER_PARTITION)
        check_ctrl_c_cancels_the_jobs(tmp_path, SLURM)
    wait_for(lambda: not subprocess.check_output(["squeue", "-h"]))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--partition", "absent"], "partition"),
        (["--memory", 100_000], "Memory"),
        (["--sbatch", "no-such=1"], "--no-such"),
        (["--device", "cuda"], "gres"),
    ],
)
def test_a_refused_submission_gives_slurm_s_reason(cli, tmp_path, flags, reason):
    before = dict(os.environ)
    assert reason in cli.error("norm", make_run(tmp_path), "--cluster", "slurm", *flags)
    assert os.environ == before


@pytest.mark.parametrize(
    ("allocation", "kind"),
    [
        ("salloc -Q -n 2 --mem 2G", "slurm"),
        ("salloc -Q -n 2 --mem-per-cpu 1G srun -n 1", "slurm"),
        ("salloc -Q -n 2 --mem 2G", "local"),
    ],
)
def test_from_inside_an_allocation(tmp_path, allocation, kind):
    variables = {"SBATCH_PARTITION": OTHER_PARTITION}
    job = scan(tmp_path, "--cluster", kind, within=allocation.split(), variables=variables)
    expected = (OTHER_PARTITION, "1") if kind == "slurm" else (PARTITION, "2")
    assert (job["Partition"], job["NumTasks"]) == expected


def test_the_users_variables_do_not_hide_or_break_the_jobs(tmp_path):
    variables = {
        "SQUEUE_PARTITION": OTHER_PARTITION,
        "SQUEUE_STATES": "completed",
        "SQUEUE_FORMAT2": "name",
        "SBATCH_WAIT": "1",
        "SBATCH_ARRAY_INX": "7-9",
        "SBATCH_OUTPUT": "/absent/out",
        "SBATCH_ERROR": "/absent/err",
        "SBATCH_EXPORT": "NONE",
        "SBATCH_CPUS_PER_GPU": "2",
    }
    assert scan(tmp_path, variables=variables)["ArrayTaskId"] in ("0", "1")


USERS = {
    "SBATCH_PARTITION": OTHER_PARTITION,
    "SBATCH_ACCOUNT": "mine",
    "SBATCH_TIMELIMIT": "7",
    "SBATCH_MEM_PER_CPU": "700",
}
FLAGS = ["--partition", PARTITION, "--account", "lab", "--time-limit", 3, "--memory", 900]


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ([], {}, [PARTITION, "(null)", "01:00:00", "1088M", None]),
        ([], USERS, [OTHER_PARTITION, "mine", "00:07:00", None, "700M"]),
        (FLAGS, USERS, [PARTITION, "lab", "00:03:00", "900M", None]),
    ],
)
def test_a_flag_beats_a_variable_which_beats_the_default(tmp_path, flags, variables, expected):
    job = scan(tmp_path, *flags, variables=variables)
    assert (
        list(map(job.get, ["Partition", "Account", "TimeLimit", "MinMemoryNode", "MinMemoryCPU"])) == expected
    )


def test_further_sbatch_options(tmp_path):
    options = [
        "qos=high",
        "--constraint=fast",
        "comment=a #b 'c'",
        "no-requeue",
        "mem-per-cpu=600",
        "time=2:30:00",
    ]
    variables = {"SBATCH_CONSTRAINT": "absent", "SBATCH_MEM_PER_NODE": "1T", "SBATCH_TIMELIMIT": "7"}
    job = scan(tmp_path, *(f"--sbatch={option}" for option in options), "--threads", 2, variables=variables)
    keys = ["Features", "Comment", "Requeue", "MinMemoryCPU", "TimeLimit", "NumCPUs"]
    assert [job[key] for key in keys] == ["fast", "a #b 'c'", "0", "600M", "02:30:00", "2"]


def test_a_job_killed_for_its_memory_gets_more(tmp_path):
    run = make_run(tmp_path / "run")
    done = run_process("norm", run, "--total", *SLURM, "--jobs", 1, env=sabotage(tmp_path, "hog")[0])
    assert (done.stdout, done.stderr.count(b"resubmitting")) == (
        run_process("norm", run, "--total").stdout,
        1,
    )
    assert [job["MinMemoryNode"] for job in jobs_so_far()[-2:]] == ["1088M", "2176M"]


def test_the_torch_engine_fits_in_the_default_memory(tmp_path):
    assert scan(tmp_path, engine="torch")["MinMemoryNode"] == "1088M"


def test_nodes_need_not_agree_on_inodes(tmp_path):
    check_nodes_need_not_agree_on_inodes(tmp_path, SLURM)
