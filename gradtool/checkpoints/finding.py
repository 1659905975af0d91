"""Which of a run's saved files make one checkpoint, and at which step it was saved."""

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
    context: Context,
    roles: Mapping[Source, Role],
    attempts: Attempts,
    cache: FileCache | None,
    *,
    by_epoch: bool,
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
        found.setdefault(home, Checkpoint(home, context, cache, by_epoch)).sources[source] = role
    series: dict[str, list[Checkpoint]] = {}
    for checkpoint in found.values():
        series.setdefault(file_names.series(checkpoint.path), []).append(checkpoint)
    for alike in series.values():
        _place(alike, attempts)
    ordered = sorted(found.values(), key=lambda checkpoint: (checkpoint.step is None, checkpoint.step or 0))
    mark_abandoned(ordered, attempts)
    for alike in series.values():
        _link([one for one in alike if one.step is not None and not one.is_abandoned])
    return ordered


def _link(alike: list[Checkpoint]) -> None:
    """Sets their neighbours. The ranks' files of one step are none of each other."""
    ranks: dict[int | None, list[Checkpoint]] = {}
    for checkpoint in sorted(alike, key=lambda checkpoint: checkpoint.step or 0):
        ranks.setdefault(file_names.stated_rank([checkpoint.path], ""), []).append(checkpoint)
    for of_rank in ranks.values():
        for earlier, later in itertools.pairwise(of_rank):
            later.earlier, earlier.later = earlier, later


def _home_of(source: Source) -> str:
    """The folder that it shares with the rest of its checkpoint, or else the file itself."""
    if not (file := source.first_file):
        return stores.normal(source.path)
    if _is_named_for_a_step(file):
        return source.path
    folders = [stores.normal(os.path.dirname(file) or os.curdir)]
    root = stores.normal(source.root or folders[0])
    while folders[-1] != root and (above := os.path.dirname(folders[-1]) or os.curdir) != folders[-1]:
        folders.append(above)
    # DeepSpeed and FSDP put folders of their own into the Trainer's. A run's folder may have a number for any reason.
    for folder in reversed(folders):
        if folder_role(folder)[0] in (FolderRole.CHECKPOINT, FolderRole.STEP):
            return folder
    is_part = _PART_OF_FOLDER.fullmatch(file_names.title(file)) or file.endswith(file_names.DISTCP_METADATA)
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


def _place(alike: list[Checkpoint], attempts: Attempts) -> None:
    """Sets the steps of checkpoints that are named alike. The 3 of `ckpt_3` may be a step, an epoch or a mere count."""
    ends = [last for _, last in attempts.extents]
    reached = ends[-1] if ends else 0
    numbers = [_loose_number(stores.absolute(checkpoint.path)) for checkpoint in alike]
    highest = max((number for number in numbers if number is not None), default=0)
    fits = highest <= reached + 1 if alike[0].by_epoch else highest >= reached / _FEWEST_SAVED
    for checkpoint, number in zip(alike, numbers, strict=True):
        step = _step_of(checkpoint, number)
        step = number if step is None and fits else step
        is_of_another_run = bool(ends) and (step or 0) > _FEWEST_SAVED * (max(ends) + 1)
        checkpoint.step = None if is_of_another_run else step


def _step_of(checkpoint: Checkpoint, number: int | None) -> int | None:
    """From a name that calls it one, else from what it holds."""
    name = stores.absolute(checkpoint.path)
    if checkpoint.by_epoch:
        stated = file_names.moment(name)[0]
    else:
        is_trainers = stores.is_file(os.path.join(checkpoint.path, file_names.TRAINER_STATE))
        stated = number if is_trainers or re.search(r"step|iter", file_names.title(name)) else None
    if stated is not None:
        return stated
    saved = next(iter(checkpoint.saved_steps.values()), None)
    # An optimizer counts no skipped step and no micro-batch, so a name that is not far below it is the truer.
    is_count = (
        not checkpoint.by_epoch and saved is not None and number is not None and number >= saved / 2 > 1
    )
    return number if is_count else saved


def _loose_number(path: str) -> int | None:
    if _is_named_for_a_step(path):
        return None if _THOUSANDS.search(file_names.title(path)) else file_names.stated_step(path)
    return None if stores.is_folder(path) else _number_in(file_names.title(path))
