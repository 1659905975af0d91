"""Combines one step's snapshots. There are several when ranks record separately."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradtool.runs.snapshot import Snapshot
from gradtool.runs.tensors import TensorIndex


class Step(NamedTuple):
    """All the snapshots of one step."""

    witness: Snapshot  # the snapshot that represents the step
    peers: tuple[Snapshot, ...] = ()  # data-parallel ranks' unreduced gradients, by ascending norm
    stages: tuple[Snapshot, ...] = ()  # ranks that hold different tensors, as in a pipeline
    nonfinite_ranks: tuple[int, ...] = ()  # ranks with nonfinite entries, unless all have them

    @property
    def parts(self) -> tuple[Snapshot, ...]:
        """The snapshots that together hold the step's gradients."""
        return self.stages or (self.witness,)

    @property
    def norm_over_median_rank(self) -> float:
        """The largest rank's norm over the median rank's."""
        if not self.peers or self.witness.total.nonfinite:
            return 1.0
        usual = finite_norm(self.peers[(len(self.peers) - 1) // 2])
        return finite_norm(self.peers[-1]) / usual if usual else 1.0


def finite_norm(snapshot: Snapshot) -> float:
    """The unscaled L2 norm of a snapshot's finite entries."""
    return snapshot.total.finite_norm(2) / snapshot.divisor


def step_of(snapshots: Sequence[Snapshot], tensors: TensorIndex) -> Step:
    """Builds a Step. It is represented by the nonfinite snapshot with the fewest bad entries, if there is one.

    Otherwise it is represented by the all-reduced gradients, or else by the median rank.
    """
    if len(snapshots) == 1:
        return Step(snapshots[0])
    reduced = [snapshot for snapshot in snapshots if snapshot.rank is None]
    ranks = sorted((snapshot for snapshot in snapshots if snapshot.rank is not None), key=finite_norm)
    ranks = [snapshot for snapshot in ranks if not snapshot.partial] or ranks
    are_peers = len(ranks) > 1 and all(tensors.have_same_tensors(ranks[0], other) for other in ranks[1:])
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
    """One snapshot for each pipeline stage. Of a stage's replicas, a nonfinite one is preferred."""
    stages: dict[tuple[object, ...], Snapshot] = {}
    for snapshot in sorted(snapshots, key=lambda snapshot: not snapshot.total.nonfinite):
        stages.setdefault((tuple(tensors.columns(snapshot)), snapshot.layout.shapes), snapshot)
    return tuple(stages.values())
