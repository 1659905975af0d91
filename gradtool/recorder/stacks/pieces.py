"""A model of which a library keeps each rank's part of a gradient as a plain tensor, often a run of a flat buffer."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gradtool.errors import UsageError
from gradtool.formats.header import Shape
from gradtool.formats.provenance import Provenance
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.training.figures import REQUEST, Figures, layout_of
from gradtool.training.slices import Indices, indices_within
from gradtool.training.summaries import summarize

Box = tuple[Shape, Shape]  # its offsets in the whole tensor, and its shape


class Piece(NamedTuple):
    """This rank's part of a parameter."""

    shape: Shape  # of the whole
    boxes: tuple[Box, ...]  # that its entries fill, one after another
    holder: int  # the first of the ranks whose pieces make up one whole
    gradient: Callable[[], Tensor | None]  # with no entries if this rank has no part


def boxes_of_run(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The boxes that entries `start` to `stop` of a tensor fill, in row-major order."""
    if not shape and start < stop:
        yield (), ()
    row = math.prod(shape[1:])
    while shape and start < stop:
        at, within = divmod(start, row)
        if not within and (rows := (stop - start) // row):
            yield (at, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            count = min(row - within, stop - start)
            for offsets, sizes in boxes_of_run(shape[1:], within, within + count):
                yield (at, *offsets), (1, *sizes)
            start += count


def instances_of(path: str) -> list[Any]:
    """The live objects of a library's class. It may have made them before any hook could see that."""
    kind, was_frozen = resolve_name(path), gc.get_freeze_count()
    gc.unfreeze()  # or they are left out
    found = [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]
    if was_frozen:
        gc.freeze()
    return found


class PieceStack(PlainStack):
    takes_gradients = True

    def _walk(self) -> None:
        super()._walk()
        found = self._find_pieces()
        self.pieces = {name: found.get(name) or self._whole(weight) for name, weight in self.weights.items()}

    def _find_pieces(self) -> dict[str, Piece]:
        """By name. A weight that has none is whole, with its gradient in `.grad`."""
        raise NotImplementedError

    def _whole(self, weight: Tensor) -> Piece:
        boxes = tuple(boxes_of_run(weight.shape, 0, weight.numel()))
        return Piece(tuple(weight.shape), boxes, self.team.rank or 0, lambda: weight.grad)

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
        # The boxes are the gradient's, which a library may split further than the weight.
        return local if start == self.values([name])[name].numel() else np.full(len(indices), -1)

    def gradients(self) -> dict[str, Tensor]:
        found = {}
        for name, piece in self.pieces.items():
            if (gradient := piece.gradient()) is not None:
                is_whole = gradient.shape == piece.shape or self.is_sharded
                found[name] = gradient if is_whole else gradient.view(piece.shape)
        return found

    def measure(self, gradients: Mapping[str, Tensor]) -> Figures:
        pieces = [self.pieces[name] for name in gradients]
        layout = replace(layout_of(gradients), shapes=tuple(piece.shape for piece in pieces))
        table = summarize(list(gradients.values()), REQUEST)
        return Figures(layout, table, tuple(piece.holder for piece in pieces))

    def watch_own_gradients(self) -> None:
        raise UsageError("per_rank is for torch's DDP")

    def dumped_part(
        self, gradients: Mapping[str, Tensor], record: Provenance, holders: Mapping[str, int]
    ) -> tuple[Mapping[str, Tensor], Provenance] | None:
        if not self.is_sharded:
            return super().dumped_part(gradients, record, holders)
        pieces = {name: self.pieces[name] for name in gradients}
        own = {name: one.boxes for name, one in pieces.items() if one.boxes and one.holder == holders[name]}
        shapes = {name: piece.shape for name, piece in pieces.items()}
        record = replace(self.team.slices_record(record, tuple(holders), shapes), boxes=own)
        return {name: gradients[name].reshape(-1) for name in own}, record
