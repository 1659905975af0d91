"""Python runs this as it starts, since `gradtool run` puts this folder on PYTHONPATH.

That may be any Python, with or without gradtool. Nothing more is imported unless the process imports torch.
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
    try:
        with open(os.environ["GRADTOOL_RUN_NOTES"], "a", errors="surrogateescape") as notes:
            notes.write(line + "\n")
    except (KeyError, OSError):  # as on another node
        pass


def _imported(module: str) -> None:
    try:
        from gradtool.recorder.launch import start

        start.imported(module, _note, _last_at_exit)
    except Exception as error:
        sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Watcher)]
        is_missing = isinstance(error, ImportError) and str(error.name).startswith("gradtool")
        cause = "lacks gradtool; install it there" if is_missing else f"cannot run gradtool ({error!r})"
        _note(f"refused {sys.executable} {cause}")
        sys.stderr.write(f"gradtool: nothing is recorded: {sys.executable} {cause}\n")


class _Watcher:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _WATCHED:
            return None
        finders = [
            one for one in sys.meta_path if hasattr(one, "find_spec") and not isinstance(one, _Watcher)
        ]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        # Each file has a loader of its own, unless it comes from an archive or a frozen program.
        if spec is not None and getattr(spec.loader, "name", None) == name:
            execute = spec.loader.exec_module

            def exec_module(module: object) -> None:
                del spec.loader.exec_module
                execute(module)
                _imported(name)

            spec.loader.exec_module = exec_module
        return spec


def _run_the_hidden_one() -> None:
    """This file stands in the way of the system's or the user's own."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    _note("python")
    atexit.register(lambda: [function() for function in _last_at_exit])
    sys.meta_path.insert(0, _Watcher())
    _run_the_hidden_one()
