import os
from typing import Annotated

import typer

from gradtool.cli.console import Console
from gradtool.dumps.swap import complete_swap
from gradtool.errors import DumpError
from gradtool.names import counted


def recover(
    console: Console,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="The folder that the error named.")],
) -> None:
    """Complete a write of several shards that was killed between its renames.

    \b
    Example:
      gradtool recover checkpoint/
    """
    if not os.path.isdir(folder):
        raise DumpError(folder, "is not a folder")
    files = complete_swap(folder)
    console.notify(
        f"{folder}: completed the write of {counted(files, 'file')}"
        if files
        else f"{folder}: no write was interrupted"
    )
