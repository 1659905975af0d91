"""Reads the settings files that a framework or script saved in a run's folder. No code in them is run."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from itertools import product
from typing import Any

from gradtool.errors import DumpError
from gradtool.formats.archive import Archive
from gradtool.formats.pickles import DICT, Node, read_pickle
from gradtool.inventory.walk import Folder
from gradtool.runs.secrets import environment_secrets
from gradtool.runs.settings import Setting, flat_settings, parsed, public_fields
from gradtool.storage import stores

_MOST_BYTES, _DEEPEST = 1 << 20, 4
_WORDS = {"true": True, "false": False, "null": None}


def _trainer_arguments(path: str) -> Any:
    """The fields of the pickled TrainingArguments in a training_args.bin."""
    file = stores.open_file(path)
    root, _ = read_pickle(Archive(file, 0, file.size or 0).read("data.pkl"))
    return {name: _unpickled(value, 0) for name, value in public_fields(root.fields()).items()}


def _unpickled(value: Any, depth: int) -> Any:
    """A pickled value as plain data: a dict, an enum's value, or else the object's class name."""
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
        """Ignores tags, such as those of the Python objects that Lightning writes, but parses numbers."""

        def construct_scalar(self, node: Any) -> Any:
            return node.value if node.style else _WORDS.get(node.value, parsed(node.value))

    try:
        return yaml.load(_text(path), Loader)
    except yaml.YAMLError as error:
        raise ValueError("is not valid YAML") from error


# The file name's pattern, the prefix of its settings, and its reader.
_FILES: tuple[tuple[str, str, Callable[[str], Any]], ...] = (
    (r"training_args\.bin", "args.", _trainer_arguments),
    (r"hparams\.yaml", "hparams.", _yaml),
    (r"(config|args)\.ya?ml", "config.", _yaml),
    (r"(config|args|hparams)\.json", "config.", lambda path: json.loads(_text(path))),
)


def saved_settings(folder: Folder, notify: Callable[[str], None]) -> dict[str, Setting]:
    """The settings saved below a folder. Of files with one name, the latest checkpoint's or version's is used."""
    paths = {file.name: file.path for file in folder.below() if file.is_regular}
    found: dict[str, Setting] = {}
    for (pattern, prefix, read), name in product(_FILES, paths):
        if not re.fullmatch(pattern, name):
            continue
        try:
            found |= flat_settings(read(path := paths[name]), prefix, environment_secrets())
        except (DumpError, OSError, ValueError, AttributeError, KeyError, RecursionError):
            notify(f"{path}: its settings cannot be read, so they are not compared")
    return found
