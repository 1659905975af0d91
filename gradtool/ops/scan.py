"""Measures dump after dump, here or on a cluster. A bad one is handed on as its error."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from gradtool.dumps.discovery import Source
from gradtool.dumps.dump import Dump, Tensor
from gradtool.dumps.zero_tail import warn_of_zero_tails
from gradtool.errors import FileError
from gradtool.ops.context import Context
from gradtool.ops.measure import Measure, measure_tensors

Result = TypeVar("Result")


@dataclass(frozen=True)
class Scan(Generic[Result]):
    dump: Dump
    tensors: list[Tensor]  # the selected ones
    results: list[Result]
    notices: Sequence[str] = ()  # that opening and measuring it gave


def each_source(
    context: Context, sources: Sequence[Source], job: Callable[[Source], Result]
) -> Iterator[Result | FileError]:
    """One outcome for each source, in order."""
    for done, source in enumerate(sources):
        context.listener.at_dump(source.path, done, len(sources))
        try:
            yield job(source)
        except FileError as error:
            yield error


def scan_dump(context: Context, dump: Dump, measure: Measure[Any, Result]) -> Scan[Result]:
    tensors = context.measurable(dump)
    results = measure_tensors(context.runner, tensors, measure)
    dump.verify()
    warn_of_zero_tails(dump, context.listener.notify)
    return Scan(dump, tensors, results)


def scan_sources(
    context: Context, sources: Sequence[Source], measure_for: Callable[[Dump], Measure[Any, Result]]
) -> Iterator[Scan[Result] | FileError]:
    if context.cluster:
        from gradtool.ops.cluster import scan_on_cluster

        return scan_on_cluster(context, context.cluster, sources, measure_for)
    _ = context.runner  # a missing engine is reported before anything is printed

    def scan(source: Source) -> Scan[Result]:
        with context.listener.recording() as notices:
            dump = context.open(source)
            return replace(scan_dump(context, dump, measure_for(dump)), notices=notices)

    return each_source(context, sources, scan)
