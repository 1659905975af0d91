"""Sorts the paths given as a run into journals, logs, dumps and checkpoints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradtool.dumps.discovery import discover
from gradtool.dumps.roles import Role, role_of_file
from gradtool.dumps.source import Source
from gradtool.errors import FileError
from gradtool.inventory.file_names import holds_tensors, is_journal, series
from gradtool.inventory.roles import FileRole, FolderRole, file_role
from gradtool.inventory.walk import Folder, walk
from gradtool.logs.formats.detection import is_log
from gradtool.runs.dump_roles import role_by_keys
from gradtool.storage import stores

_JOURNAL_START = b'{"gradtool_journal"'
_PICKLED_ROLES = {
    FileRole.GRADIENTS: Role.GRADIENTS,
    FileRole.OPTIMIZER: Role.OPTIMIZER,
    FileRole.WEIGHTS: Role.WEIGHTS,
    FileRole.LIKELY_WEIGHTS: Role.WEIGHTS,
}


class Inputs(NamedTuple):
    """A run's files, by kind."""

    journals: list[str]
    logs: list[str]  # only those that the user named
    dumps: list[Source]
    saved_state: dict[Source, Role]
    empty_folders: list[Source]  # each has the error to give if the run has no log or journal either
    folders: list[Folder]  # those that the user named

    @property
    def second_runs(self) -> list[str]:
        """The folders of concurrent runs that found the journal locked, and recorded elsewhere."""
        folders = (folder for top in self.folders for folder in top.tree())
        return [
            folder.path for folder in folders if folder.role is FolderRole.SECOND_RUN and not folder.is_listed
        ]


def sort_inputs(paths: Sequence[str], *, shards: bool, role: Role | None) -> Inputs:
    """Sorts the paths, walking each folder once. `role` overrides the role that is detected for the dumps."""
    walked = [walk(path) for path in paths if stores.is_folder(path)]
    texts = [path for path in paths if _is_text(path)]
    journals = [path for path in texts if _is_journal(path)]
    logs = [path for path in texts if path not in journals]
    journals += [journal for folder in walked for journal in _journals_in(folder)]
    inputs = Inputs(journals, logs, [], {}, [], walked)
    others = [path for path in paths if path not in texts]
    sources = discover(others, shards=shards, everything=True, walked=walked, by_rank=True)
    for source, found in _roles_of(sources, walked, role).items():
        if not source.first_file and any(source.path == folder.path for folder in walked):
            inputs.empty_folders.append(source)
        elif found is Role.GRADIENTS:
            inputs.dumps.append(source)
        elif found:
            inputs.saved_state[source] = found
    # If there is no dump at all, a numbered folder with other files, as MLflow makes, is no missing dump.
    if not any(source.first_file for source in inputs.dumps):
        filled = {folder.path for top in walked for folder in top.tree() if folder.files or folder.folders}
        inputs.dumps[:] = [source for source in inputs.dumps if source.path not in filled]
    # Beside safetensors or a journal, torch.save gradients are probably copies of the same steps.
    if journals or not all(source.is_named_as_pickled for source in inputs.dumps):
        inputs.dumps[:] = [
            source for source in inputs.dumps if not (source.is_named_as_pickled and source.root)
        ]
    return inputs


def _roles_of(sources: list[Source], walked: list[Folder], given: Role | None) -> dict[Source, Role | None]:
    """Each source's role, or None if it is no part of the run. A file is opened only if its name does not tell."""
    folders = {folder.path: folder for top in walked for folder in top.tree()}
    named = {file.path: file.role for folder in folders.values() for file in folder.files}
    roles, unopened = dict[Source, Role | None](), []
    for source in sources:
        if (path := source.first_file) is None:
            roles[source] = _role_of_empty(folders.get(source.path))
        elif not source.is_named_as_pickled:
            roles[source] = given or role_of_file(path, named.get(path))
        else:
            try:
                found = _PICKLED_ROLES.get(named.get(path) or file_role(path)[0]) or role_by_keys(source)
            except FileError:
                found = given
                unopened += [] if given else [source]
            roles[source] = found if found is Role.OPTIMIZER and source.root else given or found
    # A file that cannot be opened gets the role of the files that are named like it.
    of_series = {series(source.path): role for source, role in roles.items() if source not in unopened}
    for source in unopened:
        roles[source] = of_series.get(series(source.path), None if source.root else Role.GRADIENTS)
    return roles


def _role_of_empty(folder: Folder | None) -> Role | None:
    """The role of a folder without tensors: a step whose dump is missing, or a checkpoint that was never written."""
    if folder is None or folder.role not in (FolderRole.CHECKPOINT, FolderRole.FOR_CHECKPOINTS):
        return Role.GRADIENTS
    is_unfilled = not folder.folders and all(file.role is FileRole.CONFIG for file in folder.files)
    return Role.WEIGHTS if is_unfilled else None


def _is_text(path: str) -> bool:
    is_named_as_dump = holds_tensors(path) or path.lower().endswith(".index.json")
    return is_journal(path) or (stores.is_file(path) and not is_named_as_dump and is_log(path))


def _is_journal(path: str) -> bool:
    if is_journal(path):
        return True
    with stores.open_stream(path) as file:
        return file.read(len(_JOURNAL_START)) == _JOURNAL_START


def _journals_in(folder: Folder) -> Iterator[str]:
    journals = [stores.normal(file.path) for file in folder.files if file.role is FileRole.JOURNAL]
    yield from journals
    # The subfolders of a recorder's folder hold only its dumps.
    for inner in () if journals else folder.folders:
        yield from _journals_in(inner)
