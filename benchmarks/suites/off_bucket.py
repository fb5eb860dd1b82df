"""Regret at token counts that were not tuned, beside rounding down to a bucket. No GPU."""

import statistics
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from autotune_model.cost_models.predictor import Predictor
from autotune_model.cost_models.tables import read_table
from autotune_model.measure.replay import Recording
from autotune_model.search import Search
from autotune_model.search.between_buckets import choose_between_buckets
from autotune_model.tactics.candidate import Candidate, Tactic
from autotune_model.tactics.problem import Problem, layer_of
from benchmarks.harness.held_out import DATA, Model, families, models

Winners = Mapping[int, tuple[Tactic, float | None]]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--sweep", type=Path, default=DATA / "h100.parquet")


def run(args: Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    rows = [
        {"case": f"{family}, {'with' if tables else 'no'} tables", **row}
        for family, sweep in families(read_table(args.sweep)).items()
        for tables in (sweep, None)
        for model in models(sweep, tables)
        for row in off_bucket_rows(model)
    ]
    columns: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for name, value in row.items():
            if name.endswith(("_pct", "_buckets")) and value is not None:
                columns[row["case"]][name].append(value)
    return rows, {
        case: {name: round(statistics.fmean(values), 2) for name, values in each.items()}
        for case, each in columns.items()
    }


def off_bucket_rows(model: Model) -> Iterator[dict[str, Any]]:
    """Only powers of two are timed. An extra bucket gets the best prediction, where a GPU would
    tune it, since a sweep holds few such M and those are the test.
    """
    recording = Recording(model.sweep)
    search = Search(Predictor(recording.device, model.tables))
    serving = Predictor(recording.device, model.tables)
    for _, of_layer in groupby(recording.problems(), key=layer_of):
        problems = list(of_layer)
        buckets = [each for each in problems if each.m.bit_count() == 1]
        tuned, extra = _tune(recording, search, buckets)
        for problem in sorted(set(problems) - set(buckets)):
            below, _ = tuned[max(m for m in tuned if m < problem.m)]
            down = [each for each in recording.candidates(problem) if each.tactic == below]
            yield {
                **{"m": problem.m, "n": problem.n, "k": problem.k, "extra_buckets": len(extra)},
                "ours_pct": _served_pct(recording, serving, problem, {**tuned, **extra}),
                "powers_of_two_only_pct": _served_pct(recording, serving, problem, tuned),
                # None where the sweep lacks that tactic at this M.
                "rounding_down_pct": 100 * recording.regret(problem, down[0]) if down else None,
            }


def _tune(recording: Recording, search: Search, buckets: list[Problem]) -> tuple[Winners, Winners]:
    def candidates_of(problem: Problem) -> list[Candidate]:
        return recording.candidates(min(each for each in buckets if each.m > problem.m))

    outcomes = [
        search.tune(each, recording.candidates(each), recording.bench(each)) for each in buckets
    ]
    extra = {
        each.m: (search.predictor.rank(each, candidates_of(each))[0].tactic, None)
        for each in search.extra_buckets(outcomes, candidates_of)
    }
    return {each.problem.m: (each.chosen.tactic, each.latency_us) for each in outcomes}, extra


def _served_pct(
    recording: Recording, predictor: Predictor, problem: Problem, winners: Winners
) -> float:
    tactics = {tactic for tactic, _ in winners.values()}
    listed = recording.candidates(problem)
    ready = [each for each in listed if each.tactic in tactics] or listed
    chosen = choose_between_buckets(predictor, problem, ready, winners)
    return 100 * recording.regret(problem, chosen)
