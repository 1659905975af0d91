"""Detects a killed save that left a file of the right size, with zeros where its end was never written."""

from __future__ import annotations

from collections.abc import Callable

from gradtool.dumps.dump import Dump
from gradtool.formats.header import Slice
from gradtool.names import some_of


def warn_of_zero_tails(dump: Dump, notify: Callable[[str], None]) -> None:
    """Warns if a file ends in all-zero tensors, as after a killed save. Zero rows alone are normal in an embedding."""
    if dump.state:  # a zip archive ends in its directory, so a killed save shows as truncation
        return
    zero_tail_start = {file: file.zero_tail_start() for file in dump.files}
    tails: dict[str, list[Slice]] = {}
    for tensor in dump.tensors:
        # A file may hold several slices of the tensor. If the first is in the zero tail, all are.
        firsts = {piece.file: piece for piece in reversed(tensor.slices) if piece.numel}
        for piece in firsts.values():
            if piece.start >= zero_tail_start[piece.file] and piece.dtype.kind != "integer":
                tails.setdefault(piece.file.path, []).append(piece)
    for path, slices in tails.items():
        names = [piece.name for piece in sorted(slices, key=lambda piece: piece.start)]
        notify(f"{path}: ends in all-zero tensors, from dead layers or a killed save: {some_of(names, 8)}")
