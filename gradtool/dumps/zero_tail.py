"""A save that was killed can leave a file of the right size whose end was never written."""

from __future__ import annotations

from collections.abc import Callable

from gradtool.dumps.dump import Dump
from gradtool.formats.header import Slice
from gradtool.names import some_of


def warn_of_zero_tails(dump: Dump, notify: Callable[[str], None]) -> None:
    """Only whole tensors count: an embedding's gradient can well end in rows of zeros."""
    if dump.state:  # an archive ends in its directory, and is cut short without it
        return
    zeros_from = {file: file.zeros_from() for file in dump.files}
    tails: dict[str, list[Slice]] = {}
    for tensor in dump.tensors:
        # A file may hold several boxes of it, and the first decides.
        firsts = {piece.file: piece for piece in reversed(tensor.slices) if piece.numel}
        for piece in firsts.values():
            if piece.start >= zeros_from[piece.file] and piece.dtype.kind != "integer":
                tails.setdefault(piece.file.path, []).append(piece)
    for path, slices in tails.items():
        names = [piece.name for piece in sorted(slices, key=lambda piece: piece.start)]
        notify(f"{path}: ends in all-zero tensors, from dead layers or a killed save: {some_of(names, 8)}")
