from typing import Annotated

import typer

from gradtool.cli.console import Console
from gradtool.cli.options import Output
from gradtool.cli.post_mortem import refuse_to_overwrite
from gradtool.names import counted


def batch(
    console: Console,
    file: Annotated[str, typer.Argument(metavar="FILE", help="A file in a run's gradtool-batches folder.")],
    *,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            "--tokenizer",
            metavar="NAME_OR_FOLDER",
            help="Decode token ids with this tokenizer: a name on the Hugging Face Hub, or a folder with a "
            "tokenizer.json. [default: the run's tokenizer, if it can be found]",
        ),
    ] = None,
    top: Annotated[
        int | None,
        typer.Option("--top", min=1, metavar="N", help="Show the first N samples. [default: 8 in a table]"),
    ] = None,
    out: Output,
) -> None:
    """Show the batch behind a spike or a NaN, sample by sample.

    `gradtool run` saves such batches. The samples with the largest share of the gradient come first, each with its
    range of values, its labels and, for token ids, its text.

    \b
    Examples:
      gradtool batch grads/gradtool-batches/step_412.spike.safetensors --tokenizer gpt2
      gradtool batch grads/gradtool-batches/step_412.spike.safetensors --top 1 --format json
    """
    from gradtool.batches.samples import samples_of
    from gradtool.batches.saved import read_batch
    from gradtool.batches.tokenizer import find_run_tokenizer, named_tokenizer
    from gradtool.report.batch import batch_report

    refuse_to_overwrite([out.output], [file])
    saved = read_batch(file)
    samples, decoder = samples_of(saved), None
    tokens = {token for sample in samples for token in sample.tokens or ()}
    if tokens:
        decoder = named_tokenizer(tokenizer) if tokenizer else find_run_tokenizer(saved, console.notify)
    elif tokenizer:
        console.notify("the batch holds no token ids, so --tokenizer is not used")
    if decoder and (unknown := sum(not decoder.knows(token) for token in tokens)):
        console.notify(
            f"{decoder.path} lacks {counted(unknown, 'id')} of the batch, so it may be the wrong tokenizer"
        )
    out.write(console, batch_report(saved, samples, decoder, top))
