"""Runs a scan as a job array, on Slurm or in local processes.

Each tensor is measured independently, so any split gives bitwise the same results as one machine. Jobs write their
results to a folder named after the dump's fingerprint. Those files are the only record of progress: a retry, or a
later run with any number of jobs, submits just the tensors that have no result.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import shutil
import signal
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gradtool.dumps.dump import Dump, SlicedTensor, Tensor
from gradtool.dumps.source import Source
from gradtool.dumps.zero_tail import warn_of_zero_tails
from gradtool.engines.choice import GPU_LANES, EngineChoice
from gradtool.errors import ClusterError, DumpError, FileError, GradtoolError
from gradtool.execution.context import ClusterSettings, Context
from gradtool.execution.measure import Measure, measure_tensors
from gradtool.execution.scan import Scan, each_source
from gradtool.execution.schedulers import JobArray
from gradtool.execution.slurm import JobResources
from gradtool.names import counted, shortened, some_of
from gradtool.storage.cache_folder import cache_folder, mark_used, trim_cache
from gradtool.storage.freshness import Fingerprint, files_unchanged, paths_in, portable_fingerprint
from gradtool.storage.stores import absolute, forget
from gradtool.storage.writer import Transaction, writing
from gradtool.version import __version__

_ATTEMPTS = 3
_LONGEST_POLL = 10.0  # seconds
# A job's memory request, in MB. The base amounts leave room for torch; the amount per slice is for parsing headers.
_CPU_BASE_MB, _GPU_BASE_MB, _MB_PER_THREAD, _MB_PER_SLICE = 1024, 4096, 64, 1 / 256


class DumpTask(NamedTuple):
    """The tensors of one dump that a job is to measure."""

    source: Source
    files: Fingerprint
    measure: Measure[Any, Any]
    names: list[str]
    folder: str  # for the results


class Assignment(NamedTuple):
    """Everything that one job needs."""

    tasks: list[DumpTask]
    engine: EngineChoice
    salvage: bool
    directory: str  # the working directory, for relative paths
    gpus: str | None  # the submitting process's CUDA_VISIBLE_DEVICES


def run_assignment(assignment: Assignment) -> None:
    """A job's entry point: measures its tensors, and writes a result file for each dump."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it, and the job would outlive scancel
    os.chdir(assignment.directory)
    if os.environ.get("SUBMITIT_EXECUTOR") == "local":  # submitit's local executor hides every GPU
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update({} if assignment.gpus is None else {"CUDA_VISIBLE_DEVICES": assignment.gpus})
    context = Context(engine=assignment.engine, salvage=assignment.salvage)
    for task in assignment.tasks:
        try:
            dump, wanted = context.open_named(task.source), set(task.names)
            if portable_fingerprint(dump.fingerprint or ()) != portable_fingerprint(task.files):
                raise DumpError(dump.path, "changed after the job was submitted, or differs on this node")
            tensors = [tensor for tensor in dump.tensors if tensor.name in wanted]
            results = measure_tensors(context.runner, tensors, task.measure)
            dump.verify()
            named = {tensor.name: result for tensor, result in zip(tensors, results, strict=True)}
            path = os.path.join(task.folder, f"{os.urandom(8).hex()}.pickle")
            with Transaction(overwrite=True) as transaction:
                with transaction.create(path, private=True) as output:
                    output.write_at(0, pickle.dumps(named))
                transaction.commit()
        except GradtoolError as error:
            print(error, file=sys.stderr)  # to the log, which the report names


@dataclass
class _DumpProgress:
    """The submitting process's progress on one dump. It omits the slices, of which a run can have millions."""

    scan: Scan[Any]
    task: DumpTask
    slice_count: int
    results: dict[str, Any] = field(default_factory=dict)
    loaded: set[str] = field(default_factory=set)
    logs: dict[str, str] = field(default_factory=dict)  # of the last job that was given each tensor

    def missing(self) -> list[Tensor]:
        return [tensor for tensor in self.scan.tensors if tensor.name not in self.results]

    def collect(self) -> int:
        """Loads new result files. Returns the size in bytes of the tensors that they cover."""
        mark_used(self.task.folder)
        new = {name for name in os.listdir(self.task.folder) if name.endswith(".pickle")} - self.loaded
        waiting = self.missing() if new else []
        for name in new:
            self.loaded.add(name)
            path = os.path.join(self.task.folder, name)
            # A damaged result file is ignored, so its tensors are measured again.
            with suppress(OSError), open(path, "rb") as file:
                _require_private(path, os.fstat(file.fileno()))
                with suppress(Exception):
                    self.results |= pickle.load(file)
        return sum(tensor.nbytes for tensor in waiting if tensor.name in self.results)


def _require_private(path: str, status: os.stat_result) -> None:
    """Refuses a file or folder that another user can write to. Jobs and results are pickles, which run code."""
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise ClusterError(
            f"{path}: it is another user's, or its group or others can write to it, and so could run code as you; "
            "give --work-dir a new folder, or `chmod go-w` this one"
        )


