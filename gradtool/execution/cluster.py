"""Spreads a scan over a job array.

A tensor's result does not depend on what is measured with it, so any split gives the bits of a single machine.
Jobs leave their results as files named for the dump's fingerprint. Those files are the only record of what is
done: a retry, or a later run with any number of jobs, submits just the tensors that have none.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gradtool import __version__
from gradtool.dumps.dump import Dump, SlicedTensor, Tensor
from gradtool.dumps.source import Source
from gradtool.dumps.zero_tail import warn_of_zero_tails
from gradtool.engines.choice import GPU_LANES, EngineChoice
from gradtool.errors import DumpError, FileError, GradtoolError
from gradtool.execution.context import ClusterSettings, Context
from gradtool.execution.measure import Measure, measure_tensors
from gradtool.execution.scan import Scan, each_source
from gradtool.execution.schedulers import JobArray
from gradtool.execution.slurm import Needs
from gradtool.names import counted, shortened, some_of
from gradtool.storage.cache_folder import cache_folder, mark_used, trim_cache
from gradtool.storage.freshness import Fingerprint, on_any_node, paths_in, still_holds
from gradtool.storage.stores import absolute
from gradtool.storage.writer import write_file, writing

_ATTEMPTS = 3
_LONGEST_POLL = 10.0  # seconds
# A job's memory, in MB. The first two leave room for torch, and the last for reading a table of tensors.
_ON_CPU, _ON_GPU, _PER_THREAD, _PER_SLICE = 1024, 4096, 64, 1 / 256


class DumpTask(NamedTuple):
    """The tensors of one dump that a job is to measure."""

    source: Source
    files: Fingerprint
    measure: Measure[Any, Any]
    names: list[str]
    folder: str  # for the results


class Assignment(NamedTuple):
    tasks: list[DumpTask]
    engine: EngineChoice
    salvage: bool
    directory: str  # that the paths are relative to
    gpus: str | None  # our CUDA_VISIBLE_DEVICES


def run_assignment(assignment: Assignment) -> None:
    """What a job does."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it, and the job would outlive scancel
    os.chdir(assignment.directory)
    if os.environ.get("SUBMITIT_EXECUTOR") == "local":  # which hides every GPU
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update({} if assignment.gpus is None else {"CUDA_VISIBLE_DEVICES": assignment.gpus})
    context = Context(engine=assignment.engine, salvage=assignment.salvage)
    for task in assignment.tasks:
        try:
            dump, wanted = context.open_named(task.source), set(task.names)
            if on_any_node(dump.fingerprint or ()) != on_any_node(task.files):
                raise DumpError(dump.path, "is not the file that was there when the job was submitted")
            tensors = [tensor for tensor in dump.tensors if tensor.name in wanted]
            results = measure_tensors(context.runner, tensors, task.measure)
            dump.verify()
            named = {tensor.name: result for tensor, result in zip(tensors, results, strict=True)}
            write_file(
                os.path.join(task.folder, f"{os.urandom(8).hex()}.pickle"),
                pickle.dumps(named),
                overwrite=True,
            )
        except GradtoolError as error:
            print(error, file=sys.stderr)  # to the log, which the report names


@dataclass
class _Work:
    """One dump, as the submitting process holds it: without its slices, of which a run can have millions."""

    scan: Scan[Any]
    task: DumpTask
    slices: int  # how many it had
    results: dict[str, Any] = field(default_factory=dict)
    loaded: set[str] = field(default_factory=set)
    logs: dict[str, str] = field(default_factory=dict)  # of the last job that was given each tensor

    def missing(self) -> list[Tensor]:
        return [tensor for tensor in self.scan.tensors if tensor.name not in self.results]

    def collect(self) -> int:
        """Takes in new results, and returns the bytes that they stand for."""
        mark_used(self.task.folder)
        new = {name for name in os.listdir(self.task.folder) if name.endswith(".pickle")} - self.loaded
        waiting = self.missing() if new else []
        for name in new:
            self.loaded.add(name)
            try:
                with open(os.path.join(self.task.folder, name), "rb") as file:
                    self.results |= pickle.load(file)
            except Exception:  # whatever is wrong with it, its tensors are measured again
                continue
        return sum(tensor.nbytes for tensor in waiting if tensor.name in self.results)


