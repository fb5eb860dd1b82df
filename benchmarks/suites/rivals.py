"""Regret against timings spent, beside nvMatmulHeuristics and simpler rankers. No GPU."""

import math
import statistics
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from autotune_model.cost_models.tables import Table, read_table
from autotune_model.measure import scoring as evaluation
from autotune_model.measure.replay import Recording
from autotune_model.tactics.candidate import Candidate, Tactic
from autotune_model.tactics.problem import Problem
from benchmarks.harness.held_out import DATA, Model, families, models, score, warm_up, with_tactics
from benchmarks.harness.nv_heuristics import NvHeuristics

SHORTLISTS = (1, 2, 3, 5, 8, 16)
Curves = dict[str, list[dict[str, float]]]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="deals the shapes into models")


def run(args: Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The summary's curves, which ``report`` draws, are of the tactics that every rival ranks."""
    sweeps = families(read_table(DATA / "h100.parquet"))
    cutlass = with_tactics(sweeps["bfloat16 gemm"], lambda each: each.backend != "cublaslt")
    fields = {
        "72 CUTLASS tactics": _curves(cutlass, args.seed, {"nvMatmulHeuristics": NvHeuristics()}),
        "bf16": _curves(
            sweeps["bfloat16 gemm"], args.seed, {"cuBLASLt's order": evaluation.library_order}
        ),
        "Triton NVFP4": _curves(sweeps["w4a16_nvfp4 gemm"], args.seed, {}),
    }
    rows = [
        {"tactics": tactics, "ranker": ranker, **point}
        for tactics, curves in fields.items()
        for ranker, points in curves.items()
        for point in points
    ]
    line = "{timings:.1f}: {mean_regret_pct:.2f} / {p95_regret_pct:.1f} / {worst_regret_pct:.0f}"
    figures = {
        f"{tactics}, {ranker}": "; ".join(map(line.format_map, points))
        for tactics, curves in fields.items()
        for ranker, points in curves.items()
    }
    drawn = {name: each for name, each in fields["72 CUTLASS tactics"].items() if len(each) > 1}
    return rows, {"curves": drawn, "timings: mean / p95 / worst regret": figures}


def _curves(sweep: Table, seed: int, rivals: dict[str, evaluation.Ranker]) -> Curves:
    tabled, bare = list(models(sweep, sweep, seed)), list(models(sweep, None, seed))
    recordings = [Recording(model.sweep) for model in bare]
    rankers: dict[str, evaluation.Ranker] = rivals | {
        "best on average": _BestOnAverage(tabled),
        "random order": evaluation.random_order,
    }
    return {
        "autotune-model, tables": _with_shortlists(tabled),
        "autotune-model, no tables": _with_shortlists(bare),
        **{name: evaluation.shortlist_curve(recordings, rank) for name, rank in rankers.items()},
        "autotune-model, tables, default effort": [_point(tabled)],
        "autotune-model, no tables, default effort": [_point(bare)],
        "full sweep": [_point(bare, effort="exhaustive")],
    }


def _with_shortlists(held_out: Sequence[Model]) -> list[dict[str, float]]:
    """Exactly as many timings a problem as the rivals get, and like them free to compile."""
    return [_point(held_out, effort="exhaustive", max_timings=count) for count in SHORTLISTS]


def _point(held_out: Sequence[Model], **options: Any) -> dict[str, float]:
    warm_ups = [warm_up(model, **options) for model in held_out]
    regrets = [regret for each in warm_ups for regret in each.regrets]
    return evaluation.curve_point(score(warm_ups)["timings"], regrets)


class _BestOnAverage:
    """By mean log regret on the other shapes, at the nearest power of two of M."""

    def __init__(self, held_out: Sequence[Model]) -> None:
        self._means: dict[Problem, dict[Tactic, float]] = {}
        for model in held_out:
            others = Recording(model.tables[0])
            gaps: dict[int, dict[Tactic, list[float]]] = defaultdict(lambda: defaultdict(list))
            for problem in others.problems():
                for each in others.candidates(problem):
                    gap = math.log1p(others.regret(problem, each))
                    gaps[_octave(problem)][each.tactic].append(gap)
            for _, _, problem in model.sweep.conditions:
                of_tactics = gaps[_octave(problem)].items()
                self._means[problem] = {key: statistics.fmean(each) for key, each in of_tactics}

    def __call__(self, problem: Problem, candidates: Sequence[Candidate]) -> list[Candidate]:
        return sorted(candidates, key=lambda each: self._means[problem].get(each.tactic, math.inf))


def _octave(problem: Problem) -> int:
    return round(math.log2(problem.m))
