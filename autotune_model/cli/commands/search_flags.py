"""The flags that set up a search, shared by ``evaluate`` and ``explain``."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from autotune_model.cli.commands.arguments import non_negative_int
from autotune_model.cost_models.tables import Table, read_table, shipped_tables
from autotune_model.search import EFFORTS


def add_search_arguments(parser: ArgumentParser) -> None:
    tables = parser.add_mutually_exclusive_group()
    tables.add_argument(
        "--tables",
        type=Path,
        action="append",
        metavar="FILE",
        help="a perf table to use in place of the shipped ones; may be repeated",
    )
    tables.add_argument("--no-tables", action="store_true", help="start from the roofline alone")
    parser.add_argument(
        "--max-timings", type=non_negative_int, metavar="N", help="the most for one problem"
    )
    parser.add_argument("--effort", choices=EFFORTS, default="default", help="(default: default)")


def requested_tables(args: Namespace, device_name: str) -> Sequence[Table]:
    if args.no_tables:
        return ()
    return [read_table(path) for path in args.tables or ()] or shipped_tables(device_name)
