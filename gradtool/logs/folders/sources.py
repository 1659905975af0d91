"""The files below a folder that may be logs, grouped as one writer would have left them."""

from __future__ import annotations

import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from gradtool.logs.columns import SIGNALS, names_evaluation, quantity_of
from gradtool.names import natural_key
from gradtool.storage import stores

_DEEPEST = 7
_MOST_FOLDERS = 5000
_MOST_TEXT_FILES = 200  # a folder with more holds captions or samples, not logs
_FOREIGN_FOLDERS = re.compile(
    r"\..*|__pycache__|site-packages|node_modules|v?env|artifacts|code|media|params|tags|.*\.dist-info"
)
_FOREIGN_FILES = re.compile(
    r"\..*|gradtool-.*|(vocab|merges|requirements|readme|license|debug).*|.*(config|args|results?|summary)\.json"
    r"|.*(tokenizer|tokens[._]|metadata|prediction|generation).*\.json.*|.*\.index\.json",
    re.IGNORECASE,
)
_LOG_WORDS = re.compile(
    r"log|metric|histor|loss|train[-_i]|scalar|stats|out|progress|norm|step|wandb|-tag-", re.I
)
_SUFFIX = re.compile(
    r"\.(csv|tsv|jsonl|ndjson|json|out|log|err|txt)(\.gz)?$|^(std(out|err)|log)$|\.o[0-9]+$", re.I
)
_TABLE_SUFFIXES = ("csv", "tsv", "jsonl", "ndjson", "json")
_TIME = (
    r"[A-Z][a-z]{2}[0-9]{2}_[0-9]{2}-[0-9]{2}-[0-9]{2}[^/]*"  # TensorBoard's, with the host
    r"|[0-9]{4}-?[0-9]{2}-?[0-9]{2}(?:[-_T/ ][0-9]{2}[-_:]?[0-9]{2}(?:[-_:]?[0-9]{2})?)?(?:-[a-z0-9]{8}(?=/))?"
)
# What changes in a path when the same run starts again, or is written by another rank.
_START_MARKS = re.compile(
    rf"{_TIME}|(?<=version_)[0-9]+|(?<=slurm-)[0-9]+|(?<=rank)[-_.]?[0-9]+|(?<=[-_.o])[0-9]{{5,}}(?=\.(out|err|log)|$)"
)
# Folders that a logger makes inside a run's own.
_LOGGER_FOLDER = re.compile(
    r"(.*[-_])?(logs?|logger)|runs?|tb|tensorboard|tfevents|events|csv|wandb|files|mlruns|metrics|train|vis_data"
    r"|checkpoints?([-_].*)?|(final|best|last)([-_].*)?|.*\*.*|[0-9a-f]{32}|[0-9]{9,}",
    re.IGNORECASE,
)
_CHECKPOINT = re.compile(r"(tmp-)?checkpoint-.*")


class Writer(IntEnum):
    """Of two logs that tell as much, the later in this list is used."""

    PRINTED = 0
    MLFLOW = 1
    EVENTS = 2
    TABLE = 3
    TRAINER_STATE = 4


@dataclass(frozen=True)
class Source:
    writer: Writer
    paths: tuple[str, ...]
    home: tuple[str, ...]  # the folders that lead to its run's, without those that a logger makes
    is_named_as_log: bool


def sources_below(folder: str) -> list[Source]:
    groups: dict[tuple[Writer, str], list[str]] = defaultdict(list)
    above = ("metrics",) if os.path.basename(os.path.abspath(folder)) == "metrics" else ()  # MLflow's own
    for parts, names in _folders(folder):
        is_crowded = sum(name.endswith((".txt", ".json")) for name in names) > _MOST_TEXT_FILES
        for name in names:
            if (key := _group_of((*above, *parts), name)) and not (
                is_crowded and name.endswith((".txt", ".json"))
            ):
                groups[key].append(os.path.join(folder, *parts, name))
    return [
        Source(writer, tuple(paths), _home(writer, key), writer is not Writer.TABLE or _is_named_as_log(key))
        for (writer, key), paths in groups.items()
    ]


def _group_of(parts: tuple[str, ...], name: str) -> tuple[Writer, str] | None:
    """Files with the same key are one log."""
    if name == "trainer_state.json":
        return Writer.TRAINER_STATE, "/".join(
            [*(part for part in parts if not _CHECKPOINT.fullmatch(part)), name]
        )
    if "tfevents" in name:
        return Writer.EVENTS, _START_MARKS.sub("*", "/".join([*parts, "events"]))
    if _FOREIGN_FILES.fullmatch(name):
        return None
    if suffix := _SUFFIX.search(name):
        kind = (suffix[1] or "").lower()
        is_for_evaluation = names_evaluation(name) and "train" not in name
        if is_for_evaluation or (kind == "json" and not _is_named_as_log(name)):
            return None
        if "-tag-" in name:  # TensorBoard's exports, a file for each quantity
            run, _, tag = name.rpartition("-tag-")
            name = run if quantity_of(tag[: tag.index(".")]) in SIGNALS else name
        writer = Writer.TABLE if kind in _TABLE_SUFFIXES else Writer.PRINTED
        return writer, _START_MARKS.sub("*", "/".join([*parts, name]))
    if "metrics" in parts and "models" not in parts:
        depth = parts.index("metrics") + 1
        return Writer.MLFLOW, "/".join([*parts[:depth], "values"])
    return None


def is_named_as_printed(path: str) -> bool:
    suffix = _SUFFIX.search(os.path.basename(path))
    return bool(suffix and (suffix[1] or "").lower() not in _TABLE_SUFFIXES)


def _is_named_as_log(key: str) -> bool:
    return bool(_LOG_WORDS.search(key.rpartition("/")[2]))


def _home(writer: Writer, key: str) -> tuple[str, ...]:
    folders = key.split("/")[:-1]
    if writer is Writer.MLFLOW:  # below the experiment's folder and the run's
        folders = folders[:-3]
    return tuple(name for name in folders if not _LOGGER_FOLDER.fullmatch(name))


def _folders(top: str) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Each folder's path below the top, and its regular files. The nearest come first."""
    waiting: deque[tuple[str, ...]] = deque([()])
    seen: set[str] = set()
    while waiting and len(seen) < _MOST_FOLDERS:
        parts = waiting.popleft()
        path = os.path.join(top, *parts)
        if (real := stores.real(path)) in seen:
            continue
        seen.add(real)
        try:
            entries = sorted(stores.entries(path), key=lambda entry: (entry.is_link, natural_key(entry.name)))
            files = [entry.name for entry in entries if entry.is_file]
            below = [entry.name for entry in entries if entry.is_folder and not _is_foreign(entry.name)]
        except OSError:
            continue
        yield parts, files
        if len(parts) < _DEEPEST:
            waiting.extend((*parts, name) for name in below)


def _is_foreign(folder: str) -> bool:
    """Keras and `add_scalars` write their evaluations to a folder beside the training's."""
    return bool(
        _FOREIGN_FOLDERS.fullmatch(folder)
        or re.fullmatch(r"(?i)(.*loss_)?(e?val|valid(ation)?)|loss_test", folder)
    )
