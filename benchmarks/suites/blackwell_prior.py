"""The untimed prior for Blackwell, against FlashInfer's recorded picks and published timings."""

import argparse
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.database import PerfDatabase
from autotune_model.cost_models.gemm import prior
from autotune_model.cost_models.gemm.card_constants import CardConstants
from autotune_model.cost_models.predictor import Predictor
from autotune_model.files.csv_rows import read_rows
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.device import Device
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.problem import Problem, layer_of
from benchmarks.fitting import cards
from benchmarks.harness.published_tables import error_percent

COLUMNS = ("pr", "gpu", "variant", "m", "n", "k", "latency_us")
SHORTLISTS = (1, 3, 8)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("picks", type=Path, help="a CSV with the columns m, n, k, tactic, wins")
    parser.add_argument("timings", type=Path, help=f"a CSV with the columns {', '.join(COLUMNS)}")


def run(args: argparse.Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    rows, summary = _latency_errors(args.timings)
    return rows, _covered_percent(cards.read_picks(args.picks)) | summary


def _covered_percent(picks: cards.Picks) -> dict[str, Any]:
    """Of the picks in our first few, with the card's constants fitted on the other layers."""
    candidates = [Candidate("cutlass", *each) for each in enumerate(cards.PICKED_FROM)]
    device, covered = known_device(cards.PICKS_SYSTEM), {}
    assert device is not None
    for layer in sorted(set(map(layer_of, picks))):
        others = {problem: each for problem, each in picks.items() if layer_of(problem) != layer}
        with patch.object(
            prior, "card_constants", return_value=cards.fit(cards.PICKS_SYSTEM, others)
        ):
            predictor = Predictor(device)
            for problem in picks.keys() - others.keys():
                ranked = [each.sub_tactic for each in predictor.rank(problem, candidates)]
                covered[problem] = 100 * picks[problem][ranked].cumsum()
    mean = np.mean(list(covered.values()), axis=0)
    return {f"picks in our top {count}": round(mean[count - 1], 1) for count in SHORTLISTS}


def _latency_errors(timings: Path) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The winning tactics were not recorded, so the best predicted meets the best measured."""
    database, rows, summary = PerfDatabase(), [], {}
    for (pull_request, gpu), best_us in _fastest_us(timings).items():
        device = known_device(gpu.replace(" ", "_"))
        assert device is not None, gpu
        problems, actual_us = list(best_us), np.array(list(best_us.values()))
        estimates_us = {"prior": _prior_us(device, problems)}
        with patch.object(prior, "card_constants", return_value=CardConstants({}, {})):
            estimates_us["prior without card constants"] = _prior_us(device, problems)
        estimates_us["perf database"] = np.array(
            [1000 * database.estimate_problem(device.name, p).latency_ms for p in problems]
        )
        for name, estimated_us in estimates_us.items():
            scores = error_percent(estimated_us, actual_us)
            scores["median_ratio"] = round(float(np.median(estimated_us / actual_us)), 2)
            rows.append(
                {"pr": pull_request, "gpu": gpu, "shapes": len(problems), "of": name, **scores}
            )
            summary[f"{gpu} (pull request {pull_request}, {len(problems)} shapes), {name}"] = scores
    return rows, summary


def _fastest_us(path: Path) -> dict[tuple[str, str], dict[Problem, float]]:
    """Only timings of one pull request can be compared, and its "top1" rows not even those."""
    fastest: dict[tuple[str, str], dict[Problem, float]] = {}
    for row in read_rows(path, COLUMNS):
        if "top1" not in row.text("variant", ""):
            best_us = fastest.setdefault((row.text("pr"), row.text("gpu")), {})
            problem = Problem(row.integer("m"), row.integer("n"), row.integer("k"))
            best_us[problem] = min(best_us.get(problem, np.inf), float(row.text("latency_us")))
    return fastest


def _prior_us(device: Device, problems: list[Problem]) -> Floats:
    predictor = Predictor(device, [])
    candidates = [
        Candidate("cutedsl", *each) for each in enumerate(cards.typical_geometries(device))
    ]
    return np.array(
        [min(each.latency_us for each in predictor.predict(p, candidates)) for p in problems]
    )
