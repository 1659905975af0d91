"""Clips a sequence of dumps, such as the steps of a run."""

from __future__ import annotations

import copy
import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gradtool.dumps.discovery import journals_in
from gradtool.dumps.opening import open_dump
from gradtool.dumps.source import Source
from gradtool.errors import FileError
from gradtool.execution.context import Context
from gradtool.execution.scan import each_source
from gradtool.names import some_of
from gradtool.ops.clip import ClipReport, ClipSettings, clip_source
from gradtool.ops.destination import Destination
from gradtool.storage.stores import is_file
from gradtool.strategies import GlobalNorm


def clip_sources(
    context: Context, sources: Sequence[Source], settings: ClipSettings, destination: Destination | None
) -> Iterator[ClipReport | FileError]:
    """Clips each dump in turn. An adaptive strategy sees them in step order, with a separate state for each rank."""
    learns, notify = bool(settings.strategy.state_dict()), context.listener.notify
    step_and_rank = {source: _step_and_rank(source) if learns else (None, None) for source in sources}
    if any(step is not None for step, _ in step_and_rank.values()):
        if unnumbered := [source.path for source in sources if step_and_rank[source][0] is None]:
            notify(f"these dumps have no step number, so they are clipped last: {some_of(unnumbered)}")
        sources = sorted(
            sources, key=lambda source: math.inf if (step := step_and_rank[source][0]) is None else step
        )
    for root in dict.fromkeys(source.root for source in sources):
        if root and journals_in(root):
            rule = settings.strategy
            limit = f"{rule.max_norm:g}" if isinstance(rule, GlobalNorm) and settings.norm_type == 2 else "X"
            notify(
                f"{root}: clip sees only the steps that have dumps, which are often spikes; "
                f"`gradtool timeline {shlex.quote(root)} --max-norm {limit}` uses every step of the journal"
            )
    by_rank: dict[int | None, ClipSettings] = defaultdict(
        lambda: settings._replace(strategy=copy.deepcopy(settings.strategy))
    )
    return each_source(
        context,
        sources,
        lambda source: clip_source(context, source, by_rank[step_and_rank[source][1]], destination),
    )


def _step_and_rank(source: Source) -> tuple[int | None, int | None]:
    """A dump's step and rank, from its metadata. For a pipe, which can be read only once, they come from its name."""
    try:
        if all(map(is_file, source.files)):
            dump = open_dump(source, lambda _: None, salvage=True)
            return dump.step, dump.rank
    except FileError:
        pass  # reported later, when the dump is clipped
    return source.named_step_and_rank()
