"""The predictor's constants, from any set of kernel families."""

from collections.abc import Sequence
from functools import cache
from itertools import chain, islice
from typing import Any

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.gemm import features, roofline
from autotune_model.cost_models.gemm.table_model import FACTOR_FIRMNESS, ROWS
from autotune_model.cost_models.learning.constants import Constants
from autotune_model.cost_models.learning.gaussian_process import Term
from benchmarks.fitting.descent import KERNEL_ROWS, fit_table_term, fit_terms
from benchmarks.fitting.episodes import Episode, episodes, sweep_rows
from benchmarks.harness.held_out import SHAPES_PER_MODEL, family_sweep, models

FACTOR_ROWS, FIRMNESS = 600, 2.0  # Of each family, and of all together.
MODELS = 2  # Replayed of each family.
TABLE_SHAPES = 4 * SHAPES_PER_MODEL  # A sweep of fewer shapes makes no table.


def _each(value: float, *names: str) -> dict[str, float]:
    return dict.fromkeys(names, value)


_COSTS = ("memory", "main_costs", "minor_costs", "in_sm")
_KERNEL = _each(4, "tile", "pipeline", "sharing", "threads") | {"flags": 1}
_PLACE = _each(4, "m", "layer", "counts") | _each(1, "tails", "fills", "row_fill", "regime")
_PLACE |= {"routed_tiles": 0.5}

# Which features each term has, and round figures for the fit to start from.
START = Constants(
    _each(1.0, *roofline.COSTS),
    {
        # Each cost's factor, for a whole family,
        "family": Term(
            _each(0.6, *_COSTS) | _each(0.1, "one", "position", "wave_waste", "occupancy"),
            {},
            "residual",
            "family",
        ),
        # and for kernels that are alike.
        "kernel": Term(
            _each(0.15, *_COSTS) | _each(0.03, "one", "per_round", "wave_waste"),
            {name: length / 2 for name, length in _KERNEL.items()},
            "residual",
            "family",
        ),
        # What no factor explains.
        "local": Term({"residual": 0.06, "table_sd": 0.5}, _PLACE | _KERNEL, within="family"),
        # What no feature shows.
        "tactic": Term(
            {"table_sd": 0.3, "is_hidden": 0.08, "is_listed": 0.03},
            _each(2, "m", "layer", "counts", "fills"),
            within="identity",
        ),
        "point": Term(
            {"table_sd": 0.2, "is_hidden": 0.03}
            | _each(0.01, "residual", "is_listed", "per_round"),
            {},
            within="point",
        ),
        # How many experts a problem's routing happens to reach.
        "routing": Term({"memory": 1.0, "one": 0.5}, {}, "routing_sd", "problem"),
    },
    Term(
        _each(0.1, *_COSTS) | {"one": 0.08, "position": 0.04},
        {
            name: length * (1 if name in ("fills", "regime") else 3)
            for name, length in (_PLACE | _KERNEL).items()
        }
        | {"position": 3},
    ),
    loser_sd=0.2,
)


def fit(families: Sequence[str]) -> Constants:
    samples = [each for name in families for each in sweep_rows(family_sweep(name), FACTOR_ROWS)]
    costs_us = np.hstack([each.points[features.COSTS] for each in samples])
    truth = np.concatenate([each.truth for each in samples])
    log_factors = roofline.fit_factors(costs_us, truth, np.zeros(len(costs_us)), FIRMNESS)
    factors = dict(zip(roofline.COSTS, np.exp(log_factors).round(2).tolist(), strict=True))
    tabled = list(filter(_makes_tables, families))
    replays = [
        *(_episodes(name, False) for name in families),
        *(_episodes(name, True) for name in tabled),
    ]
    terms, loser_sd = fit_terms(START.terms, START.loser_sd, replays)
    table_term = fit_table_term(START.table_term, list(map(_kernels, tabled)))
    return Constants(factors, terms, table_term, loser_sd)


def as_saved(constants: Constants) -> dict[str, Any]:
    return constants._asdict() | {
        "terms": {name: term._asdict() for name, term in constants.terms.items()},
        "table_term": constants.table_term._asdict(),
    }


def _makes_tables(name: str) -> bool:
    shapes = {(each.problem.n, each.problem.k) for each in family_sweep(name).conditions}
    return len(shapes) >= TABLE_SHAPES


@cache
def _episodes(name: str, has_tables: bool) -> list[Episode]:
    """Replayed with the starting figures, so that they owe nothing to any other family."""
    sweep = family_sweep(name)
    replayed = islice(models(sweep, sweep if has_tables else None, constants=START), MODELS)
    return list(chain.from_iterable(map(episodes, replayed)))


@cache
def _kernels(name: str) -> list[tuple[Floats, Floats]]:
    kernels = []
    for points, truth, compile_keys in sweep_rows(family_sweep(name), ROWS // 2):
        costs_us = points[features.COSTS]
        start = np.zeros(len(costs_us))
        costs_us *= np.exp(roofline.fit_factors(costs_us, truth, start, FACTOR_FIRMNESS))[:, None]
        errors, keys = truth - features.to_shares(points), np.array(compile_keys, dtype=str)
        distinct, counts = np.unique(keys, return_counts=True)
        for key in distinct[counts >= KERNEL_ROWS]:
            kernels.append((points[:, keys == key], errors[keys == key]))
    return kernels
