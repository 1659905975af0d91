"""Selects the tensors of a dump that a job works on: --include, --exclude, --min-ndim and --integers."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

from gradtool.dumps.dump import Dump, Tensor
from gradtool.errors import DumpError
from gradtool.names import counted, shortened, some_of, unwrapped


class Selection(NamedTuple):
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    min_ndim: int = 0
    integers: bool = False

    @property
    def filters(self) -> bool:
        return bool(self.include or self.exclude or self.min_ndim)

    def kept(self, dump: Dump) -> list[Tensor]:
        """The tensors that pass the filters. A pattern may omit a name's `module.` or `_orig_mod.` prefix."""
        if not self.filters:
            return dump.tensors
        included, excluded = _matcher(self.include), _matcher(self.exclude)
        return [
            tensor
            for tensor in dump.tensors
            if len(tensor.shape) >= self.min_ndim
            and (not self.include or included(tensor.name))
            and not (self.exclude and excluded(tensor.name))
        ]

    def unread(self, dump: Dump) -> dict[str, str]:
        """The entries of a pickled file that could not be read, and that pass the name filters."""
        if not (dump.state and dump.state.objects):
            return {}
        from gradtool.formats.pickled_tree import OTHER_SLICES

        included, excluded = _matcher(self.include or ("*",)), _matcher(self.exclude)
        return {
            name: kind
            for name, kind in dump.state.objects.items()
            if kind != OTHER_SLICES and included(name) and not (self.exclude and excluded(name))
        }

    def filtered(self, dump: Dump, notify: Callable[[str], None]) -> list[Tensor]:
        """Like `kept`, but raises if no tensor is left, and reports each pattern that matches nothing."""
        kept = self.kept(dump)
        if not kept and (dump.tensors or self.include):
            examples = some_of([tensor.name for tensor in dump.tensors], 3) or "none"
            raise DumpError(
                dump.path,
                f"no tensor matches the filters, which must match whole names; its tensors are {examples}",
            )
        for glob in (*self.include, *self.exclude):
            names = chain((tensor.name for tensor in dump.tensors), dump.state.objects if dump.state else ())
            if not any(map(_matcher((glob,)), names)):
                notify(f"{dump.path}: '{glob}' matches no tensor")
        return kept

    def measurable(self, dump: Dump, notify: Callable[[str], None]) -> list[Tensor]:
        """The filtered tensors, without integer tensors and counters unless `integers` is set."""
        tensors = self.filtered(dump, notify)
        for tensor in tensors:
            if tensor.dtype.kind == "opaque":
                raise DumpError(
                    dump.path,
                    f"'{shortened(tensor.name)}' is {tensor.dtype.name}, which "
                    f"{'cannot be measured' if dump.state else 'has no defined packing'}; "
                    "leave it out with --exclude",
                )
        skipped = (
            [] if self.integers else [tensor.name for tensor in tensors if tensor.dtype.kind == "integer"]
        )
        if skipped:
            tensors = [tensor for tensor in tensors if tensor.dtype.kind != "integer"]
            if not tensors and self.include:
                raise DumpError(
                    dump.path, "the filters match only integer tensors; --integers measures those"
                )
            notify(
                f"{dump.path}: skipped {counted(len(skipped), 'integer or bool tensor')}: {some_of(skipped, 3)}"
            )
        counters = dump.state.bookkeeping if dump.state and not self.integers else ()
        if left_out := [tensor.name for tensor in tensors if tensor.name in counters]:
            tensors = [tensor for tensor in tensors if tensor.name not in counters]
            notify(f"{dump.path}: skipped {counted(len(left_out), 'counter')}: {some_of(left_out, 3)}")
        if not tensors:
            notify(f"{dump.path}: there are no tensors to measure")
        return tensors


def _matcher(globs: tuple[str, ...]) -> Callable[[str], bool]:
    matches = re.compile("|".join(map(fnmatch.translate, globs))).match
    # An exact name always matches, even if it contains glob characters such as brackets.
    return lambda name: name in globs or bool(matches(name) or matches(unwrapped(name)))
