"""Which of a run's saved files make one checkpoint, and at which step it was saved."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from gradtool.checkpoints.checkpoint import Checkpoint
from gradtool.dumps.dump import Dump
from gradtool.dumps.roles import Role
from gradtool.dumps.selection import Selection
from gradtool.dumps.source import Source
from gradtool.engines.base import Request
from gradtool.errors import FileError
from gradtool.execution.context import Context
from gradtool.execution.listener import Listener
from gradtool.execution.measure import Norms, measure_tensors
from gradtool.inventory import file_names
from gradtool.runs.run import Run
from gradtool.storage import stores
from gradtool.storage.file_cache import FileCache

_PART_OF_FOLDER = re.compile(r"((adapter|(diffusion_)?pytorch)_)?model(\.fp16)?|consolidated")
_STEP_FOLDER = re.compile(r"(tmp-)?(checkpoint|ckpt|(global_)?step|iter(ation)?)[-_=]?[0-9]+")
_THOUSANDS = re.compile(r"[0-9]k(?![a-z])")
_FEWEST_SAVED = 10  # a run's last checkpoint is no earlier than this part of it


class _ProgressOnly(Listener):
    """A checkpoint's counters and objects are no news, but reading it can take long."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener

    def at_dump(self, path: str, done: int, count: int) -> None:
        self._listener.at_dump(path, done, count)

    def expect(self, nbytes: int) -> None:
        self._listener.expect(nbytes)

    def advance(self, nbytes: int) -> None:
        self._listener.advance(nbytes)


def checkpoints_of(
    context: Context, roles: Mapping[Source, Role], run: Run, cache: FileCache | None
) -> list[Checkpoint]:
    """In step order, and those with no step last."""
    # Filters choose among gradients, and a checkpoint is sound only as a whole.
    context = replace(
        context, listener=_ProgressOnly(context.listener), selection=Selection(integers=True), salvage=False
    )
    found: dict[str, Checkpoint] = {}
    for source, role in sorted(roles.items(), key=lambda pair: pair[1] is not Role.WEIGHTS):
        if not all(map(stores.is_file, source.files)) and source.root is None:  # a pipe, which has been read
            continue
        home = _home_of(source)
        if role is Role.OPTIMIZER and home == source.path:
            home = next((path for path in found if _belong_together(path, home)), home)
        found.setdefault(home, Checkpoint(home, None, context, cache)).sources[source] = role
    series: dict[str, list[Checkpoint]] = {}
    for checkpoint in found.values():
        series.setdefault(re.sub(r"[0-9.]*[0-9]", "0", checkpoint.path), []).append(checkpoint)
    for alike in series.values():
        _place(alike, run)
    ordered = sorted(found.values(), key=lambda checkpoint: (checkpoint.step is None, checkpoint.step or 0))
    _mark_abandoned(ordered, run)
    for alike in series.values():
        kept = sorted(
            (one for one in alike if one.step is not None and not one.is_abandoned), key=ordered.index
        )
        for earlier, later in itertools.pairwise(kept):
            later.earlier = earlier
    return ordered


def _home_of(source: Source) -> str:
    """The folder that it shares with the rest of its checkpoint, or else the file itself."""
    if not (files := (*source.indexes, *source.files)):
        return stores.normal(source.path)
    if _is_named_for_a_step(files[0]):
        return source.path
    folders = [stores.normal(os.path.dirname(files[0]) or os.curdir)]
    root = stores.normal(source.root or folders[0])
    while folders[-1] != root and (above := os.path.dirname(folders[-1]) or os.curdir) != folders[-1]:
        folders.append(above)
    # DeepSpeed and FSDP put folders of their own into the Trainer's. A run's folder may have a number for any reason.
    for folder in reversed(folders):
        if _STEP_FOLDER.fullmatch(file_names.title(stores.absolute(folder))):
            return folder
    is_part = _PART_OF_FOLDER.fullmatch(file_names.title(files[0])) or files[0].endswith(
        file_names.DISTCP_METADATA
    )
    return folders[0] if is_part else source.path


def _is_named_for_a_step(path: str) -> bool:
    """Among checkpoints, `batch64` is a size."""
    return file_names.moment(path.lower().replace("batch", "")) != (None, None)