def scan_on_cluster(
    context: Context,
    settings: ClusterSettings,
    sources: Sequence[Source],
    measure_for: Callable[[Dump], Measure[Any, Any]],
) -> Iterator[Scan[Any] | FileError]:
    folder = os.path.abspath(settings.work_folder or cache_folder("cluster"))
    with writing(folder):
        os.makedirs(folder, mode=0o700, exist_ok=True)
        logs = tempfile.mkdtemp(prefix="logs-", dir=folder)
    planned = list(each_source(context, sources, lambda source: _plan(context, source, measure_for, folder)))
    works = [work for work in planned if isinstance(work, _Work)]
    if reused := sum(work.collect() for work in works):
        context.listener.notify(f"reusing the results for {reused:,} bytes from {folder}")
    context.listener.at_dump(f"{settings.kind} jobs", 0, 1)
    context.listener.expect(sum(tensor.nbytes for work in works for tensor in work.missing()))
    for attempt in range(_ATTEMPTS):
        unfinished = [work for work in works if work.missing() and still_holds(work.task.files)]
        if not unfinished:
            break
        if attempt:
            context.listener.notify(
                f"jobs failed; trying what is missing of {counted(len(unfinished), 'dump')} again"
            )
        _attempt(context, settings, unfinished, logs, _needs(context.engine, unfinished, attempt))
    if not any(work.missing() for work in works):
        shutil.rmtree(logs, ignore_errors=True)
    trim_cache()
    return (_outcome(work) if isinstance(work, _Work) else work for work in planned)


def _plan(
    context: Context, source: Source, measure_for: Callable[[Dump], Measure[Any, Any]], folder: str
) -> _Work:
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
        os.makedirs(results, exist_ok=True)
    mark_used(results)
    light: Scan[Any] = Scan(
        replace(dump, tensors=[], files=()),
        [SlicedTensor(*tensor[:3], ()) for tensor in tensors],
        [],
        notices,
    )
    slices = sum(len(tensor.slices) for tensor in dump.tensors)
    return _Work(light, DumpTask(source, files, measure, [], results), slices)


def split_by_bytes(sizes: Sequence[int], jobs: int) -> list[int]:
    """The job for each item: consecutive stretches of about equal size. An item goes where its middle lies."""
    total, before, owners = max(sum(sizes), 1), 0, []
    for size in sizes:
        owners.append(min((2 * before + size) * jobs // (2 * total), jobs - 1))
        before += size
    return owners


def _needs(engine: EngineChoice, works: list[_Work], attempt: int) -> Needs:
    """Memory doubles with each attempt, since the lack of it may be what ended the last."""
    gpu = engine.device != "cpu"
    threads = engine.threads or (GPU_LANES if gpu else 1)
    slices = max(work.slices for work in works)  # a job has one dump open at a time
    megabytes = (_ON_GPU if gpu else _ON_CPU) + threads * _PER_THREAD + int(slices * _PER_SLICE)
    return Needs(threads, megabytes << attempt, gpu)


def _attempt(
    context: Context, settings: ClusterSettings, works: list[_Work], logs: str, needs: Needs
) -> None:
    items = [(at, tensor) for at, work in enumerate(works) for tensor in work.missing()]
    jobs: dict[int, dict[int, list[str]]] = {}
    for owner, (at, tensor) in zip(
        split_by_bytes([tensor.nbytes for _, tensor in items], settings.jobs), items, strict=True
    ):
        jobs.setdefault(owner, {}).setdefault(at, []).append(tensor.name)
    assignments = [
        Assignment(
            [works[at].task._replace(names=names) for at, names in job.items()],
            context.engine._replace(threads=needs.cpus),
            context.salvage,
            os.getcwd(),
            os.environ.get("CUDA_VISIBLE_DEVICES"),
        )
        for job in jobs.values()
    ]
    array = JobArray(settings, logs, needs)
    try:
        array.submit(run_assignment, assignments)
        for number, job in enumerate(jobs.values()):
            for at, names in job.items():
                works[at].logs |= dict.fromkeys(names, array.log_of(number))
        pause, running = 0.1, True
        while running:
            time.sleep(pause)
            pause = min(pause * 1.15, _LONGEST_POLL)
            running = array.any_running()
            mark_used(logs)
            context.listener.advance(sum(work.collect() for work in works))
    except BaseException:
        array.cancel()
        raise


def _last_words(log: str) -> str:
    with suppress(OSError, IndexError), open(log, errors="replace") as file:
        return f" ({shortened(file.read().strip().splitlines()[-1])})"
    return ""


def _outcome(work: _Work) -> Scan[Any] | FileError:
    path, missing = work.task.source.path, work.missing()
    if not still_holds(work.task.files):
        return DumpError(path, "changed while the jobs ran; try again once its writer has finished")
    if missing:
        files = some_of(paths_in(work.task.files), 3)
        cause = (
            f"a job failed {_ATTEMPTS} times, leaving {counted(len(missing), 'tensor')} of {files} unmeasured"
        )
        log = work.logs[missing[0].name]
        return DumpError(path, f"{cause}{_last_words(log)}; see {log}")
    return replace(work.scan, results=[work.results[tensor.name] for tensor in work.scan.tensors])
