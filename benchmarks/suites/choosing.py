"""Timings, regret and compiles of the search on shapes that its tables have not seen. No GPU."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune_model.cost_models.tables import Table, read_table
from benchmarks.harness.held_out import (
    DATA,
    Model,
    WarmUp,
    families,
    models,
    one_line,
    score,
    stored_timings,
    warm_up,
    with_opaque_libraries,
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--sweep", type=Path, default=DATA / "h100.parquet")
    parser.add_argument(
        "--other-gpu",
        type=Path,
        help="the same kernels on another GPU, to tune from --sweep's tables "
        "(default: the H200 sweep, if --sweep is left alone)",
    )
    parser.add_argument(
        "--tables",
        type=Path,
        help="a table of the same kernels, in place of --sweep's other shapes",
    )
    parser.add_argument("--seed", type=int, default=0, help="deals the shapes into models")


def run(args: Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    other_path = args.other_gpu
    if other_path is None and args.sweep == DATA / "h100.parquet":
        other_path = DATA / "h200.parquet"
    others = families(read_table(other_path)) if other_path else {}
    sweeps = families(read_table(args.sweep))
    tables = families(read_table(args.tables)) if args.tables else sweeps
    rows = [
        {"family": family, "case": case, **score(warm_ups)}
        for family, sweep in sweeps.items()
        for case, warm_ups in _cases(sweep, tables[family], others.get(family), args.seed)
    ]
    return rows, {f"{row['family']}: {row['case']}": one_line(row) for row in rows}


def _cases(
    sweep: Table, table: Table, other: Table | None, seed: int
) -> Iterator[tuple[str, list[WarmUp]]]:
    tabled, bare = list(models(sweep, table, seed)), list(models(sweep, None, seed))
    yield "tables", [warm_up(each) for each in tabled]
    yield "tables, no timing", [warm_up(each, effort="predict") for each in tabled]
    yield "tables, thorough", [warm_up(each, effort="thorough") for each in tabled]
    if other:
        yield "tables of another GPU", [warm_up(each) for each in models(other, table, seed)]
    first = [warm_up(each) for each in bare]
    yield "no tables", first
    yield "no tables, thorough", [warm_up(each, effort="thorough") for each in bare]
    yield "no tables, second model", _second_models(bare, first)
    if any(each.geometry.list_position is not None for each in sweep.candidates):
        yield "tables, opaque library", [warm_up(with_opaque_libraries(each)) for each in tabled]
        yield "no tables, opaque library", [warm_up(with_opaque_libraries(each)) for each in bare]


def _second_models(bare: Sequence[Model], first: Sequence[WarmUp]) -> list[WarmUp]:
    """Each model again, with only what the one before it left in the timing store."""
    return [
        warm_up(replace(model, tables=[stored_timings(first[index - 1])]))
        for index, model in enumerate(bare)
    ]
