"""Scores a replayed warm-up against the sweep that it came from."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from random import Random
from typing import Any

from autotune_model.cost_models.predictor import interval_us
from autotune_model.measure.replay import Recording, regret_percent
from autotune_model.search import Outcome
from autotune_model.tactics.candidate import Candidate, Tactic
from autotune_model.tactics.problem import Problem

# The largest M of each range over which regret is also reported apart.
TOKEN_RANGES = {"decode": 16, "middle": 256, "prefill": math.inf}
CURVE_TIMINGS = (1, 2, 3, 5, 8, 16, 32)

# Puts a problem's candidates in the order in which a fixed shortlist would time them.
Ranker = Callable[[Problem, Sequence[Candidate]], Sequence[Candidate]]


def problem_row(recording: Recording, outcome: Outcome) -> dict[str, Any]:
    problem = outcome.problem
    return {
        **asdict(problem),
        "candidates": len(recording.candidates(problem)),
        "timed": [list(recording.label(problem, each.candidate)) for each in outcome.measurements],
        "measured_us": [each.latency_us for each in outcome.measurements],
        "predicted_us": list(outcome.predicted_us),
        "chosen": list(recording.label(problem, outcome.chosen)),
        "latency_us": recording.latency_us(problem, outcome.chosen),
        "best_us": recording.best_us(problem),
        "regret": recording.regret(problem, outcome.chosen),
    }


def summarize(recording: Recording, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    regrets = {each.problem: recording.regret(each.problem, each.chosen) for each in outcomes}
    timings = sum(len(each.measurements) for each in outcomes)
    timed_us = sum(timing.latency_us for each in outcomes for timing in each.measurements)
    compiled = compiled_tactics(outcomes)
    return {
        "problems": len(outcomes),
        "timings": timings,
        "timings_per_problem": timings / len(outcomes),
        "full_sweep_timings": sum(len(recording.candidates(problem)) for problem in regrets),
        "kernel_time_percent": 100 * timed_us / sum(map(recording.sweep_us, regrets)),
        "tactics_compiled": len(compiled),
        "compiles": len(set(compiled.values())),
        "regret_percent": regret_percent(list(regrets.values())),
        "regret_percent_by_tokens": regret_by_tokens(regrets),
        "prediction": prediction_quality(
            [
                (timing.latency_us, predicted_us, uncertainty)
                for each in outcomes
                for timing, predicted_us, uncertainty in zip(
                    each.measurements, each.predicted_us, each.uncertainties, strict=True
                )
            ]
        ),
    }


def compiled_tactics(outcomes: Sequence[Outcome]) -> dict[Tactic, str]:
    """The compile key of each distinct tactic timed or chosen, if it needs compiling."""
    used = [outcome.chosen for outcome in outcomes]
    used += [timing.candidate for outcome in outcomes for timing in outcome.measurements]
    return {each.tactic: each.compile_key for each in used if each.compile_key is not None}


def regret_by_tokens(regrets: Mapping[Problem, float]) -> dict[str, dict[str, float]]:
    ranges: dict[str, list[float]] = {name: [] for name in TOKEN_RANGES}
    for problem, regret in regrets.items():
        name = next(name for name, largest in TOKEN_RANGES.items() if problem.m <= largest)
        ranges[name].append(regret)
    return {name: regret_percent(each) for name, each in ranges.items() if each}


def prediction_quality(rows: Sequence[tuple[float, float, float]]) -> dict[str, float] | None:
    """From rows of (measured us, predicted us, uncertainty)."""
    if not rows:
        return None
    errors = sorted(abs(predicted_us / measured_us - 1) for measured_us, predicted_us, _ in rows)
    intervals = [(measured_us, interval_us(*prediction)) for measured_us, *prediction in rows]
    inside = [low <= measured_us <= high for measured_us, (low, high) in intervals]
    return {
        "median_error_percent": 100 * statistics.median(errors),
        "p90_error_percent": 100 * errors[int(0.9 * len(errors))],
        "inside_90_percent_interval": 100 * statistics.fmean(inside),
    }


def random_order(problem: Problem, candidates: Sequence[Candidate]) -> list[Candidate]:
    return Random(repr(problem)).sample(candidates, len(candidates))


def library_order(problem: Problem, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Only the tactics that a library ranks, in its order."""
    ranked = [each for each in candidates if each.geometry.list_position is not None]
    return sorted(ranked, key=lambda each: each.geometry.list_position or 0)


def shortlist_curve(recordings: Sequence[Recording], ranker: Ranker) -> list[dict[str, float]]:
    """The regret of timing the ranker's first few tactics. Empty if it has none for a problem."""
    orders = [
        [recording.regret(problem, each) for each in ranker(problem, recording.candidates(problem))]
        for recording in recordings
        for problem in recording.problems()
    ]
    if not all(orders):
        return []
    longest = max(map(len, orders))
    return [
        curve_point(
            statistics.fmean(min(count, len(order)) for order in orders),
            [min(order[:count]) for order in orders],
        )
        for count in sorted({min(count, longest) for count in CURVE_TIMINGS})
    ]


def curve_point(timings: float, regrets: Sequence[float]) -> dict[str, float]:
    percent = regret_percent(regrets)
    return {"timings": timings} | {f"{name}_regret_pct": each for name, each in percent.items()}
