"""One rank's evidence about a spike, and how the journal merges the stability signals of a model's ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradtool.recorder.stability.shares import shares_of
from gradtool.runs.snapshot import Layout
from gradtool.runs.stability import SampleShare, Span, SpikeRecord, StepStability, rounded
from gradtool.signals import Floats

_LISTED = 8  # samples named in the journal


class RankSpike(NamedTuple):
    rank: int | None
    inputs: str | None  # the batch's checksum, which is equal on tensor-parallel ranks
    record: SpikeRecord  # without the shares
    squares: Floats | None = None  # this and `weights` are as in SampleSquares
    weights: Floats | None = None
    details: Mapping[int, tuple[Span | None, int | None]] = {}  # each top sample's token range and hash


class SpikeMerger:
    """Merges the ranks' evidence into one SpikeRecord. Sample hashes are left out, as one could reveal a short text."""

    def __init__(self) -> None:
        # By sample hash, the first step at which it had the largest share.
        self._first_steps: dict[int, int] = {}

    def merge(self, step: int, parts: Sequence[RankSpike]) -> SpikeRecord | None:
        distinct = {part.inputs or part.rank: part for part in reversed(parts)}
        known = [(part, part.squares) for part in reversed(distinct.values()) if part.squares is not None]
        known = [(part, squares) for part, squares in known if len(squares) == len(known[0][1])]
        weights = known[0][0].weights if known else None
        shares = None if weights is None else shares_of(np.hstack([squares for _, squares in known]), weights)
        if shares is None:
            return parts[0].record if parts else None
        owners = [(part, sample) for part, squares in known for sample in range(squares.shape[1])]
        order = np.argsort(-shares, kind="stable")[:_LISTED].tolist()
        part, sample = owners[int(order[0])]
        span, sample_hash = part.details.get(sample, (None, None))
        return part.record._replace(
            samples=len(shares),
            largest=tuple(
                SampleShare(owners[at][0].rank, owners[at][1], rounded(shares[at]) or 0) for at in order
            ),
            median_share=rounded(np.sort(shares)[(len(shares) - 1) // 2]) or 0,
            span=span,
            first_led_at=None if sample_hash is None else self._first_steps.setdefault(sample_hash, step),
        )


@np.errstate(all="ignore")
def with_update(stability: StepStability, weights: Floats, layout: Layout) -> StepStability:
    """Adds the update's total norm, and its largest ratio to a matrix's norm. `weights` is `WeightSums.figures()`."""
    sizes, _, updates = weights
    if np.isnan(updates).all():
        return stability
    ratios = np.where(layout.is_matrix & (sizes > 0), np.nan_to_num(updates / sizes), 0)
    at = int(ratios.argmax())
    stability = stability._replace(update_norm=rounded(float(np.sqrt(np.nansum(updates * updates)))))
    if not ratios[at]:
        return stability
    return stability._replace(update_ratio=rounded(ratios[at]), update_ratio_in=layout.names[at])


def with_prefix(stability: StepStability, prefix: str) -> StepStability:
    """Adds a pipeline stage's prefix to the tensor names."""
    logits = stability.attention_logits
    return stability._replace(
        moment_ratio_in=tuple(prefix + name for name in stability.moment_ratio_in),
        attention_logits=logits and {prefix + name: value for name, value in logits.items()},
        logsumexp_in=stability.logsumexp_in and prefix + stability.logsumexp_in,
    )
