"""Reads DeepSpeed ZeRO's flat optimizer partitions as whole tensors, named after their parameters.

The model states file serves as the index: its `param_shapes` lists each flat group's parameters in stored order.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import TYPE_CHECKING

from gradtool.dumps.dump import SlicedTensor, Tensor
from gradtool.dumps.gather import as_one_slice
from gradtool.dumps.roles import Role
from gradtool.dumps.saved_state import Moment, SavedState
from gradtool.dumps.source import Source, common_name
from gradtool.errors import DumpError, FileError
from gradtool.formats.contents import read_contents
from gradtool.formats.header import Shape, Slice
from gradtool.storage import stores
from gradtool.storage.files import DumpFile

if TYPE_CHECKING:
    from gradtool.formats.pickled_tree import Tree, Value

MASTER = "fp32_param"  # the name suffix of a parameter's fp32 master weights
_FILE = re.compile(r"(.*?)(bf16_)?zero_pp_rank_([0-9]{1,9})_(mp_rank_[0-9]+)_optim_states\.pt", re.DOTALL)
_ROOT = "optimizer_state_dict."
_INNER = rf"{_ROOT}(?:base_optimizer_state|optimizer_state_dict)\."
_MASTERS = re.compile(rf"{_ROOT}(?:single_partition_of_fp32_groups|fp32_flat_groups)\.([0-9]+)")
_STATE = re.compile(rf"{_INNER}(?:state\.)?([0-9]+)\.(\w+)")
_GROUP_PARAM = re.compile(rf"({_INNER}param_groups\.[0-9]+\.)params\.[0-9]+")
_COUNT = re.compile(rf"{_ROOT}(.*\.)?partition_count(\.[0-9]+)?")

_Run = tuple[int, int, int]  # a rank, a position in its partition, and a number of elements


def join_zero_ranks(sources: Iterable[Source]) -> list[Source]:
    """Replaces each complete set of ZeRO rank files with one Source.

    The files stay separate dumps if one is missing or truncated, or if their sizes do not add up, as with 8-bit
    moments or with experts that are split over fewer ranks. Each `mp_rank` is a separate dump.
    """
    kept = dict.fromkeys(sources)
    families: dict[tuple[str, ...], dict[int, Source]] = defaultdict(dict)
    for source in kept:
        if found := _FILE.fullmatch(source.path):
            families[found.group(1, 2, 4)][int(found[3])] = source
    for (folder, _, part), ranks in families.items():
        models = (f"{folder}{prefix}{part}_model_states.pt" for prefix in ("", "zero_pp_rank_0_"))
        index = tuple(filter(stores.is_file, models))
        if len(index) == 1 and max(ranks) == len(ranks) - 1:
            paths = tuple(ranks[rank].path for rank in sorted(ranks))
            joined = ranks[0]._replace(path=common_name(paths), files=paths, indexes=index)
            with suppress(FileError):  # on failure, the files stay separate dumps
                open_partitions(joined)
                kept = {source: None for source in (*kept, joined) if source not in ranks.values()}
    return list(kept)


def open_partitions(source: Source) -> tuple[list[DumpFile], list[Tensor], SavedState]:
    def require(holds: object) -> None:
        if not holds:
            raise DumpError(source.path, f"its partitions do not fit the shapes in {source.indexes[0]}")

    model, *ranks = map(read_contents, (*source.indexes, *source.files))
    trees = [contents.tree for contents in (model, *ranks) if contents.tree and not contents.is_cut]
    require(len(trees) > len(ranks) and not any(tree.objects for tree in trees[1:]))
    saved, world_size = trees[1].values, len(ranks)
    # Experts are split over fewer ranks than the rest.
    counts = {count for tree in trees[1:] for key, count in tree.values.items() if _COUNT.fullmatch(key)}
    groups = _by_group([trees[0]], "param_shapes.")
    require(counts == {world_size} and not any(None in group.values() for group in groups.values()))
    # Checks only the names in the slice mappings: with round robin, their offsets are wrong.
    for number, mapped in _by_group(trees[1:], f"{_ROOT}param_slice_mappings.").items():
        require(mapped.keys() <= groups[number].keys())
    flats: dict[str, dict[str, list[Slice]]] = defaultdict(lambda: defaultdict(list))
    for piece in (piece for rank in ranks for piece in rank.slices):
        found = _STATE.fullmatch(piece.name) or _MASTERS.fullmatch(piece.name)
        require(found)  # no tensor may go unread
        assert found
        flats[found[1]][found[2] if found.re is _STATE else MASTER].append(piece)
    require(groups and flats.keys() == groups.keys())

    tensors: list[Tensor] = []
    moments: dict[str, Moment] = {}
    # Drops the values that describe flat groups, but keeps the config: elastic checkpoints have betas only there.
    values = {key: value for key, value in saved.items() if key.startswith("ds_config.")}
    for number, group in groups.items():
        shapes = {name: shape or () for name, shape in group.items()}
        sizes = list(map(math.prod, shapes.values()))
        if f"{_ROOT}fp32_flat_groups.0" in trees[1].tensors:
            runs, lengths = _stage3_layout(sizes, world_size)
        else:
            paddings = [
                saved.get(f"{_ROOT}param_alignment_paddings.{number}.{at}", 0) for at in range(len(sizes))
            ]
            runs, lengths = _flat_layout(
                sizes, [gap for gap in paddings if type(gap) is int and gap >= 0], world_size
            )
        require(len(runs) == len(sizes) and MASTER in flats[number])
        for kind, parts in flats[number].items():
            require(len(parts) == world_size and len({part.dtype for part in parts}) == 1)
            for part, allowed in zip(parts, lengths, strict=True):
                is_flat = part.shape in allowed and part.dtype.bits >= 16
                require(part.numel == 1 if kind == "step" else is_flat)
            for (name, shape), places in zip(shapes.items(), runs, strict=True):
                whole = parts[0] if kind == "step" else _gathered(parts, places, shape)
                tensors.append(whole._replace(name=f"{name}.{kind}"))
                moments[f"{name}.{kind}"] = Moment("", name, kind)
        values |= _optimizer_values(saved, number, shapes)
    require(len(moments) == len(tensors))
    state = SavedState(
        {tensor.name: tensor.shape for tensor in tensors},
        values,
        dict.fromkeys(moments, Role.OPTIMIZER),
        moments,
        bookkeeping=frozenset(name for name, moment in moments.items() if moment.kind == "step"),
        tied=frozenset(),
        objects={},
    )
    return [rank.file for rank in ranks], tensors, state


def _by_group(trees: Sequence[Tree], prefix: str) -> dict[str, dict[str, Shape | None]]:
    groups: dict[str, dict[str, Shape | None]] = defaultdict(dict)
    for tree in trees:
        for key in (key for key in tree.values if key.startswith(prefix)):
            number, _, name = key.removeprefix(prefix).partition(".")
            groups[number][name] = tree.sizes.get(key)
    return groups


def _stage3_layout(sizes: Sequence[int], world_size: int) -> tuple[list[list[_Run]], list[set[Shape]]]:
    """The layout of stage 3, which pads each parameter and splits it equally among the ranks.

    Returns each parameter's contiguous pieces, and the shapes that each rank's partition may have.
    """
    runs, at = [], 0
    for size in sizes:
        share = -(-size // world_size)
        runs.append(
            [(rank, at, min(share, size - rank * share)) for rank in range(world_size) if rank * share < size]
        )
        at += share
    return runs, [{(at,)}] * world_size


def _flat_layout(
    sizes: Sequence[int], paddings: Sequence[int], world_size: int
) -> tuple[list[list[_Run]], list[set[Shape]]]:
    """The layout of stages 1 and 2, which split the whole flat group into equal shares of even length.

    Returns the same as `_stage3_layout`. A partition may be saved with or without its padding.
    """
    total = sum(sizes) + sum(paddings)
    runs, at, share = [], 0, 2 * max(-(-total // (2 * world_size)), 1)
    for size, gap in zip(sizes, paddings, strict=False):
        ends = [at, *range(at - at % share + share, at + size, share), at + size]
        runs.append([(start // share, start % share, stop - start) for start, stop in pairwise(ends) if size])
        at += size + gap
    return runs, [{(share,), (min(max(total - rank * share, 0), share),)} for rank in range(world_size)]


def _gathered(parts: Sequence[Slice], runs: Sequence[_Run], shape: Shape) -> Tensor:
    first, slices, done = parts[0], [], 0
    for rank, at, count in runs or [(0, 0, 0)]:
        start = parts[rank].start + first.dtype.nbytes(at)
        slices.append(parts[rank]._replace(shape=(count,), start=start, offsets=(done,)))
        done += count
    return as_one_slice(SlicedTensor(first.name, first.dtype, (done,), tuple(slices)))._replace(shape=shape)


def _optimizer_values(
    saved: Mapping[str, Value], number: str, names: Iterable[str]
) -> Iterator[tuple[str, Value]]:
    """Yields a flat group's beta2 and step count, under the keys that an unsharded optimizer's state dict has."""
    members = (_GROUP_PARAM.fullmatch(key) for key, index in saved.items() if str(index) == number)
    owner = next((found[1] for found in members if found), "")
    # Fused optimizers count in a plain number, either in the state or in the group.
    counts = (
        count
        for key, count in saved.items()
        if (found := _STATE.fullmatch(key)) and found.groups() == (number, "step")
    )
    step = next(counts, saved.get(f"{owner}step"))
    if beta := saved.get(f"{owner}betas.1"):
        yield f"param_groups.{number}.betas.1", beta
    for at, name in enumerate(names):
        yield f"param_groups.{number}.params.{at}", name
        yield f"param_groups.{number}.param_names.{at}", name
        yield f"state.{name}.step", step
