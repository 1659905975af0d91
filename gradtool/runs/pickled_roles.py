"""Whether a torch.save file or a distributed checkpoint is a run's gradients, its saved state, or neither."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from gradtool.dumps.opening import open_dump
from gradtool.dumps.roles import Role, role_of_file
from gradtool.dumps.source import Source
from gradtool.errors import FileError
from gradtool.inventory import file_names
from gradtool.runs.recognition import is_named_as_checkpoint, is_named_as_gradients

_WEIGHTS = re.compile(r"model|weights|state_?dict|\.ckpt$")
_OPTIMIZER_FOLDER = re.compile(r"optim(izer)?s?(_[0-9]+)?")


def roles_of_pickled(sources: Sequence[Source]) -> dict[Source, Role | None]:
    """One that cannot be opened is what the others of its series are."""
    roles, unopened = dict[Source, Role | None](), []
    for source in sources:
        try:
            roles[source] = _by_name(source) or _by_keys(source)
        except FileError:
            unopened.append(source)
    of_series = {re.sub(r"[0-9]+", "0", source.path): role for source, role in roles.items()}
    for source in unopened:
        roles[source] = of_series.get(
            re.sub(r"[0-9]+", "0", source.path), None if source.root else Role.GRADIENTS
        )
    return roles


def _by_name(source: Source) -> Role | None:
    """It comes first, since a run may have many."""
    first = (*source.indexes, *source.files, source.path)[0]
    parts = first.lower().split(os.sep)[-2:]
    if is_named_as_gradients(first):
        return Role.GRADIENTS
    if "optim" in parts[-1] or _OPTIMIZER_FOLDER.fullmatch(parts[0]) or role_of_file(first) is Role.OPTIMIZER:
        return Role.OPTIMIZER
    return (
        Role.WEIGHTS
        if source.indexes or _WEIGHTS.search(parts[-1]) or is_named_as_checkpoint(first)
        else None
    )


def _by_keys(source: Source) -> Role | None:
    dump = open_dump(source, lambda _: None, salvage=True)
    roles = set(dump.state.roles.values()) if dump.state else set()
    if roles:
        return next(role for role in (Role.WEIGHTS, Role.OPTIMIZER, Role.GRADIENTS) if role in roles)
    # A saved batch or sample has a step too, but no parameters' names.
    is_a_step = any(file_names.stated_step(part) is not None for part in source.path.split(os.sep)[-2:])
    has_parameters = any(tensor.name.endswith(("weight", "bias")) for tensor in dump.tensors)
    return Role.GRADIENTS if source.root is None or (is_a_step and has_parameters) else None
