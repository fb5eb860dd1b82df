"""The predictor's fitted constants. ``python -m benchmarks.fitting`` writes them."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from autotune_model.cost_models.learning.gaussian_process import Term

CONSTANTS_FILE = Path(__file__).parents[1] / "data" / "constants.json"


class Constants(NamedTuple):
    factors: Mapping[str, float]  # On each of the roofline's costs.
    terms: Mapping[str, Term]  # How the prior errs, in log latency.
    table_term: Term  # What a perf table is smoothed with.
    loser_sd: float  # For each unit of gap: how badly a loser loses says little about winners.


def constants_from(saved: Mapping[str, Any]) -> Constants:
    terms = {name: Term(**each) for name, each in saved["terms"].items()}
    return Constants(saved["factors"], terms, Term(**saved["table_term"]), saved["loser_sd"])


@cache
def shipped_constants() -> Constants:
    return constants_from(json.loads(CONSTANTS_FILE.read_bytes()))
