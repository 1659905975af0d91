"""Turns command-line paths into Sources, one for each dump. Reads headers only where file names are not enough."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from gradtool.dumps.pickled_files import distributed_source, pickled_sources
from gradtool.dumps.roles import role_of_file
from gradtool.dumps.source import PIPES, Source, common_name
from gradtool.errors import DumpError
from gradtool.formats.header import read_header
from gradtool.formats.provenance import read_provenance
from gradtool.inventory import file_names
from gradtool.inventory.file_names import INDEX_SUFFIX, SUFFIX, is_journal
from gradtool.inventory.roles import TENSOR_ROLES, FileRole
from gradtool.inventory.walk import Folder, walk
from gradtool.names import natural_key, some_of
from gradtool.storage import stores
from gradtool.storage.files import OFFSETS_KEY, STDIN, reading

_COMPRESSED = re.compile(r"\.safetensors\.(gz|zst|xz|bz2|lz4)$")


def discover(
    paths: Sequence[str],
    *,
    shards: bool = False,
    everything: bool = False,
    notify: Callable[[str], None] | None = None,
    walked: Sequence[Folder] = (),
    by_rank: bool = False,
) -> list[Source]:
    """The dumps at these paths, in natural order.

    A folder that cannot be listed becomes a Source with an error, so that the other dumps are still processed. If a
    folder has safetensors files, its pickled checkpoints are left out unless `everything` is set. `shards` joins all
    the files into one dump. `walked` holds folders that the caller has already listed. `by_rank` keeps each ZeRO
    rank's file as its own Source, which avoids opening them.
    """
    everything = everything and not shards
    folders = {folder.path: folder for folder in walked}
    sources: list[Source] = []
    for path in sorted(paths, key=_path_order):
        if path != STDIN and stores.is_folder(path):
            found = _in_folder(folders.get(path) or walk(path), everything, notify)
            if not (by_rank or shards) and any(source.is_named_as_pickled for source in found):
                from gradtool.dumps.zero import join_zero_ranks

                found = sorted(join_zero_ranks(found), key=lambda source: natural_key(source.path))
            sources += found
        else:
            sources.append(_source_of_file(path))
    if not shards or not sources:
        return sources
    return [
        Source(
            " + ".join(paths) if len(paths) < 4 else common_name(paths),
            tuple(file for source in sources for file in source.files),
            tuple(index for source in sources for index in source.indexes),
            root=sources[0].root if len(paths) == 1 else None,
            joined=True,
            error=next((source.error for source in sources if source.error), None),
        )
    ]


def _path_order(path: str) -> bytes:
    # The shell numbers `<(a) <(b)` downwards, so those keep the order given.
    return b"" if path.startswith(PIPES) else natural_key(path)


def discover_one(path: str, *, shards: bool = False, notify: Callable[[str], None] | None = None) -> Source:
    first, *others = discover([path], shards=shards, notify=notify)
    if others:
        raise DumpError(
            path,
            f"holds {len(others) + 1:,} dumps, where one is needed; name one, or pass --shards to join them",
        )
    return first


def journals_in(folder: str) -> list[str]:
    with reading(folder):
        return sorted(
            (os.path.join(folder, name) for name in stores.names_in(folder) if is_journal(name)),
            key=natural_key,
        )


def _source_of_file(path: str) -> Source:
    """The Source for a file that was given by name."""
    folder = os.path.dirname(path) or os.curdir
    if os.path.basename(path) == file_names.DISTCP_METADATA:
        return distributed_source(folder, folder)
    if path.endswith(file_names.DISTCP_SUFFIX) or file_names.DISTCP_RANK_FILE.fullmatch(
        os.path.basename(path)
    ):
        cause = "is one rank's part of a distributed checkpoint; give its folder"
        return Source(path, error=DumpError(path, cause))
    if path.lower().endswith(".index.json"):
        return Source(path, indexes=(path,), root=os.path.dirname(path))
    return Source(path, (path,))


def _in_folder(top: Folder, everything: bool, notify: Callable[[str], None] | None) -> list[Source]:
    sources = list(_safetensors_in(top, top.path, everything))
    if everything or not any(source.first_file for source in sources):
        pickled = list(pickled_sources(top))
        # A step's folder without safetensors is not an error if it has a dump in another format.
        pickled_folders = [os.path.join(source.path, "") for source in pickled]
        sources = [
            source
            for source in sources
            if not (
                source.error
                and any(path.startswith(os.path.join(source.path, "")) for path in pickled_folders)
            )
        ]
        sources = [source._replace(is_among_all=everything) for source in (*sources, *pickled)]
    elif notify and (others := [os.path.relpath(source.path, top.path) for source in pickled_sources(top)]):
        notify(
            f"{top.path}: only the safetensors files are read; name these to read them too: {some_of(others)}"
        )
    sources.sort(key=lambda source: natural_key(source.path))
    return sources or [Source(top.path, error=_no_dumps_error(top))]


def _no_dumps_error(folder: Folder) -> DumpError:
    names = [file.name.lower() for file in folder.files]
    advice = ""
    if any(name.endswith((".npz", ".npy")) for name in names):
        advice = "; `gradtool convert` makes them from NumPy files"
    elif any(name.endswith((*file_names.TORCH_SUFFIXES, file_names.DISTCP_SUFFIX)) for name in names):
        advice = "; name one of its other files, or this folder alone"
    elif any(map(is_journal, names)):
        advice = ", only a journal; `gradtool timeline` and `diagnose` read that"
    return DumpError(folder.path, f"holds no {SUFFIX} files{advice}")


def _safetensors_in(folder: Folder, root: str, everything: bool) -> Iterator[Source]:
    if folder.error:
        yield Source(folder.path, error=folder.error)
        return
    files = {
        file.path: file.role
        for file in folder.files
        if file.role in TENSOR_ROLES and file.name.lower().endswith((SUFFIX, INDEX_SUFFIX))
    }
    indexes = [
        path
        for path in files
        if path.lower().endswith(INDEX_SUFFIX) and file_names.moment(path) == (None, None)
    ]
    if indexes:
        # A finished run keeps its final model here, and its checkpoints and recorded steps in subfolders.
        groups = [[index] for index in indexes]
        below = [inner for inner in folder.folders if everything and _holds_steps(inner)]
    else:
        by_step_and_role = _grouped(
            files, lambda path: (file_names.moment(path), role_of_file(path, files[path]))
        )
        groups = [group for same in by_step_and_role for group in _dumps_among(same)]
        below = [inner for inner in folder.folders if not (files and holds_consolidated_slices(inner.path))]
    nested = [source for inner in below for source in _safetensors_in(inner, root, everything)]
    # Compressed dumps cannot be read. They are listed so that they give an error and are not silently skipped.
    nested += [
        Source(path, (path,), root=root)
        for path, name, *_ in ([] if indexes else folder.files)
        if _COMPRESSED.search(name)
        and not name.startswith(".")
        and _COMPRESSED.sub(SUFFIX, path) not in files
    ]
    is_a_step = folder.path != root and file_names.stated_step(folder.path) is not None
    if is_a_step and not groups and not nested and folder.is_listed:
        yield Source(folder.path, root=root, error=_no_dumps_error(folder))
    for group in groups:
        is_index = group[0].lower().endswith(INDEX_SUFFIX)
        whole_folder = len(groups) == 1 and not nested and file_names.moment(group[0]) == (None, None)
        path = folder.path if whole_folder and (is_index or len(group) > 1) else common_name(group)
        yield Source(path, () if is_index else tuple(group), tuple(group) if is_index else (), root)
    yield from nested


def _holds_steps(top: Folder) -> bool:
    has_journal = any(file.role is FileRole.JOURNAL for file in top.below())
    return has_journal or any(file_names.stated_step(folder.path) is not None for folder in top.tree())


def holds_consolidated_slices(folder: str) -> bool:
    """Whether this is the `sharded/` folder, whose slices torch has consolidated into the parent folder."""
    if os.path.basename(folder) != "sharded":
        return False
    with reading(folder):
        return any(file_names.writer_of(name) for name in stores.names_in(folder))


def _grouped(paths: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for path in paths:
        groups.setdefault(key(path), []).append(path)
    return list(groups.values())


def _dumps_among(paths: list[str]) -> list[list[str]]:
    """Splits the files of one step into dumps."""
    if len(paths) == 1:
        return [paths]
    if indexes := [path for path in paths if path.lower().endswith(INDEX_SUFFIX)]:
        return [[index] for index in indexes]
    families = _grouped(paths, file_names.family)
    return [paths] if len(families) == 1 or _fit_together(paths) else families


def _fit_together(paths: list[str]) -> bool:
    """Whether the files form one dump: all hold slices with offsets, or no two share a tensor name."""
    seen: set[str] = set()
    steps = set()
    sliced = unsliced = 0
    repeats = False
    for path in paths:
        try:
            file, slices = read_header(path, salvage=True) if stores.is_file(path) else (None, [])
            record = read_provenance(file) if file else None
        except DumpError:
            continue  # reported when it is opened
        if file is None or record is None:
            continue
        steps.add(record.step)
        has_offsets = OFFSETS_KEY in file.metadata or record.boxes is not None
        sliced += has_offsets
        unsliced += not has_offsets
        repeats |= any(piece.name in seen for piece in slices)
        seen.update(piece.name for piece in slices)
        if (repeats and unsliced) or len(steps - {None}) > 1:
            return False
    return sliced > 0 or unsliced > 1
