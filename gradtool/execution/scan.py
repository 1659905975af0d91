"""Measures a sequence of dumps. A dump that fails yields its error, and the others are still measured."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, Generic, TypeVar

from gradtool.dumps.dump import Dump, Tensor
from gradtool.dumps.roles import Role
from gradtool.dumps.source import Source
from gradtool.dumps.zero_tail import warn_of_zero_tails
from gradtool.errors import FileError
from gradtool.execution.context import Context
from gradtool.execution.measure import Measure, measure_tensors

Result = TypeVar("Result")
_SMALL_DUMP = 64 << 20


@dataclass(frozen=True)
class Scan(Generic[Result]):
    """One dump's results: one for each selected tensor."""

    dump: Dump
    tensors: list[Tensor]  # the selected ones
    results: Sequence[Result]
    notices: Sequence[str] = ()  # raised while the dump was opened and measured


@dataclass(frozen=True)
class _PendingScan(Generic[Result]):
    finish: Callable[[], Scan[Result]]
    notices: list[str]
    overlapping: bool


def by_role(scans: Iterable[Scan[Result]]) -> Iterator[Scan[Result]]:
    """Splits each checkpoint's Scan into weights, gradients and optimizer state, so that no total mixes them."""
    for scan in scans:
        roles = list(map(scan.dump.role_of, scan.tensors)) if scan.dump.state else []
        if not any(roles):
            yield scan
            continue
        for role in (role for role in (*Role, None) if role in roles):
            kept = [tensor_role is role for tensor_role in roles]
            tensors, results = list(compress(scan.tensors, kept)), list(compress(scan.results, kept))
            yield Scan(replace(scan.dump, role=role), tensors, results, scan.notices)


def each_source(
    context: Context, sources: Sequence[Source], job: Callable[[Source], Result]
) -> Iterator[Result | FileError]:
    """Runs the job on each source in order, and yields its result or its FileError."""
    for done, source in enumerate(sources):
        context.listener.at_dump(source.path, done, len(sources))
        try:
            yield job(source)
        except FileError as error:
            yield error


def _begin(
    context: Context, dump: Dump, measure: Measure[Any, Result], *, overlap: bool
) -> Callable[[], Scan[Result]]:
    """Returns a function that finishes the scan. With `overlap`, measuring starts now, on another thread."""
    runner, tensors = context.runner, context.measurable(dump)
    job = partial(measure_tensors, tensors=tensors, measure=measure)
    wait = runner.start(job, sum(file.data_end for file in dump.files)) if overlap else partial(job, runner)

    def finish() -> Scan[Result]:
        results = wait()
        dump.verify()
        warn_of_zero_tails(dump, context.listener.notify)
        return Scan(dump, tensors, results)

    return finish


def scan_dump(context: Context, dump: Dump, measure: Measure[Any, Result]) -> Scan[Result]:
    return _begin(context, dump, measure, overlap=False)()


def scan_locally(
    context: Context, sources: Sequence[Source], measure_for: Callable[[Dump], Measure[Any, Result]]
) -> Iterator[Scan[Result] | FileError]:
    """Scans on this machine. A large dump uses all threads; small dumps get one each while more headers are read."""
    listener, threads = context.listener, context.runner.threads

    def begin(source: Source) -> _PendingScan[Result]:
        with listener.recording([]) as notices:
            dump = context.open_named(source)
            small = dump.fingerprint is not None and sum(file.data_end for file in dump.files) <= _SMALL_DUMP
            overlap = small and threads > 1 and len(sources) > 1
            return _PendingScan(_begin(context, dump, measure_for(dump), overlap=overlap), notices, overlap)

    def finish(pending: _PendingScan[Result] | FileError) -> Scan[Result] | FileError:
        if isinstance(pending, FileError):
            return pending
        try:
            with listener.recording(pending.notices):
                return replace(pending.finish(), notices=pending.notices)
        except FileError as error:
            return error

    waiting: deque[_PendingScan[Result] | FileError] = deque()
    for pending in each_source(context, sources, begin):
        waiting.append(pending)
        while len(waiting) > (
            2 * threads if isinstance(pending, _PendingScan) and pending.overlapping else 0
        ):
            yield finish(waiting.popleft())
    yield from map(finish, waiting)
