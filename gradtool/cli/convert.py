from typing import Annotated

import typer

from gradtool.cli.console import Console
from gradtool.cli.options import DUMP_FILE, FORCE_DUMP
from gradtool.names import counted
from gradtool.ops import convert as converting


def convert(
    console: Console,
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="A torch.save, npz or npy file, a distributed checkpoint, or - for standard input.",
        ),
    ],
    *,
    output: DUMP_FILE,
    force: FORCE_DUMP = False,
) -> None:
    """Convert torch.save, distcp and NumPy files to safetensors.

    No code in a pickled file is run. The other commands read torch.save files without converting them.

    \b
    Examples:
      gradtool convert grads.pt -o grads.safetensors
      gradtool convert grads.npz -o - | gradtool norm -
    """
    tensors = converting.convert(file, output, console, force=force)
    console.notify(f"wrote {counted(len(tensors), 'tensor')} to {output}")
