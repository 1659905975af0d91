"""The base of adapters for frameworks that keep a rank's part of each gradient in a plain tensor or flat buffer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gradtool.errors import UsageError
from gradtool.formats.header import Shape
from gradtool.formats.provenance import Provenance
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.training.gradient_stats import REQUEST, GradientStats, layout_of
from gradtool.training.slices import Indices, indices_within
from gradtool.training.summaries import summarize

Box = tuple[Shape, Shape]  # a rectangular block: its offsets in the whole tensor, and its shape


class Piece(NamedTuple):
    """This rank's part of a parameter."""

    shape: Shape  # of the whole parameter
    boxes: tuple[Box, ...]  # the blocks that this rank's entries fill, in order
    holder: int  # the lowest of the ranks whose pieces make up one whole copy
    gradient: Callable[[], Tensor | None]  # empty if this rank has no part


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Splits entries `start` to `stop` of a flattened tensor into boxes, in row-major order."""
    if not shape and start < stop:
        yield (), ()
    row = math.prod(shape[1:])
    while shape and start < stop:
        index, within = divmod(start, row)
        if not within and (rows := (stop - start) // row):
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            count = min(row - within, stop - start)
            for offsets, sizes in boxes_of_range(shape[1:], within, within + count):
                yield (index, *offsets), (1, *sizes)
            start += count


class PieceStack(PlainStack):
    moves_gradients = True

    def _scan_model(self) -> None:
        super()._scan_model()
        found = self._find_pieces()
        self.pieces = {name: found.get(name) or self._whole(weight) for name, weight in self.weights.items()}

    def _find_pieces(self) -> dict[str, Piece]:
        """This rank's part of each weight, by name. A weight left out is whole, with its gradient in `.grad`."""
        raise NotImplementedError

    def _whole(self, weight: Tensor) -> Piece:
        boxes = tuple(boxes_of_range(weight.shape, 0, weight.numel()))
        return Piece(tuple(weight.shape), boxes, self.rank_group.rank or 0, lambda: weight.grad)

    def whole_shapes(self) -> dict[str, Shape]:
        return {name: piece.shape for name, piece in self.pieces.items()}

    def place_of(self, name: str) -> object:
        return self.pieces[name][:2] if self.pieces[name].boxes else None

    def local_indices(self, name: str, indices: Indices) -> Indices:
        piece, local, start = self.pieces[name], np.full(len(indices), -1), 0
        for offsets, sizes in piece.boxes:
            kept = [np.arange(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]
            within = indices_within(indices, piece.shape, kept)
            local, start = np.where(within >= 0, start + within, local), start + math.prod(sizes)
        # The boxes describe the gradient, which a framework may split further than the weight.
        return local if start == self.values([name])[name].numel() else np.full(len(indices), -1)

    def gradients(self) -> dict[str, Tensor]:
        found = {}
        for name, piece in self.pieces.items():
            if (gradient := piece.gradient()) is not None:
                is_whole = gradient.shape == piece.shape or self.is_sharded
                found[name] = gradient if is_whole else gradient.view(piece.shape)
        return found

    def measure(self, gradients: Mapping[str, Tensor]) -> GradientStats:
        pieces = [self.pieces[name] for name in gradients]
        layout = replace(layout_of(gradients), shapes=tuple(piece.shape for piece in pieces))
        table = summarize(list(gradients.values()), REQUEST)
        return GradientStats(layout, table, tuple(piece.holder for piece in pieces))

    def watch_unreduced_gradients(self) -> None:
        raise UsageError("per_rank needs torch's DDP, which this model does not use")

    def dumped_part(
        self, gradients: Mapping[str, Tensor], record: Provenance, holders: Mapping[str, int]
    ) -> tuple[Mapping[str, Tensor], Provenance] | None:
        if not self.is_sharded:
            return super().dumped_part(gradients, record, holders)
        pieces = {name: self.pieces[name] for name in gradients}
        boxes = {
            name: piece.boxes
            for name, piece in pieces.items()
            if piece.boxes and piece.holder == holders[name]
        }
        shapes = {name: piece.shape for name, piece in pieces.items()}
        record = replace(self.rank_group.shard_metadata(record, tuple(holders), shapes), boxes=boxes)
        return {name: gradients[name].reshape(-1) for name in boxes}, record
