"""Chooses the output path of each file of a clipped dump, and refuses paths that would destroy an input."""

from __future__ import annotations

import os
from collections.abc import Sequence

from gradtool.dumps.dump import Dump
from gradtool.dumps.source import Source
from gradtool.errors import UsageError, WriteError
from gradtool.inventory import file_names
from gradtool.storage.files import STDIN
from gradtool.storage.writer import is_stream, refuse_existing, refuse_url


def refuse_overwriting_pickled(dump: Dump, target: str) -> None:
    """Raises if `target` is part of a pickled input. The output keeps only tensors, so the rest would be lost."""
    files = (*dump.indexes, *(file.path for file in dump.files)) if dump.state else ()
    if os.path.realpath(target) in map(os.path.realpath, files):
        raise WriteError(
            target,
            "is an input that is not safetensors, and overwriting it would lose all but its tensors; name another file",
        )


class Destination:
    """Where clipped dumps go: in place if `output` is None, or else one file or a folder that mirrors the input."""

    def __init__(
        self, output: str | None, sources: Sequence[Source], *, force: bool, also_read: str | None = None
    ) -> None:
        if output == "":
            raise UsageError("-o is empty")
        refuse_url(output or "")
        self.output, self.force, self.overwrite = output, force, force or output is None
        # Outputs keep their paths below the folder that all the inputs share.
        folders = [
            source.root or os.path.dirname(path)
            for source in sources
            for path in source.files or source.indexes
        ]
        self._base = os.path.commonpath(list(map(os.path.abspath, folders)) or [os.sep])
        inputs = [path for source in sources for path in source.files] + ([also_read] if also_read else [])
        self._inputs = set(map(os.path.realpath, inputs))
        self._indexed_folders = {
            os.path.realpath(os.path.dirname(index)) for source in sources for index in source.indexes
        }
        self._taken: set[str] = set()
        one_file = len(sources) == 1 and (
            sources[0].is_named_as_pickled or (len(sources[0].files) <= 1 and sources[0].root is None)
        )
        self.is_folder = output is not None and (
            not one_file or os.path.isdir(output) or output.endswith(os.sep)
        )
        if output is not None and self.is_folder and (is_stream(output) or os.path.isfile(output)):
            raise UsageError(f"-o {output} is a single file, but a sharded dump or a run needs a folder")

    def targets(self, dump: Dump) -> dict[str, str]:
        """Maps each of the dump's files to its output path, and its indexes too if the output is a folder.

        A pickled dump becomes one safetensors file, which is listed under the dump's own path.
        """
        paths = [dump.path] if dump.state else [file.path for file in dump.files]
        if self.output is None:
            if dump.state:
                raise UsageError(f"{dump.path} is not safetensors, so it cannot be changed in place; use -o")
            if not all(file.disk_path for file in dump.files):
                raise UsageError("a pipe or a URL cannot be changed in place; use -o")
            return {path: path for path in paths}
        if self.is_folder and dump.state:
            name = self._relative(dump.path).replace("*", "all")
            name = os.path.basename(os.path.abspath(dump.path)) if name == os.curdir else name
            targets = {dump.path: os.path.join(self.output, file_names.as_safetensors(name))}
        elif self.is_folder:
            targets = {
                path: os.path.join(self.output, self._relative(path)) for path in (*paths, *dump.indexes)
            }
        else:
            targets = {paths[0]: self.output}
        real_paths = set(map(os.path.realpath, paths))
        for path, target in targets.items():
            refuse_overwriting_pickled(dump, target)
            real = os.path.realpath(target)
            is_input = (
                real in real_paths
                or real in self._inputs
                or (self.is_folder and os.path.dirname(real) in self._indexed_folders)
            )
            if is_input and os.path.abspath(target) != os.path.abspath(path) and os.path.isfile(real):
                raise WriteError(
                    target, "is an input, or a link to one; write somewhere else, or use --in-place"
                )
            if target in self._taken:
                raise WriteError(target, "would be written twice, since an input is given twice")
            self._taken.add(target)
            if not self.overwrite:
                refuse_existing(target)
        return targets

    def _relative(self, path: str) -> str:
        if path == STDIN:
            raise UsageError("standard input has no file name to use in a folder; give -o a file name")
        return os.path.relpath(path, self._base)
