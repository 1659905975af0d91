"""Parses file and folder names: the step, the rank, the shard number."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".tar")
TORCH_INDEX_SUFFIX = ".bin.index.json"
BATCHES = "gradtool-batches"  # the recorder's folder of saved batches
APART = "gradtool-apart-"  # prefix of the folder for a run that found the journal locked by another
TRAINER_STATE = "trainer_state.json"
DISTCP_METADATA, DISTCP_SUFFIX = ".metadata", ".distcp"
DISTCP_RANK_FILE = re.compile(r"__([0-9]+)(?:\.metadata|_[0-9]+\.distcp)")
PICKLED_SUFFIXES = (*TORCH_SUFFIXES, TORCH_INDEX_SUFFIX, DISTCP_METADATA)
JOURNAL = r"gradtool-journal(\.rank[0-9]+)?\.jsonl"
_SUFFIX = re.compile(
    "(" + "|".join(map(re.escape, (SUFFIX, INDEX_SUFFIX, TORCH_INDEX_SUFFIX, *TORCH_SUFFIXES))) + ")$"
)

_NUMBER = r"[-_=. ]?([0-9]{1,18})(?![0-9])"
_STEP = re.compile(r"(?:steps?|(?<![a-z])(?:iter|iteration|it|update))" + _NUMBER)
_LOOSE_STEP = re.compile(r"(?<![a-z])(?:checkpoint|ckpt|batch)" + _NUMBER)
_EPOCH = re.compile(r"epoch" + _NUMBER)
_RANK = re.compile(r"rank" + _NUMBER)
_PART = re.compile(r"(?<![0-9])(?<!step)(?<!step[-_])([0-9]{1,9})[-_]of[-_]([0-9]{1,9})(?![0-9])")
_WRITER = re.compile(r"^shard-([0-9]{1,9})-(?=model-)")  # torch.distributed.checkpoint's rank, from 1
_ANY_NUMBER = re.compile(r"(?<![0-9])(?<!fp)(?<!bf)(?<!\bf)(?<!_f)(?<!float)([0-9]{1,18})(?![0-9])")


def _stem(path: str) -> str:
    return _SUFFIX.sub("", os.path.basename(os.path.normpath(path)).lower())


def holds_tensors(path: str) -> bool:
    """Whether the name has the suffix of a tensor file or of an index of shards."""
    return _SUFFIX.search(path.lower()) is not None


def as_safetensors(path: str) -> str:
    return _SUFFIX.sub("", path) + SUFFIX


def _last(pattern: re.Pattern[str], text: str) -> int | None:
    found = pattern.findall(text)
    return int(found[-1]) if found else None


def stated_step(path: str) -> int | None:
    """The step, if the name calls it one or is nothing but a number."""
    stem = _PART.sub("", _stem(path))
    if re.fullmatch(r"[0-9]{1,18}", stem):
        return int(stem)
    step = _last(_STEP, stem)
    return _last(_LOOSE_STEP, stem) if step is None else step


def moment(path: str) -> tuple[int | None, int | None]:
    """The epoch and step that the name states. Files that differ in either are never shards of one dump."""
    return _last(_EPOCH, _stem(path)), stated_step(path)


def likely_step(names: list[str], folder: str) -> int | None:
    """The step that a dump's path states, or else its last number that is no rank, shard or dtype.

    `names` are the path's parts below `folder`. The folder's name counts only if it is nothing but a step.
    """
    stated = [step for name in names if (step := stated_step(name)) is not None]
    if stated:
        return stated[-1]
    outer = _stem(folder).removeprefix("global").lstrip("_-")
    if _STEP.fullmatch(outer) or _LOOSE_STEP.fullmatch(outer):
        return stated_step(outer)
    bare = [_RANK.sub("", _PART.sub("", _WRITER.sub("", _stem(name)))) for name in names]
    number = _last(_ANY_NUMBER, "/".join(bare))
    return stated_step(outer) if number is None and outer.isdecimal() else number


def stated_rank(names: list[str], folder: str) -> int | None:
    """The last `rankN` in the path's parts below `folder`, or in the folder's name if that is only a rank."""
    outer = [folder] if _RANK.fullmatch(_stem(folder)) else []
    return _last(_RANK, "/".join(map(_stem, [*outer, *names])))


def part_of(path: str) -> tuple[int, int] | None:
    """The shard's number and the shard count: (2, 5) for `model-00002-of-00005`."""
    match = _PART.search(_stem(path))
    return (int(match[1]), int(match[2])) if match else None


def writer_of(path: str) -> int | None:
    """The rank, from 1, in the name of a torch.distributed.checkpoint safetensors shard."""
    return _last(_WRITER, _stem(path))


def family(path: str) -> str:
    """A key that is equal for the numbered shards of one save."""
    return _PART.sub(r"*-of-\2", _WRITER.sub("shard-*-", _stem(path)))


def series(path: str) -> str:
    """A key that is equal for paths that differ only in their numbers, as a run's checkpoints do."""
    return re.sub(r"[0-9.]*[0-9]", "N", path)


def journal_name(rank: int | None) -> str:
    return "gradtool-journal.jsonl" if rank is None else f"gradtool-journal.rank{rank}.jsonl"


def journal_ranks(names: Iterable[str]) -> list[int]:
    """The ranks that have a journal of their own among these file names."""
    return [int(number) for name in names if is_journal(name) for number in re.findall("[0-9]+", name)]


def is_journal(path: str) -> bool:
    return re.fullmatch(JOURNAL, os.path.basename(path)) is not None


def title(path: str) -> str:
    """The name without suffix, shard and rank: `model` for `shard-00002-model-00001-of-00003.safetensors`."""
    return _RANK.sub("", _PART.sub("", _WRITER.sub("", _stem(path)))).strip("-_. ")


def plain_name(path: str) -> str:
    """The name in lower case, without a tensor file's shard and rank: `model.bin` for `model-00001-of-00003.bin`."""
    name = os.path.basename(path).lower()
    suffix = _SUFFIX.search(name)
    return (title(name) or "_") + suffix[0] if suffix and not name.startswith(".") else name
