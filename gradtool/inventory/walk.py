"""Walks a folder, on disk or at a URL, into a tree of files and folders with roles."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

from gradtool.errors import DumpError
from gradtool.formats import limits
from gradtool.inventory.roles import LOG_ROLES, FileRole, FolderRole, file_role, folder_role
from gradtool.names import natural_key
from gradtool.storage import stores
from gradtool.storage.files import reading

_MOST_TEXT_FILES = 200  # a folder with more holds captions or samples, not logs


class File(NamedTuple):
    path: str
    name: str
    role: FileRole
    reason: str
    is_regular: bool  # not a pipe or a broken link


@dataclass(eq=False)
class Folder:
    """A listed folder. Its files and subfolders are in natural order."""

    path: str
    role: FolderRole
    reason: str
    files: list[File] = field(default_factory=list)
    folders: list[Folder] = field(default_factory=list)
    is_listed: bool = False
    error: DumpError | None = None  # why it could not be listed

    def tree(self, *skipping: FolderRole) -> Iterator[Folder]:
        """Yields this folder and all below it, without the subtrees that have one of the `skipping` roles."""
        yield self
        for folder in self.folders:
            if folder.role not in skipping:
                yield from folder.tree(*skipping)

    def below(self, *skipping: FolderRole) -> Iterator[File]:
        """Yields the files of all the folders in `tree`."""
        return (file for folder in self.tree(*skipping) for file in folder.files)


def walk(path: str) -> Folder:
    """Lists each folder once. A symlink to a folder that is reached anyway is left out, which prevents loops."""
    top = Folder(path, *folder_role(path))
    seen = set(map(str, PurePath(stores.real(path)).parents))  # a link that leads up is a loop too
    # Queues of (folder, parent, depth). Symlinks come last, so that a folder is found by its real path.
    waiting: deque[tuple[Folder, Folder | None, int]] = deque([(top, None, 0)])
    links: deque[tuple[Folder, Folder | None, int]] = deque()
    while waiting or links:
        folder, parent, depth = (waiting or links).popleft()
        if parent and folder.role in (FolderRole.SKIPPED, FolderRole.SECOND_RUN):
            continue
        real = stores.real(folder.path)
        if parent and real in seen:
            parent.folders.remove(folder)
            continue
        seen.add(real)
        entries = _entries_of(folder, depth)
        folder.is_listed = folder.error is None
        names = [entry.name for entry in entries]
        for entry in entries:
            if entry.is_folder:
                folder.folders.append(Folder(entry.path, *folder_role(entry.path)))
                (links if entry.is_link else waiting).append((folder.folders[-1], folder, depth + 1))
            else:
                folder.files.append(
                    File(entry.path, entry.name, *file_role(entry.path, names), entry.is_file)
                )
    return top


def _entries_of(folder: Folder, depth: int) -> list[stores.Entry]:
    if depth > limits.FOLDER_DEPTH:
        cause = f"is more than {limits.FOLDER_DEPTH} folders deep; give a path closer to it"
        folder.error = DumpError(folder.path, cause)
        return []
    try:
        with reading(folder.path):
            return sorted(stores.entries(folder.path), key=lambda entry: natural_key(entry.name))
    except DumpError as error:
        folder.error = error
        return []


def log_files(top: Folder) -> Iterator[File]:
    """The files that may be logs, by their names."""
    for folder in top.tree(FolderRole.NO_LOGS):
        files = [file for file in folder.files if file.role in LOG_ROLES and file.is_regular]
        texts = {file for file in files if file.name.endswith((".txt", ".json"))}
        yield from (file for file in files if len(texts) <= _MOST_TEXT_FILES or file not in texts)
