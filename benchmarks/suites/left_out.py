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

# No fit reads these, so the shipped constants judge them. The last is no GEMM.
NEVER_FITTED = ("int8", "attention")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="deals the shapes into models")
    parser.add_argument(
        "--orders", type=int, default=4, help="replays each model from so many first layers"
    )
    parser.add_argument("--max-timings", type=int, help="the most for one problem")


def run(args: Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    cases = {name: (family_sweep(name), left_out_constants(name)) for name in FAMILIES}
    for name in NEVER_FITTED:
        cases[f"Triton {name}"] = read_table(DATA / f"families/triton-{name}.parquet"), None
    rows = []
    for name, (sweep, constants) in cases.items():
        warm_ups = [
            warm_up(model, first_layer=first, max_timings=args.max_timings)
            for model in models(sweep, None, args.seed, constants)
            for first in range(args.orders)
        ]
        rows.append({"family": name, **score(warm_ups)})
    return rows, {row["family"]: one_line(row) for row in rows}
