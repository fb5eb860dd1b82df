"""``autotune-model shapes``: the GEMMs that one rank of a model runs."""

from argparse import ArgumentParser, Namespace

from autotune_model.cli.commands import Report
from autotune_model.cli.commands.arguments import add_model_arguments, token_count
from autotune_model.cli.text_table import format_table
from autotune_model.shapes import LayerShape, load_shapes
from autotune_model.tactics.buckets import token_buckets


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--max-tokens",
        type=token_count,
        metavar="N",
        help="also list the values of M for batches of up to N tokens",
    )


def run(args: Namespace) -> Report:
    shapes = load_shapes(args.model, args.tp, args.ep)
    records = [_record(shape, args.max_tokens) for shape in shapes]
    columns = max((list(record) for record in records), key=len)
    rows = ([record.get(column) for column in columns] for record in records)
    return Report(records, format_table(columns, rows))


def _record(shape: LayerShape, max_tokens: int | None) -> dict[str, object]:
    record: dict[str, object] = {"layer": shape.layer, "n": shape.n, "k": shape.k}
    if shape.experts:
        record |= {"experts": shape.experts, "rows_per_token": shape.rows_per_token}
    if max_tokens:
        record["buckets"] = list(token_buckets(max_tokens * shape.rows_per_token))
    return record
