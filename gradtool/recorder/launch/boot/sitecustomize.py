"""Python imports this at startup, since `gradtool run` puts this folder on PYTHONPATH.

It must work in any Python, with or without gradtool. It imports nothing more until the process imports torch.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

_WATCHED = (
    "torch",
    "transformers.trainer_callback",
    "lightning.pytorch.loops.fit_loop",
    "pytorch_lightning.loops.fit_loop",
)
_last_at_exit: list[Any] = []  # functions that are called after the script's own atexit handlers


def _note(line: str) -> None:
    """Appends a line to the notes file that `gradtool run` reads."""
    try:
        with open(os.environ["GRADTOOL_RUN_NOTES"], "a", errors="surrogateescape") as notes:
            notes.write(line + "\n")
    except (KeyError, OSError):  # the file is missing, as on another node
        pass


def _imported(module: str) -> None:
    try:
        from gradtool.recorder.launch import start

        start.imported(module, _note, _last_at_exit)
    except Exception as error:
        sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _ImportWatcher)]
        is_missing = isinstance(error, ImportError) and str(error.name).startswith("gradtool")
        cause = "lacks gradtool; install it there" if is_missing else f"cannot run gradtool ({error!r})"
        _note(f"refused {sys.executable} {cause}")
        sys.stderr.write(f"gradtool: nothing is recorded: {sys.executable} {cause}\n")


class _ImportWatcher:
    """A meta path finder that calls `_imported` after each watched module has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _WATCHED:
            return None
        finders = [
            finder
            for finder in sys.meta_path
            if hasattr(finder, "find_spec") and not isinstance(finder, _ImportWatcher)
        ]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        # Patch only a loader that belongs to this module. An archive or a frozen program shares one loader.
        if spec is not None and getattr(spec.loader, "name", None) == name:
            execute = spec.loader.exec_module

            def exec_module(module: object) -> None:
                del spec.loader.exec_module
                execute(module)
                _imported(name)

            spec.loader.exec_module = exec_module
        return spec


def _import_shadowed_sitecustomize() -> None:
    """Imports the system's or the user's sitecustomize, which this file shadows."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    _note("python")
    atexit.register(lambda: [function() for function in _last_at_exit])
    sys.meta_path.insert(0, _ImportWatcher())
    _import_shadowed_sitecustomize()
