from functools import partial

from gradtool.cli.console import Console
from gradtool.cli.options import DUMPS, FORCE, FORMAT, REPORT_FILE, Format, Inputs, context_of
from gradtool.dumps.discovery import discover
from gradtool.dumps.source import Source
from gradtool.execution.scan import each_source
from gradtool.report.dumps import dumps_report
from gradtool.report.formats import StreamedRecord
from gradtool.report.info import draw_info, info_record


def info(
    console: Console,
    dumps: DUMPS,
    *,
    form: FORMAT = Format.table,
    output: REPORT_FILE = None,
    force: FORCE = False,
    inputs: Inputs,
) -> None:
    """Names, dtypes, shapes and metadata, from the headers alone.

    \b
    Examples:
      gradtool info dump.safetensors
      gradtool info checkpoint/ --include '*.mlp.*' --format csv
    """
    context, sources = (
        context_of(console, inputs),
        discover(dumps, shards=inputs.shards, notify=console.notify),
    )

    def describe(source: Source) -> StreamedRecord:
        dump = context.open_named(source, headers_only=True)
        return info_record(dump, context.selection.filtered(dump, console.notify))

    records = console.successes(each_source(context, sources, describe))
    console.write(
        dumps_report(records, console.errors, partial(draw_info, many=len(sources) > 1)),
        form.value,
        output,
        force=force,
    )
