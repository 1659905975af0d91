import os
from typing import Annotated

import typer

from gradtool.cli.console import Console
from gradtool.errors import DumpError
from gradtool.names import counted
from gradtool.storage.in_place import recover_folder


def recover(
    console: Console,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="The folder that was being written to.")],
) -> None:
    """Finish or clean up a write that was killed.

    If `clip --in-place` is killed while it renames shards, other commands refuse that dump until this completes the
    renames. It also removes the temporary files that killed writers left.

    \b
    Example:
      gradtool recover checkpoint/
    """
    if not os.path.isdir(folder):
        raise DumpError(folder, "is not a folder")
    files, removed = recover_folder(folder, console.notify)
    if files:
        console.notify(f"{folder}: completed the write of {counted(files, 'file')}")
    if removed or not files:
        console.notify(
            f"{folder}: no old and new shards are mixed; removed {counted(removed, 'temporary file')}"
        )
