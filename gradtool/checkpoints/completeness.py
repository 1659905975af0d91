"""Checks that a checkpoint has all its parts. A save that is killed between two files leaves each file intact."""

from __future__ import annotations

import os
import re
from collections import Counter

from gradtool.checkpoints.checkpoint import Checkpoint
from gradtool.checkpoints.scan import SecondMoment
from gradtool.dumps.roles import Role, is_buffer
from gradtool.dumps.slots import slots_of
from gradtool.inventory.file_names import series
from gradtool.names import natural_key, some_of

# DeepSpeed's ZeRO and verl save a file for each data-parallel rank.
_RANK = re.compile(r"(zero_pp_rank_|world_size_(?P<ranks>[0-9]+)_rank_)[0-9]+")
_PARTITION_COUNT = re.compile(r"optimizer_state_dict\.partition_count(\.[0-9]+)?")
# A model may gain a head or an adapter, and its optimizer may hold a loss's weights. Neither doubles the count.
_LEAST_SHARE = 0.5


def missing_part(checkpoint: Checkpoint) -> str | None:
    """A phrase that says what the checkpoint lacks, or None if it is complete."""
    if cut := next(filter(checkpoint.is_cut, checkpoint.state_files), None):
        return f"{os.path.basename(cut)} is cut short"
    if lacking := _missing_rank(checkpoint):
        return lacking
    # The oldest checkpoint is compared with the next one.
    for other in checkpoint.predecessors or filter(None, [checkpoint.later]):
        if lacking := _missing_file(checkpoint, other) or _missing_tensors(checkpoint, other):
            return lacking
    if any(source.is_partitioned for source in checkpoint.joined):  # ZeRO's files hold each trained weight
        return None
    names = checkpoint.names[Role.WEIGHTS]
    if 0 < len(names) < _LEAST_SHARE * (trained := len(checkpoint.figures.moments)):
        return f"its optimizer has state for {trained:,} weights, but it holds only {len(names):,}"
    return None


def _missing_rank(checkpoint: Checkpoint) -> str | None:
    ranks = _stated_ranks(checkpoint)
    kinds = Counter(_RANK.sub(r"\1*", name) for name in _file_names(checkpoint) if _RANK.search(name))
    for kind, count in kinds.items():
        if ranks and count < ranks:
            return f"it has {count} of the {ranks} files like {kind}"
    if (
        any(kind.endswith("model_states.pt") for kind in kinds)
        and Role.OPTIMIZER not in checkpoint.sources.values()
    ):
        return "it lacks the optim_states files, in which ZeRO stage 3 keeps the weights"
    return None


def _stated_ranks(checkpoint: Checkpoint) -> int | None:
    """The number of ranks that saved the checkpoint, from verl's file names or ZeRO's `partition_count`."""
    for source, role in checkpoint.sources.items():
        found = _RANK.search(os.path.basename(source.path))
        if found and found["ranks"]:
            return int(found["ranks"])
        if found and role is Role.OPTIMIZER and (dump := checkpoint.opened(source)) and dump.state:
            counts = (count for key, count in dump.state.values.items() if _PARTITION_COUNT.fullmatch(key))
            return max((count for count in counts if type(count) is int), default=None)
    return None


def _file_names(checkpoint: Checkpoint) -> list[str]:
    """The names of the checkpoint's files. An index stands for its shards, whose number may change."""
    paths = [source.first_file for source in checkpoint.sources if source.first_file]
    paths += [path for path in checkpoint.state_files if "rng" not in os.path.basename(path)]
    return [os.path.basename(path) for path in paths]


def _missing_file(checkpoint: Checkpoint, other: Checkpoint) -> str | None:
    present, expected = (Counter(map(series, _file_names(each))) for each in (checkpoint, other))
    for kind, count in sorted((expected - present).items()):
        if not present[kind]:
            return f"it has no file like {kind}, which {os.path.basename(other.path)} has"
        if not _stated_ranks(checkpoint):  # else it was resumed on fewer ranks
            return f"it lacks {count} of the files like {kind} that {os.path.basename(other.path)} has"
    return None


def _missing_tensors(checkpoint: Checkpoint, other: Checkpoint) -> str | None:
    """Describes the tensors that only the other checkpoint has. Goes by their count, as torch.compile renames them."""
    is_later = other is checkpoint.later
    share = _LEAST_SHARE if is_later else 1
    # An optimizer gains state as layers are unfrozen, so a later checkpoint's state proves nothing.
    for role in (Role.WEIGHTS,) if is_later else (Role.WEIGHTS, Role.OPTIMIZER):
        present, expected = checkpoint.names[role], other.names[role]
        has_part = present or (role is Role.WEIGHTS and Role.WEIGHTS.value in checkpoint.figures.read)
        if has_part and len(present) < len(expected) and len(present) <= share * len(expected):
            if _has_dropped_layers(checkpoint, other):
                return None
            lacking = sorted(expected - present, key=natural_key)
            tensors = f"{len(lacking):,} of the {len(expected):,} tensors"
            return f"it lacks {tensors} that {os.path.basename(other.path)} has: {some_of(lacking, 2)}"
    return None


def _has_dropped_layers(checkpoint: Checkpoint, earlier: Checkpoint) -> bool:
    """Whether the run dropped layers on purpose: most remain, and the optimizer gave up exactly as many weights."""
    now, before = (
        sum(not is_buffer(name) for name in each.names[Role.WEIGHTS]) for each in (checkpoint, earlier)
    )
    return _LEAST_SHARE * before < now < before and before - now == _trained(earlier) - _trained(checkpoint)


def _trained(checkpoint: Checkpoint) -> int:
    """The number of weights that the optimizer still updates. Adam's count stops for a weight with no gradient."""
    if steps := [SecondMoment._make(fields).steps for fields in checkpoint.figures.moments.values()]:
        return steps.count(max(steps))
    dumps = map(checkpoint.opened, checkpoint.sources)
    return sum(len(slots_of(dump.state)) for dump in dumps if dump and dump.state)
