"""Finds the layer where a NaN or Inf began in the backward pass, from which gradients are nonfinite."""

from __future__ import annotations

import numpy as np

from gradtool.diagnosis.thresholds import ORIGIN_SHARE
from gradtool.layers.parts import is_norm, layer_of
from gradtool.runs.tensors import TensorIndex, TensorStats


def origin_layer(tensors: TensorIndex, figures: TensorStats) -> list[int]:
    """Returns the indices of the nonfinite tensors in the last layer that has any, the likeliest origin first.

    The order within a block is partly a guess. So a layer with only a few nonfinite entries is preferred to one
    that is nonfinite throughout.
    """
    names = tensors.names
    share = (figures.nan + figures.inf) / figures.numel
    bad: list[int] = np.flatnonzero(figures.bad).tolist()
    while len(bad) > 1 and _is_tied(tensors, figures, bad[-1], bad[:-1]):
        bad.pop()
    group = tensors.groups[bad[-1]]
    layers: dict[str, list[int]] = {}
    for column in bad:
        if tensors.groups[column] == group:
            layers.setdefault(layer_of(names[column]), []).append(column)
    suspects = list(layers.values())
    # A nonfinite norm layer cannot come after a finite layer, so its guessed position is wrong.
    while (
        len(suspects) > 1
        and is_norm(names[suspects[-1][0]])
        and any(
            figures.l2[column] > 0 and not figures.bad[column] and tensors.is_weight[column]
            for column in range(suspects[-2][-1], suspects[-1][0])
        )
    ):
        suspects.pop()
    last_share = share[suspects[-1]].min()
    if last_share >= 2 * ORIGIN_SHARE:
        suspects += [
            layer
            for layer in suspects
            if share[layer].max() <= ORIGIN_SHARE * last_share and not tensors.is_table[layer[0]]
        ]
    return sorted(suspects[-1], key=lambda column: (share[column], -len(tensors.shapes[column])))


def _is_tied(tensors: TensorIndex, figures: TensorStats, column: int, others: list[int]) -> bool:
    """Whether a tensor is an embedding saved under a second name, as `state_dict` does with a tied head."""
    return len(tensors.shapes[column]) == 2 and any(
        tensors.shapes[other] == tensors.shapes[column]
        and tensors.is_table[other]
        and all(figure[other] == figure[column] for figure in figures)
        for other in others
    )
