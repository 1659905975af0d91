"""Assembles slices into whole tensors, and proves that they cover every element exactly once."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import product

from gradtool.dumps.dump import SlicedTensor, Tensor
from gradtool.formats.header import Shape, Slice
from gradtool.names import shortened, some_of

_MAX_SPLIT_AXES = 8


class TilingError(ValueError):
    """The slices contradict each other."""


class GapError(TilingError):
    """No slice covers some part of the tensor."""


def tiled(slices: Sequence[Slice], known_shape: Shape | None) -> Tensor:
    """Assembles slices that have offsets. Without `known_shape`, the shape is the slices' bounding box."""
    name, dtype = _checked_name(slices), slices[0].dtype
    boxes = [(piece.offsets or (0,) * len(piece.shape), piece.shape) for piece in slices]
    ndims = {len(part) for box in boxes for part in box} | ({len(known_shape)} if known_shape else set())
    if len(ndims) > 1:
        raise TilingError(f"the slices of {name} differ in their number of dimensions")
    # An empty slice's offset can lie past the end, so it says nothing of the shape.
    filled = [box for box in boxes if all(box[1])]
    ends = [[at + size for at, size in zip(*box, strict=True)] for box in filled or boxes]
    shape = known_shape or tuple(map(max, zip(*ends, strict=True)))
    stored, whole = sum(piece.numel for piece in slices), math.prod(shape)
    if stored < whole:
        raise GapError(
            f"the slices of {name} leave a gap: they hold {stored:,} of at least {whole:,} elements"
        )
    if stored > whole or not _cover_once(filled, shape):
        raise TilingError(
            f"the slices of {name} overlap (in {_files(slices)}); remove the stale or repeated file"
        )
    return SlicedTensor(slices[0].name, dtype, shape, tuple(slices))


def _cover_once(boxes: list[tuple[Shape, Shape]], shape: Shape) -> bool:
    """Whether the boxes cover the shape exactly once.

    A box's indicator function is a signed sum over its corners (inclusion-exclusion). So the boxes tile the shape
    exactly when their signed corners cancel those of the whole shape.
    """
    if not boxes:
        return True
    axes = [
        axis for axis, size in enumerate(shape) if any(at[axis] or sizes[axis] != size for at, sizes in boxes)
    ]
    if len(axes) > _MAX_SPLIT_AXES:
        raise TilingError(f"a tensor is split along more than {_MAX_SPLIT_AXES} axes, which is the limit")
    corners: Counter[Shape] = Counter()
    for weight, (offsets, sizes) in [(-1, ((0,) * len(shape), shape)), *((1, box) for box in boxes)]:
        for far in product((0, 1), repeat=len(axes)):
            corner = tuple(offsets[axis] + side * sizes[axis] for axis, side in zip(axes, far, strict=True))
            corners[corner] += weight * (-1) ** sum(far)
    return not any(corners.values())


def concatenated(slices: Sequence[Slice]) -> Tensor:
    """Concatenates slices that have no offsets: along the one axis on which they differ, else axis 0, else flat."""
    _checked_name(slices)
    shapes = [piece.shape or (1,) for piece in slices]
    same_ndim = len(set(map(len, shapes))) == 1
    differing = [axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1]
    if not same_ndim or len(differing) > 1:
        shapes, differing = [(piece.numel,) for piece in slices], []
    axis, at, placed = differing[0] if differing else 0, 0, []
    for piece, shape in zip(slices, shapes, strict=True):
        offsets = tuple(at if other == axis else 0 for other in range(len(shape)))
        placed.append(piece._replace(shape=shape, offsets=offsets))
        at += shape[axis]
    whole = (*shapes[0][:axis], at, *shapes[0][axis + 1 :])
    return SlicedTensor(slices[0].name, slices[0].dtype, whole, tuple(placed))


def _checked_name(slices: Sequence[Slice]) -> str:
    """The tensor's name, quoted for messages. Raises if the slices differ in dtype."""
    name = f"'{shortened(slices[0].name)}'"
    if len({piece.dtype.name for piece in slices}) > 1:
        raise TilingError(f"the slices of {name} differ in dtype (in {_files(slices)})")
    return name


def _files(slices: Sequence[Slice]) -> str:
    return some_of([piece.file.path for piece in slices], 3)
