"""Sorts the paths given as a run into journals, logs, dumps and checkpoints."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gradtool.dumps.discovery import discover
from gradtool.dumps.roles import Role, role_of_file
from gradtool.dumps.source import Source
from gradtool.formats import limits
from gradtool.inventory.file_names import APART, holds_tensors, is_journal
from gradtool.inventory.walk import Folder, walk
from gradtool.logs.finding import is_log
from gradtool.names import natural_key
from gradtool.runs.pickled_roles import roles_of_pickled
from gradtool.storage import stores
from gradtool.storage.urls import is_url

_SAVED_FIRST = {"config.json", "generation_config.json", "adapter_config.json", "README.md"}
_JOURNAL_START = b'{"gradtool_journal"'


class Inputs(NamedTuple):
    journals: list[str]
    logs: list[str]  # that were named
    folders: list[str]  # in which a log may lie
    dumps: list[Source]
    saved_state: dict[Source, Role]
    empty_folders: list[Source]  # with the error to give if nothing else is found in them
    walked: list[Folder]  # the folders, for `inventory.walk.log_files`

    @property
    def runs_apart(self) -> list[str]:
        """Folders of runs that found one of these journals taken."""
        homes = sorted(
            {os.path.dirname(journal) or os.curdir for journal in self.journals if not is_url(journal)}
        )
        names = ((home, name) for home in homes for name in sorted(stores.readable_names(home)))
        return [os.path.join(home, name) for home, name in names if name.startswith(APART)]


def sort_inputs(paths: Sequence[str], *, shards: bool, role: Role | None) -> Inputs:
    """`role` overrides what the dumps are recognised as."""
    folders = [path for path in paths if stores.is_folder(path)]
    texts = [path for path in paths if _is_text(path)]
    journals = [path for path in texts if _is_journal(path)]
    inputs = Inputs(
        journals, [path for path in texts if path not in journals], folders, [], {}, [], [*map(walk, folders)]
    )
    found = [journal for folder in folders for journal in _journals_below(folder)]
    journals += found
    # A model's index at the top of an output folder hides what lies below, so a recorder's folder is listed too.
    below = {os.path.dirname(journal) for journal in found} - set(map(stores.normal, folders))
    sources = discover([path for path in paths if path not in texts], shards=shards, everything=True)
    listed = {stores.normal(file) for source in sources for file in source.files}
    for source in [] if shards else discover(sorted(below)):
        if source.files and stores.normal(source.files[0]) not in listed:
            sources.append(source)
    pickled = roles_of_pickled([source for source in sources if source.is_named_as_pickled])
    for source in sources:
        files = (*source.indexes, *source.files)
        if not files and source.path in folders:
            inputs.empty_folders.append(source)
        elif (found_role := _role_of(source, role, pickled)) is Role.GRADIENTS:
            inputs.dumps.append(source)
        elif found_role:
            inputs.saved_state[source] = found_role
    # Beside safetensors or a journal, other files of gradients are likely copies of the same steps.
    if journals or not all(source.is_named_as_pickled for source in inputs.dumps):
        inputs.dumps[:] = [
            source for source in inputs.dumps if not (source.is_named_as_pickled and source.root)
        ]
    return inputs


def _role_of(source: Source, given: Role | None, pickled: Mapping[Source, Role | None]) -> Role | None:
    files = (*source.indexes, *source.files)
    if not files:  # a step that has lost its dump, or a checkpoint that was never filled
        if not _is_checkpoint_folder(source.path):
            return Role.GRADIENTS
        return Role.WEIGHTS if set(stores.readable_names(source.path)) <= _SAVED_FIRST else None
    if not source.is_named_as_pickled:
        return given or role_of_file(files[0])
    recognised = pickled[source]
    return recognised if recognised is Role.OPTIMIZER and source.root else given or recognised


def _is_text(path: str) -> bool:
    is_named_as_dump = holds_tensors(path) or path.lower().endswith(".index.json")
    return is_journal(path) or (stores.is_file(path) and not is_named_as_dump and is_log(path))


def _is_journal(path: str) -> bool:
    if is_journal(path):
        return True
    with stores.open_stream(path) as file:
        return file.read(len(_JOURNAL_START)) == _JOURNAL_START


def _journals_below(folder: str, depth: int = 0) -> Iterator[str]:
    try:
        entries = sorted(stores.entries(folder), key=lambda entry: natural_key(entry.name))
    except OSError:
        return
    journals = [
        stores.normal(entry.path) for entry in entries if not entry.is_folder and is_journal(entry.name)
    ]
    yield from journals
    # Only its dumps lie below a journal.
    for entry in entries if not journals and depth < limits.FOLDER_DEPTH else ():
        if entry.is_folder and not (entry.is_link or entry.name.startswith(".")):
            yield from _journals_below(entry.path, depth + 1)


def _is_checkpoint_folder(folder: str) -> bool:
    return any(word in os.path.basename(folder).lower() for word in ("checkpoint", "ckpt", "global_step"))
