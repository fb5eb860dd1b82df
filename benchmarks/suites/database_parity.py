"""Compares the perf database's answers with aiconfigurator's, on every table that it will open."""

import argparse
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from autotune_model.cost_models.arrays import Ints
from autotune_model.cost_models.database import MissingSystemFlopsError, PerfDatabase
from autotune_model.cost_models.database.grid import sizes_of
from autotune_model.cost_models.database.operators import GATED, MOE, NONGATED, OPERATORS, Operator
from autotune_model.cost_models.database.rows import card_name, rows_where
from benchmarks.harness.published_tables import Aiconfigurator, systems_folder

MODES = ("SILICON", "HYBRID", "EMPIRICAL", "SOL")
DISTRIBUTIONS = ("balanced", "power_law_1.01", "power_law_1.2")
# For MoE it has no rung from dense rows, and no mode of its has one from another card.
SHARED_RUNGS = "xshape,xquant,xprofile"
TOLERANCE = 1e-9
Result = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op", choices=OPERATORS, default="moe")
    parser.add_argument(
        "--queries", type=int, default=150, help="for each table, dtype, distribution and mode"
    )


def run(args: argparse.Namespace) -> tuple[list[Result], Result]:
    operator, tables = OPERATORS[args.op], list(_tables(args.op))
    rows = [row for table in tables for row in compare(*table, operator, args.queries)]
    totals = {name: sum(row[name] for row in rows) for name in ("queries", "answered", "differ")}
    return rows, {"tables": len(tables), **totals}


def compare(
    system: str,
    backend: str,
    version: str,
    operator: Operator,
    count: int,
    distributions: Sequence[str] = DISTRIBUTIONS,
) -> Iterator[Result]:
    """A miss agrees only with a miss."""
    from aiconfigurator_core.sdk import common

    database, random = PerfDatabase([systems_folder()]), np.random.default_rng(0)
    key = database.catalog.card(card_name(system)).table_key(backend, version, operator.name)
    assert key is not None
    table = database.catalog.rows(key)
    dtypes = common.MoEQuantMode if operator is MOE else common.GEMMQuantMode
    # For fp8_static we subtract before interpolating and it after, so only the rows are equal.
    for dtype in [name for name in dtypes.__members__ if name != "fp8_static"]:
        own = rows_where(table, {"dtype": dtype})
        stored = sizes_of(own if len(own) else table, operator).T
        for mode, distribution in product(
            MODES, distributions if operator is MOE else ["balanced"]
        ):
            choices = {"backend": backend, "version": version, "mode": mode}
            choices |= {"op": operator.name, "distribution": distribution}
            try:
                ours = database.estimator(system, dtype, transfer_policy=SHARED_RUNGS, **choices)
            except MissingSystemFlopsError:
                break
            theirs = Aiconfigurator(systems_folder(), system, mode, backend, dtype, version)
            queries = _queries(random, stored, operator, count)
            expected_ms = [theirs.one(*q, distribution=distribution) for q in queries.tolist()]
            agrees = np.isclose(ours.many(queries).latency_ms, expected_ms, TOLERANCE, 0, True)
            yield {
                "system": system,
                "dtype": dtype,
                **choices,
                "queries": count,
                "answered": int(np.isfinite(expected_ms).sum()),
                "differ": int((~agrees).sum()),
                "example": str(queries[~agrees][:1].tolist()),
            }


def _queries(random: np.random.Generator, stored: Ints, operator: Operator, count: int) -> Ints:
    """Stored rows, some with other tokens, other sizes, or the other kind of expert."""
    queries: Ints = random.choice(stored, count)
    has_new_tokens = random.random(count) < 0.6
    queries[has_new_tokens, 0] = 2 ** random.uniform(0, 17, has_new_tokens.sum())
    factors = random.choice([0.5, 1, 1.5, 2], queries[:, 1:7].shape, p=[0.06, 0.82, 0.06, 0.06])
    queries[:, 1:7] = np.ceil(queries[:, 1:7] * factors)
    if operator is MOE:
        is_swapped = random.random(count) < 0.2
        queries[is_swapped, -1] = GATED + NONGATED - queries[is_swapped, -1]
    return queries


def _tables(op: str) -> Iterator[tuple[str, str, str]]:
    """It refuses the versions that it keeps only to fill gaps in newer ones."""
    for path in sorted(systems_folder().glob(f"data/*/{op}/*/*/{op}_perf.parquet")):
        system, _, backend, version, _ = path.parts[-5:]
        try:
            Aiconfigurator(systems_folder(), system, "SILICON", backend, version=version)
        except ValueError:
            continue
        yield system, backend, version
