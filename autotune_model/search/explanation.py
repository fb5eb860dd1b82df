"""Why the search did what it did with each tactic of one problem."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autotune_model.cost_models.predictor import Prediction
from autotune_model.search import Bench, Search
from autotune_model.search.trial import Trial
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.problem import Problem


@dataclass(frozen=True, slots=True)
class Verdict:
    candidate: Candidate
    prediction: Prediction  # Before any timing of this problem.
    measured_us: float | None
    is_chosen: bool
    why: str


def explain(
    search: Search, problem: Problem, candidates: Sequence[Candidate], bench: Bench
) -> list[Verdict]:
    """Tune the problem. The timed tactics come first, in order, then the rest, likeliest first."""
    predictions = search.predictor.predict(problem, candidates)
    trial, winner = search.run_trial(problem, candidates, bench)
    gains = trial.belief.expected_gains(winner).tolist()
    reasons: dict[int, list[str]] = {}
    for place, timing in enumerate(trial.timings, start=1):
        reasons.setdefault(timing.number, []).append(f"timing {place}: {timing.reason}")
    for number, failure in trial.failures.items():
        reasons.setdefault(number, []).append(f"failed: {failure}")
    reasons.setdefault(winner, ["not timed: the best prediction"])
    for number in sorted(set(range(len(gains))) - set(reasons), key=lambda each: -gains[each]):
        reasons[number] = [f"not timed: {_why_untimed(search, trial, number, gains[number])}"]
    measured_us = [us if us < math.inf else None for us in trial.latency_us.tolist()]
    return [
        Verdict(candidates[i], predictions[i], measured_us[i], i == winner, "; ".join(why))
        for i, why in reasons.items()
    ]


def _why_untimed(search: Search, trial: Trial[Any], number: int, gain: float) -> str:
    if not search.may_time(trial):
        return "no timings were left"
    cost = "compile" if gain > trial.prices.of_timing and trial.needs_compile[number] else "timing"
    return f"expected to gain {gain:.2%}, too little for a {cost}"