def _number_in(title: str) -> int | None:
    """The first that is no part of a score such as `acc0.93`."""
    found = re.search(r"(?<![0-9.])(?<!fp)(?<!bf)(?<!-v)[0-9]{1,18}(?![0-9]|\.[0-9])", title)
    return int(found[0]) if found else None


def _belong_together(weights: str, optimizer: str) -> bool:
    folder, numbers = (
        os.path.dirname(optimizer),
        [_number_in(file_names.title(path)) for path in (weights, optimizer)],
    )
    is_beside = os.path.dirname(weights) == folder and numbers[0] == numbers[1]
    return is_beside or (weights == (folder or os.curdir) and numbers[1] is None)


def _place(alike: list[Checkpoint], run: Run) -> None:
    """Sets the steps of checkpoints that are named alike. The 3 of `ckpt_3` may be a step, an epoch or a mere count."""
    by_epoch, reached = run.logging.unit == "epoch", int(run.axis[-1]) if len(run.axis) else 0
    names = [stores.absolute(checkpoint.path) for checkpoint in alike]
    numbers = [_loose_number(name) for name in names]
    highest = max((number for number in numbers if number is not None), default=0)
    for checkpoint, name, number in zip(alike, names, numbers, strict=True):
        stated = file_names.moment(name)[0] if by_epoch else _stated_step(checkpoint, name)
        saved = _saved_place(checkpoint, by_epoch=by_epoch) if stated is None else stated
        if saved is None:
            fits = highest <= reached + 1 if by_epoch else highest >= reached / _FEWEST_SAVED
            checkpoint.step = number if fits else None
        else:
            # An optimizer counts no skipped step and no micro-batch, so a name that is not far below it is the truer.
            is_count = not by_epoch and stated is None and number is not None and number >= saved / 2 > 1
            checkpoint.step = number if is_count else saved
        furthest = max((attempt.last_step for attempt in run.attempts), default=reached)
        if len(run.axis) and (checkpoint.step or 0) > _FEWEST_SAVED * (furthest + 1):  # of another run
            checkpoint.step = None


def _loose_number(path: str) -> int | None:
    if _is_named_for_a_step(path):
        return None if _THOUSANDS.search(file_names.title(path)) else file_names.stated_step(path)
    return None if stores.is_folder(path) else _number_in(file_names.title(path))


def _stated_step(checkpoint: Checkpoint, path: str) -> int | None:
    is_trainers = stores.is_file(os.path.join(checkpoint.path, "trainer_state.json"))
    return _loose_number(path) if is_trainers or re.search(r"step|iter", file_names.title(path)) else None


def _saved_place(checkpoint: Checkpoint, *, by_epoch: bool) -> int | None:
    for source in checkpoint.sources:
        dump = checkpoint.opened(source) if source.is_named_as_pickled else None
        if dump and dump.state:
            saved = dump.state.values.get("epoch") if by_epoch else dump.state.step
            if type(saved) is int:
                return saved
            if not by_epoch and (counted := _optimizer_steps(checkpoint.context, dump)) is not None:
                return counted
    return None


def _mark_abandoned(checkpoints: list[Checkpoint], run: Run) -> None:
    """An attempt usually saves over the checkpoints that it passes. But Lightning gives each a folder of its own."""
    if len(run.attempts) < 2:
        return
    began, ended = run.attempts[-1]
    version = max((_version_in(source.path) for source in run.inputs if source.role == "log"), default=-1)
    # A checkpoint may be numbered by the updates done, which is one more than a last step counted from 0.
    furthest = max(attempt.last_step for attempt in run.attempts) + 1
    for checkpoint in checkpoints:
        if checkpoint.step is not None and (checkpoint.step > began or began <= run.attempts[0].first_step):
            is_older = 0 <= _version_in(checkpoint.path) < version
            checkpoint.is_abandoned = is_older or ended + 1 < checkpoint.step <= furthest


def _version_in(path: str) -> int:
    return int(found[-1]) if (found := re.findall(r"version_([0-9]{1,9})", path)) else -1


def _optimizer_steps(context: Context, dump: Dump) -> int | None:
    moments = dump.state.moments if dump.state else {}
    counters = [
        tensor for tensor in dump.tensors if tensor.name in moments and moments[tensor.name].kind == "step"
    ]
    with suppress(FileError, ValueError):
        return int(
            max(
                one.max_abs for one in measure_tensors(context.local_runner, counters[:8], Norms(Request(())))
            )
        )
    return None
