"""``autotune-model report``: a warm-up or an evaluation as one self-contained HTML page."""

from argparse import ArgumentParser, Namespace
from itertools import islice
from pathlib import Path

from autotune_model.cli.commands import Report
from autotune_model.cli.report.result import read_result
from autotune_model.cli.text_table import printable
from autotune_model.files.atomic import write_file
from autotune_model.tactics.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "result",
        type=Path,
        metavar="RESULT.json",
        help="the --json of warmup, demo or evaluate, the plugin's summary, or any cache",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("report.html"),
        metavar="FILE",
        help="the page; or, ending in .svg, its first chart alone (default: report.html)",
    )


def run(args: Namespace) -> Report:
    if args.output.resolve() == args.result.resolve():
        raise InputError(f"{args.output} is the result itself; name another file")
    if args.output.suffix.lower() in (".png", ".jpg", ".jpeg", ".pdf"):
        raise InputError(f"{args.output}: a report is HTML, or SVG for its first chart alone")
    result = read_result(args.result)

    from autotune_model.cli.report.page import draw_charts, render_page

    if args.output.suffix == ".svg":
        if not (charts := list(islice(draw_charts(result), 1))):
            raise InputError(f"{args.result} has no chart, only a table: name an .html output")
        content = charts[0].svg
    else:
        charts = list(draw_charts(result))
        content = render_page(result, charts)
    write_file(args.output, content.encode(errors="replace"))
    data = {"path": str(args.output), "charts": [chart.title for chart in charts]}
    return Report(data, printable(f"Wrote {args.output}"))
