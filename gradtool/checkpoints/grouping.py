"""Groups a run's saved files into checkpoints, and finds the step of each."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping
from dataclasses import replace

from gradtool.checkpoints.abandoned import Attempts, mark_abandoned
from gradtool.checkpoints.checkpoint import Checkpoint
from gradtool.dumps.roles import Role
from gradtool.dumps.selection import Selection
from gradtool.dumps.source import Source
from gradtool.execution.context import Context
from gradtool.execution.listener import Listener
from gradtool.inventory import file_names
from gradtool.inventory.roles import FolderRole, folder_role
from gradtool.storage import stores
from gradtool.storage.file_cache import FileCache

_PART_OF_FOLDER = re.compile(
    r"((adapter|(diffusion_)?pytorch)_)?model(\.fp16)?|consolidated|.*mp_+(model|optim)_states"
)
_THOUSANDS = re.compile(r"[0-9]k(?![a-z])")
_STEP_FACTOR = 10  # a checkpoint's number is its step only if within this factor of the log's last step


class _ProgressOnly(Listener):
    """Passes on progress and drops notices, since a checkpoint is expected to hold counters and other objects."""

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
    context: Context,
    roles: Mapping[Source, Role],
    attempts: Attempts,
    cache: FileCache | None,
    *,
    by_epoch: bool,
) -> list[Checkpoint]:
    """The run's checkpoints in step order, with those that have no step last."""
    # --include and --exclude choose among gradients. A checkpoint is always checked whole.
    context = replace(
        context, listener=_ProgressOnly(context.listener), selection=Selection(integers=True), salvage=False
    )
    found: dict[str, Checkpoint] = {}
    for source, role in sorted(roles.items(), key=lambda pair: pair[1] is not Role.WEIGHTS):
        if not all(map(stores.is_file, source.files)) and source.root is None:  # a pipe, which has been read
            continue
        path = _checkpoint_path(source)
        if role is Role.OPTIMIZER and path == source.path:
            path = next((known for known in found if _belong_together(known, path)), path)
        found.setdefault(path, Checkpoint(path, context, cache, by_epoch)).sources[source] = role
    series: dict[str, list[Checkpoint]] = {}
    for checkpoint in found.values():
        series.setdefault(file_names.series(checkpoint.path), []).append(checkpoint)
    for group in series.values():
        _assign_steps(group, attempts)
    ordered = sorted(found.values(), key=lambda checkpoint: (checkpoint.step is None, checkpoint.step or 0))
    mark_abandoned(ordered, attempts)
    for group in series.values():
        _link_neighbours(
            [
                checkpoint
                for checkpoint in group
                if checkpoint.step is not None and not checkpoint.is_abandoned
            ]
        )
    return ordered


def _link_neighbours(group: list[Checkpoint]) -> None:
    """Links each checkpoint to the previous and the next one. Each rank's files form their own chain."""
    ranks: dict[int | None, list[Checkpoint]] = {}
    for checkpoint in sorted(group, key=lambda checkpoint: checkpoint.step or 0):
        ranks.setdefault(file_names.stated_rank([checkpoint.path], ""), []).append(checkpoint)
    for of_rank in ranks.values():
        for earlier, later in itertools.pairwise(of_rank):
            later.earlier, earlier.later = earlier, later


def _checkpoint_path(source: Source) -> str:
    """The folder that a file shares with the rest of its checkpoint, or else the file's own path."""
    if not (file := source.first_file):
        return stores.normal(source.path)
    if _is_named_for_a_step(file):
        return source.path
    folders = [stores.normal(os.path.dirname(file) or os.curdir)]
    root = stores.normal(source.root or folders[0])
    while folders[-1] != root and (above := os.path.dirname(folders[-1]) or os.curdir) != folders[-1]:
        folders.append(above)
    # The outermost checkpoint folder counts, since DeepSpeed and FSDP put their own inside the Trainer's.
    for folder in reversed(folders):
        if folder_role(folder)[0] in (FolderRole.CHECKPOINT, FolderRole.STEP):
            return folder
    is_part = _PART_OF_FOLDER.fullmatch(file_names.title(file)) or file.endswith(file_names.DISTCP_METADATA)
    return folders[0] if is_part else source.path


def _is_named_for_a_step(path: str) -> bool:
    """Whether the name states a step or an epoch. In a checkpoint's name, `batch64` is a batch size."""
    return file_names.moment(path.lower().replace("batch", "")) != (None, None)


def _number_in(title: str) -> int | None:
    """The first number in a name that is no part of a score such as `acc0.93`, a dtype or a version."""
    found = re.search(r"(?<![0-9.])(?<!fp)(?<!bf)(?<!-v)[0-9]{1,18}(?![0-9]|\.[0-9])", title)
    return int(found[0]) if found else None


def _belong_together(weights: str, optimizer: str) -> bool:
    """Whether a weights file and an optimizer file are one checkpoint: same folder, same number."""
    folder, numbers = (
        os.path.dirname(optimizer),
        [_number_in(file_names.title(path)) for path in (weights, optimizer)],
    )
    is_beside = os.path.dirname(weights) == folder and numbers[0] == numbers[1]
    return is_beside or (weights == (folder or os.curdir) and numbers[1] is None)


def _assign_steps(group: list[Checkpoint], attempts: Attempts) -> None:
    """Sets the steps of checkpoints with one pattern of names.

    The 3 of `ckpt_3` may be a step, an epoch or a mere count, so it is used only if it fits the log.
    """
    ends = [last for _, last in attempts.extents]
    reached = ends[-1] if ends else 0
    numbers = [_loose_number(stores.absolute(checkpoint.path)) for checkpoint in group]
    highest = max((number for number in numbers if number is not None), default=0)
    fits = highest <= reached + 1 if group[0].by_epoch else highest >= reached / _STEP_FACTOR
    for checkpoint, number in zip(group, numbers, strict=True):
        step = _step_of(checkpoint, number)
        step = number if step is None and fits else step
        is_of_another_run = bool(ends) and (step or 0) > _STEP_FACTOR * (max(ends) + 1)
        checkpoint.step = None if is_of_another_run else step


def _step_of(checkpoint: Checkpoint, number: int | None) -> int | None:
    """The checkpoint's step: from its name if that states one, or else from the counters saved in it."""
    name = stores.absolute(checkpoint.path)
    if checkpoint.by_epoch:
        stated = file_names.moment(name)[0]
    else:
        is_trainers = stores.is_file(os.path.join(checkpoint.path, file_names.TRAINER_STATE))
        stated = number if is_trainers or re.search(r"step|iter", file_names.title(name)) else None
    if stated is not None:
        return stated
    saved = next(iter(checkpoint.saved_steps.values()), None)
    # An optimizer counts no skipped steps or micro-batches, so prefer the name's number unless it is far lower.
    is_count = (
        not checkpoint.by_epoch and saved is not None and number is not None and number >= saved / 2 > 1
    )
    return number if is_count else saved


def _loose_number(path: str) -> int | None:
    """The number in a checkpoint's name, which may or may not be its step."""
    if _is_named_for_a_step(path):
        return None if _THOUSANDS.search(file_names.title(path)) else file_names.stated_step(path)
    return None if stores.is_folder(path) else _number_in(file_names.title(path))
