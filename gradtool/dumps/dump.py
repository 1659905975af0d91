"""An opened dump: its tensors, and the files that store them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradtool.dtypes import DType
from gradtool.dumps.roles import Role
from gradtool.dumps.saved_state import SavedState
from gradtool.formats.header import Shape, Slice
from gradtool.storage.files import DumpFile
from gradtool.storage.freshness import Fingerprint


class SlicedTensor(NamedTuple):
    """A tensor that is stored as several slices, such as one from each rank."""

    name: str
    dtype: DType
    shape: Shape
    slices: tuple[Slice, ...]  # they cover the shape exactly once

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.numel)


# A tensor with one slice is just that Slice, which saves memory in a dump of a million tensors.
Tensor = Slice | SlicedTensor


@dataclass(frozen=True)
class Dump:
    """One set of named tensors, such as a step's gradients or a checkpoint, from one or more files."""

    path: str
    tensors: list[Tensor]  # in the recorded order if there is one, else in natural order
    files: tuple[DumpFile, ...]
    indexes: tuple[str, ...] = ()
    ordered: bool = False  # whether the files record the model's parameter order
    step: int | None = None
    rank: int | None = None  # set when these are one rank's own gradients
    loss_scale: float | None = None
    partial: bool = False  # part of the dump is missing, and --salvage kept the rest
    lost: tuple[str, ...] = ()  # the lost tensors whose names are known
    fingerprint: Fingerprint | None = None  # of its indexes and files when opened; None for a pipe
    state: SavedState | None = None  # of a torch.save file or a distributed checkpoint
    role: Role | None = None  # set when a report covers only the tensors with this role

    @property
    def metadata(self) -> dict[str, str]:
        """The metadata entries that are the same in all the files."""
        return shared_metadata([file.metadata for file in self.files])

    def role_of(self, tensor: Tensor) -> Role | None:
        return self.state.roles.get(tensor.name) if self.state else None

    def verify(self) -> None:
        for file in self.files:
            file.verify()


def shared_metadata(every: Sequence[dict[str, str]]) -> dict[str, str]:
    first, *others = every or [{}]
    return {key: text for key, text in first.items() if all(other.get(key) == text for other in others)}
