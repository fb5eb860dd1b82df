"""``autotune-model shapes``: the GEMMs that one rank of a model runs."""

from argparse import ArgumentParser, Namespace

from autotune_model.cli.commands import Report
from autotune_model.cli.commands.arguments import add_model_arguments, token_count
from autotune_model.cli.text_table import format_table
from autotune_model.shapes import LayerShape, load_shapes
from autotune_model.shapes.padding import HOST_PADDINGS
from autotune_model.tactics.buckets import token_buckets

_COLUMNS = ("layer", "n", "k", "experts", "rows_per_token", "bias", "buckets")


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--max-tokens",
        type=token_count,
        metavar="N",
        help="also list the values of M for batches of up to N tokens",
    )
    parser.add_argument(
        "--host", choices=HOST_PADDINGS, help="pad the shapes as this host does (default: unpadded)"
    )


def run(args: Namespace) -> Report:
    shapes = load_shapes(args.model, args.tp, args.ep, args.host)
    records = [_record(shape, args.max_tokens) for shape in shapes]
    columns = [name for name in _COLUMNS if any(name in record for record in records)]
    rows = ([record.get(column) for column in columns] for record in records)
    return Report(records, format_table(columns, rows))


def _record(shape: LayerShape, max_tokens: int | None) -> dict[str, object]:
    record: dict[str, object] = {"layer": shape.layer, "n": shape.n, "k": shape.k}
    if shape.experts:
        record |= {"experts": shape.experts, "rows_per_token": shape.rows_per_token}
    if shape.has_bias:
        record["bias"] = True
    if max_tokens:
        record["buckets"] = list(token_buckets(max_tokens * shape.rows_per_token))
    return record
