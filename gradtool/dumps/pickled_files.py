"""Finds the torch.save files and distributed checkpoints below a folder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from gradtool.dumps.source import Source, common_name
from gradtool.errors import DumpError
from gradtool.formats.sniff import SNIFF_BYTES, convertible_kind
from gradtool.inventory import file_names
from gradtool.inventory.roles import TENSOR_ROLES, FolderRole
from gradtool.inventory.walk import Folder
from gradtool.names import natural_key
from gradtool.storage.stores import open_file


def pickled_sources(top: Folder) -> Iterator[Source]:
    """Yields a Source for each torch.save file and distcp folder. Unlistable folders are reported elsewhere."""
    root = top.path
    for folder in top.tree(FolderRole.COPIES):
        names = [file.name for file in folder.files if file.is_regular]
        if is_distributed(names):
            yield distributed_source(folder.path, root, names)
        paths = [file.path for file in folder.files if file.role in TENSOR_ROLES and file.is_regular]
        indexes = [path for path in paths if path.lower().endswith(file_names.TORCH_INDEX_SUFFIX)]
        yield from (Source(index, indexes=(index,), root=root) for index in indexes)
        families: dict[str, list[str]] = {}
        for path in filter(_is_torch_save, paths):
            if not file_names.part_of(path):
                yield Source(path, (path,), root=root)
            elif not indexes:
                families.setdefault(file_names.family(path), []).append(path)
        yield from (Source(common_name(parts), tuple(parts), root=root) for parts in families.values())


def is_distributed(names: list[str]) -> bool:
    """Whether a folder with these files is a distcp checkpoint. A `.metadata` beside safetensors is not one."""
    is_alone = file_names.DISTCP_METADATA in names and not any(
        name.endswith(file_names.SUFFIX) for name in names
    )
    return is_alone or any(name.endswith(file_names.DISTCP_SUFFIX) for name in names)


def distributed_source(
    folder: str, root: str, names: Sequence[str] = (file_names.DISTCP_METADATA,)
) -> Source:
    """The Source for a distcp folder with these files. As in torch, `.metadata` overrides per-rank metadata."""
    shared = file_names.DISTCP_METADATA
    by_rank = [
        name for name in names if name.endswith(shared) and file_names.DISTCP_RANK_FILE.fullmatch(name)
    ]
    metadata = sorted(by_rank, key=natural_key) if by_rank and shared not in names else [shared]
    cause = f"has no {shared}, which is written last: the save did not finish, or a copy lacks it"
    error = None if metadata[0] in names else DumpError(folder, cause)
    return Source(
        folder, indexes=tuple(os.path.join(folder, name) for name in metadata), root=root, error=error
    )


def _is_torch_save(path: str) -> bool:
    """Whether torch.save wrote the file, or began to. The suffix is not enough: token data is `.bin` too."""
    name = os.path.basename(path).lower()
    if not name.endswith(file_names.TORCH_SUFFIXES):
        return False
    try:
        start = open_file(path).read(0, SNIFF_BYTES)
    except DumpError:
        return True  # reported when it is opened
    is_unfinished = not start.strip(b"\0") or (
        b"PK\x03\x04".startswith(start[:4]) and len(start) < SNIFF_BYTES
    )
    return convertible_kind(start) == "torch" or (
        is_unfinished and (not name.endswith((".bin", ".tar")) or "model" in name)
    )
