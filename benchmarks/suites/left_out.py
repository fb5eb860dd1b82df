"""The search, with no tables, on kernel families that had no say in its constants. No GPU."""

from argparse import ArgumentParser, Namespace
from typing import Any

from autotune_model.cost_models.tables import read_table
from benchmarks.harness.held_out import (
    DATA,
    FAMILIES,
    family_sweep,
    left_out_constants,
    models,
    one_line,
    score,
    warm_up,
)

# No fit reads these, so the shipped constants judge them. The last two are no GEMMs.
NEVER_FITTED = ("int8", "attention", "norm")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="deals the shapes into models")


def run(args: Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    cases = {name: (family_sweep(name), left_out_constants(name)) for name in FAMILIES}
    for name in NEVER_FITTED:
        cases[f"Triton {name}"] = read_table(DATA / f"families/triton-{name}.parquet"), None
    rows = [
        {"family": name, **score(list(map(warm_up, models(sweep, None, args.seed, constants))))}
        for name, (sweep, constants) in cases.items()
    ]
    return rows, {row["family"]: one_line(row) for row in rows}
