"""One audited problem, as a summary's JSON holds it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.problem import Problem, sizes_of


def audit_row(
    problem: Problem,
    candidates: Mapping[int, Candidate],
    timed: Iterable[int],
    winner: int,
    swept_us: Mapping[int, float],
    noise: float,
    sweep_s: float,
) -> dict[str, Any]:
    """Tactics go by position. ``timed`` and ``winner`` are from our search."""
    labels = {i: [each.backend, repr(each.sub_tactic)] for i, each in candidates.items()}
    best_us = min(swept_us.values())
    return {
        **{name: getattr(problem, name) for name in ("op", "dtype", "m", "n", "k", "sizes")},
        "layer": problem.op,
        "description": sizes_of(problem),
        "candidates": len(swept_us),
        "timed": [labels[i] for i in timed],
        "chosen": labels[winner],
        "latency_us": swept_us[winner],
        "best_us": best_us,
        "regret": swept_us[winner] / best_us - 1,
        "noise": noise if noise < math.inf else 0.0,
        "sweep_s": sweep_s,
    }
