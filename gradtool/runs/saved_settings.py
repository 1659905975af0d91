"""Reads the arguments that a framework or a script saved in a run's folder. Nothing in them is run."""

from __future__ import annotations

import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

from gradtool.errors import DumpError
from gradtool.formats.pickles import DICT, Node, read_pickle
from gradtool.inventory.walk import Folder
from gradtool.runs.settings import Setting, flat_settings, parsed, public_fields
from gradtool.storage import stores

_MOST_BYTES, _DEEPEST = 1 << 20, 4
_WORDS = {"true": True, "false": False, "null": None}


def _trainer_arguments(path: str) -> Any:
    with stores.open_stream(path) as file, zipfile.ZipFile(file) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        root, _ = read_pickle(archive.open(name).read(_MOST_BYTES))
    return {name: _unpickled(value, 0) for name, value in public_fields(root.fields()).items()}


def _unpickled(value: Any, depth: int) -> Any:
    if type(value) is not Node:
        return value
    if value.name == DICT and depth < _DEEPEST:
        return {name: _unpickled(member, depth + 1) for name, member in list(value.fields().items())[:30]}
    is_enum = type(value.arguments) is tuple and list(map(type, value.arguments)) == [str]
    return value.arguments[0] if is_enum else value.name.rpartition(".")[2]  # type: ignore[index]


def _text(path: str) -> bytes:
    with stores.open_stream(path) as file:
        return file.read(_MOST_BYTES)


def _yaml(path: str) -> Any:
    import yaml

    class Loader(yaml.BaseLoader):  # type: ignore[misc]
        """It ignores tags, such as those of the Python objects that Lightning writes. Numbers stay numbers."""

        def construct_scalar(self, node: Any) -> Any:
            return node.value if node.style else _WORDS.get(node.value, parsed(node.value))

    try:
        return yaml.load(_text(path), Loader)
    except yaml.YAMLError as error:
        raise ValueError("is not valid YAML") from error


# A file's name, the start of its settings' names, and its reader.
_FILES: tuple[tuple[str, str, Callable[[str], Any]], ...] = (
    (r"training_args\.bin", "args.", _trainer_arguments),
    (r"hparams\.yaml", "hparams.", _yaml),
    (r"(config|args)\.ya?ml", "config.", _yaml),
    (r"(config|args|hparams)\.json", "config.", lambda path: json.loads(_text(path))),
)


def saved_settings(folder: Folder, notify: Callable[[str], None]) -> dict[str, Setting]:
    """Of several files with one name, the last counts: that of the latest checkpoint or version."""
    found: dict[str, Setting] = {}
    for path, prefix, read in _files_in(folder):
        try:
            found |= flat_settings(read(path), prefix)
        except (
            DumpError,
            OSError,
            ValueError,
            AttributeError,
            StopIteration,
            RecursionError,
            zipfile.BadZipFile,
        ):
            notify(f"{path}: its settings cannot be read")
    return found


def _files_in(folder: Folder) -> Iterator[tuple[str, str, Callable[[str], Any]]]:
    paths = {os.path.basename(file.path): file.path for file in folder.below() if file.is_regular}
    for pattern, prefix, read in _FILES:
        yield from ((path, prefix, read) for name, path in paths.items() if re.fullmatch(pattern, name))