def scan_on_cluster(
    context: Context,
    settings: ClusterSettings,
    sources: Sequence[Source],
    measure_for: Callable[[Dump], Measure[Any, Any]],
) -> Iterator[Scan[Any] | FileError]:
    folder = os.path.abspath(settings.work_folder or cache_folder("cluster"))
    with writing(folder):
        os.makedirs(folder, mode=0o700, exist_ok=True)
        _require_private(folder, os.stat(folder))
        logs = tempfile.mkdtemp(prefix="logs-", dir=folder)
    forget()  # results are reused by their files' versions, so those of URLs must be current
    planned = list(each_source(context, sources, lambda source: _plan(context, source, measure_for, folder)))
    dumps = [progress for progress in planned if isinstance(progress, _DumpProgress)]
    if reused := sum(progress.collect() for progress in dumps):
        context.listener.notify(f"reusing the results for {reused:,} bytes from {folder}")
    context.listener.at_dump(f"{settings.kind} jobs", 0, 1)
    context.listener.expect(sum(tensor.nbytes for progress in dumps for tensor in progress.missing()))
    for attempt in range(_ATTEMPTS):
        unfinished = [
            progress for progress in dumps if progress.missing() and files_unchanged(progress.task.files)
        ]
        if not unfinished:
            break
        if attempt:
            context.listener.notify(
                f"some jobs failed; resubmitting the unfinished parts of {counted(len(unfinished), 'dump')}"
            )
        _run_jobs(context, settings, unfinished, logs, _resources_for(context.engine, unfinished, attempt))
    if not any(progress.missing() for progress in dumps):
        shutil.rmtree(logs, ignore_errors=True)
    trim_cache()
    return (_outcome(progress) if isinstance(progress, _DumpProgress) else progress for progress in planned)


def _plan(
    context: Context, source: Source, measure_for: Callable[[Dump], Measure[Any, Any]], folder: str
) -> _DumpProgress:
    """Opens a dump, selects its tensors, and creates the folder for their results."""
    with context.listener.recording([]) as notices:
        dump = context.open_named(source)
        files = dump.fingerprint
        if files is None:
            raise DumpError(source.path, "is a pipe, which jobs cannot read; save it to a file")
        tensors, measure = context.measurable(dump), measure_for(dump)
        warn_of_zero_tails(dump, context.listener.notify)
    versions = [tuple(version) for _, *version in files]
    key = ascii((__version__, list(map(absolute, paths_in(files))), versions, measure))
    key += ascii((context.engine[:2], source.joined))
    results = os.path.join(folder, "results", hashlib.sha256(key.encode()).hexdigest()[:32])
    with writing(results):
        os.makedirs(results, mode=0o700, exist_ok=True)
    mark_used(results)
    stripped: Scan[Any] = Scan(
        replace(dump, tensors=[], files=()),
        [SlicedTensor(*tensor[:3], ()) for tensor in tensors],
        [],
        notices,
    )
    slices = sum(len(tensor.slices) for tensor in dump.tensors)
    return _DumpProgress(stripped, DumpTask(source, files, measure, [], results), slices)


def split_by_bytes(sizes: Sequence[int], jobs: int) -> list[int]:
    """Assigns consecutive items to jobs in about equal bytes, by each item's midpoint. Returns each item's job."""
    total, before, owners = max(sum(sizes), 1), 0, []
    for size in sizes:
        owners.append(min((2 * before + size) * jobs // (2 * total), jobs - 1))
        before += size
    return owners


def _resources_for(engine: EngineChoice, dumps: list[_DumpProgress], attempt: int) -> JobResources:
    """The resources to request for each job. Memory doubles on each retry, in case the jobs ran out of it."""
    gpu = engine.device != "cpu"
    threads = engine.threads or (GPU_LANES if gpu else 1)
    slices = max(progress.slice_count for progress in dumps)  # a job has one dump open at a time
    megabytes = (
        (_GPU_BASE_MB if gpu else _CPU_BASE_MB) + threads * _MB_PER_THREAD + int(slices * _MB_PER_SLICE)
    )
    return JobResources(threads, megabytes << attempt, gpu)


def _run_jobs(
    context: Context,
    settings: ClusterSettings,
    dumps: list[_DumpProgress],
    logs: str,
    resources: JobResources,
) -> None:
    """Submits jobs for the tensors that have no result, and waits for them to end."""
    items = [(at, tensor) for at, progress in enumerate(dumps) for tensor in progress.missing()]
    jobs: dict[int, dict[int, list[str]]] = {}
    for owner, (at, tensor) in zip(
        split_by_bytes([tensor.nbytes for _, tensor in items], settings.jobs), items, strict=True
    ):
        jobs.setdefault(owner, {}).setdefault(at, []).append(tensor.name)
    assignments = [
        Assignment(
            [dumps[at].task._replace(names=names) for at, names in job.items()],
            context.engine._replace(threads=resources.cpus),
            context.salvage,
            os.getcwd(),
            os.environ.get("CUDA_VISIBLE_DEVICES"),
        )
        for job in jobs.values()
    ]
    array = JobArray(settings, logs, resources)
    try:
        array.submit(run_assignment, assignments)
        for number, job in enumerate(jobs.values()):
            for at, names in job.items():
                dumps[at].logs |= dict.fromkeys(names, array.log_of(number))
        pause, running = 0.1, True
        while running:
            time.sleep(pause)
            pause = min(pause * 1.15, _LONGEST_POLL)
            running = array.any_running()
            mark_used(logs)
            context.listener.advance(sum(progress.collect() for progress in dumps))
    except BaseException:
        array.cancel()
        raise


def _last_log_line(log: str) -> str:
    with suppress(OSError, IndexError), open(log, errors="replace") as file:
        return f" ({shortened(file.read().strip().splitlines()[-1])})"
    return ""


def _outcome(progress: _DumpProgress) -> Scan[Any] | FileError:
    path, missing = progress.task.source.path, progress.missing()
    if not files_unchanged(progress.task.files):
        return DumpError(path, "changed while the jobs ran; try again once its writer has finished")
    if missing:
        files = some_of(paths_in(progress.task.files), 3)
        cause = (
            f"a job failed {_ATTEMPTS} times, leaving {counted(len(missing), 'tensor')} of {files} unmeasured"
        )
        log = progress.logs[missing[0].name]
        return DumpError(path, f"{cause}{_last_log_line(log)}; see {log}")
    return replace(progress.scan, results=[progress.results[tensor.name] for tensor in progress.scan.tensors])
