"""Writes tensors as a new safetensors file."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from gradtool.dtypes import DType
from gradtool.errors import WriteError
from gradtool.formats.header import Shape, build_header
from gradtool.storage.writer import Transaction


class NewTensor(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    blocks: Callable[[], Iterable[memoryview]]  # yields its bytes; called only when they are written


def write_tensors(
    path: str,
    tensors: Sequence[NewTensor],
    metadata: Mapping[str, str],
    *,
    overwrite: bool,
    private: bool = False,
    before_commit: Callable[[], None] = lambda: None,
) -> None:
    header, starts = build_header((tensor[:3] for tensor in tensors), metadata)
    with Transaction(overwrite=overwrite) as transaction:
        with transaction.create(path, private=private) as output:
            output.write_at(0, header)
            for tensor in sorted(tensors, key=lambda tensor: starts[tensor.name]):
                position = starts[tensor.name]
                for block in tensor.blocks():
                    output.write_at(position, block)
                    position += len(block)
                if position != starts[tensor.name] + tensor.dtype.nbytes(math.prod(tensor.shape)):
                    raise WriteError(path, f"the bytes of '{tensor.name}' do not match its shape")
        before_commit()
        transaction.commit()
