"""One step's snapshots, which are several when ranks record apart."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradtool.runs.snapshot import Snapshot
from gradtool.runs.tensors import TensorIndex


class Step(NamedTuple):
    witness: Snapshot  # the one that speaks for the step
    peers: tuple[
        Snapshot, ...
    ] = ()  # ranks with gradients of their own for the same tensors, the loudest last
    stages: tuple[Snapshot, ...] = ()  # ranks that hold different tensors, as in a pipeline
    spoiled_ranks: tuple[int, ...] = ()  # those with nonfinite entries, unless all have them

    @property
    def parts(self) -> tuple[Snapshot, ...]:
        """The snapshots that together hold its gradients."""
        return self.stages or (self.witness,)

    @property
    def stored_norm(self) -> float:
        """The joint L2 norm of the finite entries, with the loss scale still in it."""
        if not self.stages:
            return self.witness.total.finite_norm(2)
        return math.hypot(*(stage.total.finite_norm(2) for stage in self.stages))

    @property
    def stored_peak(self) -> float:
        """Their largest magnitude."""
        if not self.stages:
            return self.witness.total.max_abs
        return max(stage.total.max_abs for stage in self.stages)

    @property
    def loudness(self) -> float:
        """The loudest rank's norm over the median rank's."""
        if not self.peers or self.witness.total.nonfinite:
            return 1.0
        usual = finite_norm(self.peers[(len(self.peers) - 1) // 2])
        return finite_norm(self.peers[-1]) / usual if usual else 1.0


def finite_norm(snapshot: Snapshot) -> float:
    return snapshot.total.finite_norm(2) / snapshot.divisor


def step_of(snapshots: Sequence[Snapshot], tensors: TensorIndex) -> Step:
    """The witness is the least spoiled bad snapshot, else the reduced gradients, else the median rank."""
    if len(snapshots) == 1:
        return Step(snapshots[0])
    reduced = [snapshot for snapshot in snapshots if snapshot.rank is None]
    ranks = sorted((snapshot for snapshot in snapshots if snapshot.rank is not None), key=finite_norm)
    ranks = [snapshot for snapshot in ranks if not snapshot.partial] or ranks
    are_peers = len(ranks) > 1 and all(tensors.hold_the_same(ranks[0], other) for other in ranks[1:])
    peers = tuple(ranks) if are_peers else ()
    stages = () if are_peers or reduced or len(ranks) == 1 else _stages(snapshots, tensors)
    if bad := [snapshot for snapshot in snapshots if snapshot.total.nonfinite]:
        witness = min(bad, key=lambda snapshot: (snapshot.rank is None, snapshot.total.nonfinite))
        spoiled = sorted(snapshot.rank for snapshot in bad if snapshot.rank is not None)
        are_some = are_peers and len(spoiled) < len(snapshots) - len(reduced)
        return Step(witness, peers, stages, tuple(spoiled) if are_some else ())
    if reduced:
        return Step(reduced[0], peers)
    first = min(ranks, key=lambda snapshot: snapshot.rank or 0)
    return Step(peers[(len(peers) - 1) // 2] if peers else first, peers, stages)


def _stages(snapshots: Sequence[Snapshot], tensors: TensorIndex) -> tuple[Snapshot, ...]:
    """A stage that several ranks have copies of counts once, by a spoiled copy if there is one."""
    stages: dict[tuple[object, ...], Snapshot] = {}
    for snapshot in sorted(snapshots, key=lambda snapshot: not snapshot.total.nonfinite):
        stages.setdefault((tuple(tensors.columns(snapshot)), snapshot.layout.shapes), snapshot)
    return tuple(stages.values())
