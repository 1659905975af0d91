"""Puts tensor names in the order of the forward pass."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from gradtool.errors import UsageError
from gradtool.layers.parts import kind_of, places
from gradtool.names import natural_key, some_of, unwrapped

_FINAL_LAYERS = re.compile(r"final_\w*norm|ln_f|norm_f|lm_head|head|classifier")


def forward_order(
    names: Sequence[str], *, registered: bool = False, order: Sequence[str] | None = None
) -> tuple[str, ...]:
    """Sorts tensor names into the likely order of the forward pass.

    `registered` means that `names` is in parameter order. `order` is the user's own list of names or dotted prefixes,
    which overrides the inferred order.
    """
    paths = {name: unwrapped(name).split(".") for name in names}
    children: dict[tuple[str, ...], dict[str, None]] = defaultdict(dict)
    for path in paths.values():
        for depth, part in enumerate(path):
            children[tuple(path[:depth])][part] = None
    position = {
        parent: {part: at for at, part in enumerate(_sorted_siblings(list(parts), registered))}
        for parent, parts in children.items()
    }
    inferred = sorted(
        names,
        key=lambda name: [position[tuple(paths[name][:at])][part] for at, part in enumerate(paths[name])],
    )
    return tuple(_overridden(inferred, order) if order else inferred)


def _sorted_siblings(parts: list[str], registered: bool) -> list[str]:
    kinds = {kind_of(part)[0] for part in parts}
    # Registration order is the better guide, except in a transformer block: many register their norms last.
    is_block = None not in kinds and (
        kinds & {"attention", "cross_attention", "query"} or kinds == {"mlp", "norm"}
    )
    if registered and not is_block:
        return sorted(parts, key=lambda part: bool(_FINAL_LAYERS.fullmatch(part)))
    keys = places(parts)
    return sorted(parts, key=lambda part: (keys[part], not part.startswith("weight"), natural_key(part)))


def entries_of(names: Sequence[str], order: Sequence[str]) -> list[int | None]:
    """For each name, the index in `order` of the longest entry that is a prefix of it, or None."""
    entries: dict[str, int] = {}
    for at, entry in enumerate(order):
        entries.setdefault(unwrapped(entry).rstrip("."), at)

    def entry_of(name: str) -> int | None:
        while name and name not in entries:
            name = name.rpartition(".")[0]
        return entries.get(name) if name else None

    return [entry_of(unwrapped(name)) for name in names]


def unmatched_entries(names: Sequence[str], order: Sequence[str]) -> list[str]:
    """The entries of `order` that match no tensor."""
    parts = [unwrapped(name).split(".") for name in names if order]
    prefixes = {".".join(path[:depth]) for path in parts for depth in range(1, len(path) + 1)}
    return [entry for entry in order if unwrapped(entry).rstrip(".") not in prefixes]


def _overridden(inferred: list[str], order: Sequence[str]) -> list[str]:
    """Applies the user's order. Unlisted names go last, unless they were inferred to precede every listed name."""
    entries = entries_of(inferred, order)
    first = next((at for at, entry in enumerate(entries) if entry is not None), None)
    if first is None:
        raise UsageError(f"the layer order names none of the tensors, which are {some_of(inferred, 3)}")
    rest = sorted(range(first, len(inferred)), key=lambda at: (entries[at] is None, entries[at] or 0))
    return inferred[:first] + [inferred[at] for at in rest]
