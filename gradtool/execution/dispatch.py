"""Sends a scan to this machine's threads, or to a cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gradtool.dumps.dump import Dump
from gradtool.dumps.source import Source
from gradtool.errors import FileError
from gradtool.execution.context import Context
from gradtool.execution.measure import Measure, Result
from gradtool.execution.scan import Scan, scan_locally


def scan_sources(
    context: Context, sources: Sequence[Source], measure_for: Callable[[Dump], Measure[Any, Result]]
) -> Iterator[Scan[Result] | FileError]:
    if context.cluster:
        from gradtool.execution.cluster import scan_on_cluster

        return scan_on_cluster(context, context.cluster, sources, measure_for)
    _ = context.runner  # reports a missing engine before anything is printed
    return scan_locally(context, sources, measure_for)
