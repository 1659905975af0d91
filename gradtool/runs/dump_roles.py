"""Tells weights and optimizer state from gradients by a dump's contents, where its name does not."""

from __future__ import annotations

import math
import os
import statistics
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from gradtool.dumps.opening import open_dump
from gradtool.dumps.roles import Role, is_optimizer_state
from gradtool.dumps.source import Source
from gradtool.inventory import file_names
from gradtool.inventory.roles import FileRole, file_role
from gradtool.layers.parts import is_norm
from gradtool.names import counted
from gradtool.runs.snapshot import Layout, Snapshot

# Limits on evenness, the mean magnitude over the RMS: 1 if all entries are one size, 0.8 for normal noise.
_EVEN, _NOISY = 0.93, 0.88
_LONG_TAILED = 0.74
_FEWEST_ENTRIES = 16


class _Kinds(NamedTuple):
    """The kinds of tensors in a layout. The lists hold positions."""

    gains: list[int]  # of normalization layers
    matrices: list[int]
    non_optimizer: list[int]
    has_buffers: bool
    has_model: bool  # it has `model.*` tensors beside optimizer state


@lru_cache(maxsize=16)
def _kinds_in(layout: Layout) -> _Kinds:
    sizable = [at for at, shape in enumerate(layout.shapes) if math.prod(shape) >= _FEWEST_ENTRIES]
    return _Kinds(
        [at for at in sizable if is_norm(layout.names[at]) and layout.names[at].endswith("weight")],
        [at for at in sizable if len(layout.shapes[at]) > 1],
        [at for at, name in enumerate(layout.names) if not is_optimizer_state(name)],
        any(name.endswith(".running_var") for name in layout.names),
        any(map(is_optimizer_state, layout.names))
        and any(name.startswith(("model.", "state_dict.", "model_state")) for name in layout.names)
        and not any("grad" in name for name in layout.names),
    )


def role_by_figures(source: Source, snapshot: Snapshot) -> Role:
    """Whether a measured dump holds gradients, weights or optimizer state.

    A norm layer's gains start at 1 and stay much alike, unlike any gradient. A dump with buffers holds weights.
    """
    layout = snapshot.layout
    if layout.ordered:  # gradtool saved it
        return Role.GRADIENTS
    kinds = _kinds_in(layout)
    if layout.names and not kinds.non_optimizer:
        return Role.OPTIMIZER
    l1, l2 = map(snapshot.columns().__getitem__, ("l1", "l2"))

    def evenness(positions: list[int]) -> float:
        shares = [l1[at] / l2[at] / math.sqrt(math.prod(layout.shapes[at])) for at in positions if l2[at]]
        return statistics.median(shares) if shares else math.nan

    has_gains = evenness(kinds.gains) > _EVEN and evenness(kinds.matrices) < _NOISY
    # A gradient matrix is a sum of outer products, so it has long tails. If it holds NaN, the name decides.
    is_checkpoint = (
        file_role(source.first_file or "", ())[0] is FileRole.LIKELY_WEIGHTS
        and len(kinds.matrices) > 1
        and not evenness(kinds.matrices) < _LONG_TAILED
    )
    return (
        Role.WEIGHTS if kinds.has_buffers or has_gains or is_checkpoint or kinds.has_model else Role.GRADIENTS
    )


def role_by_keys(source: Source) -> Role | None:
    """The role of a torch.save file or distributed checkpoint, by its keys. None for other data, such as a batch."""
    dump = open_dump(source, lambda _: None, salvage=True)
    if roles := set(dump.state.roles.values()) if dump.state else set():
        return next(role for role in (Role.WEIGHTS, Role.OPTIMIZER, Role.GRADIENTS) if role in roles)
    is_a_step = any(file_names.stated_step(part) is not None for part in source.path.split(os.sep)[-2:])
    has_parameters = any(tensor.name.endswith(("weight", "bias")) for tensor in dump.tensors)
    return Role.GRADIENTS if source.root is None or (is_a_step and has_parameters) else None


def gradients_in(snapshot: Snapshot, notify: Callable[[str], None]) -> Snapshot:
    """The snapshot without any optimizer state that was saved in the same file."""
    layout = snapshot.layout
    kept = None if layout.ordered else _kinds_in(layout).non_optimizer
    if kept is None or len(kept) == len(layout.names):
        return snapshot
    notify(f"{snapshot.path}: left out {counted(len(layout.names) - len(kept), 'tensor')} of optimizer state")
    return snapshot.subset(layout.subset(kept), kept)
