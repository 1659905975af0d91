from functools import partial

from gradtool.cli.console import Console
from gradtool.cli.options import DUMPS, Inputs, Output, context_of
from gradtool.dumps.discovery import discover
from gradtool.dumps.source import Source
from gradtool.execution.scan import each_source
from gradtool.report.dumps import dumps_report
from gradtool.report.formats import StreamedRecord
from gradtool.report.info import draw_info, info_record


def info(console: Console, dumps: DUMPS, *, out: Output, inputs: Inputs) -> None:
    """List a dump's tensor names, dtypes, shapes and metadata.

    It reads only the headers, so it is fast even for a huge or remote file.

    \b
    Examples:
      gradtool info dump.safetensors
      gradtool info checkpoint/ --include '*.mlp.*' --format csv
    """
    context = context_of(console, inputs)
    sources = discover(dumps, shards=inputs.shards, notify=console.notify)

    def describe(source: Source) -> StreamedRecord:
        dump = context.open_named(source, headers_only=True)
        return info_record(dump, context.selection.filtered(dump, console.notify))

    records = console.successes(each_source(context, sources, describe))
    out.write(console, dumps_report(records, console.errors, partial(draw_info, many=len(sources) > 1)))
