"""Latency error, and how often the 90% interval holds, on unseen shapes. No GPU."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune_model.cost_models.predictor import Predictor
from autotune_model.cost_models.tables import read_table
from autotune_model.measure.replay import Recording
from autotune_model.measure.scoring import prediction_quality
from autotune_model.search import Effort, Search
from benchmarks.harness.held_out import DATA, Model, families, models

CONTENDER = 1.25  # Predicted within this factor of the best prediction.


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--sweep", type=Path, default=DATA / "h100.parquet")


def run(args: Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for family, sweep in families(read_table(args.sweep)).items():
        cases: list[tuple[str, Any, Effort]] = [
            ("tables, no timing", sweep, "predict"),
            ("tables", sweep, "default"),
            ("no tables", None, "default"),
        ]
        for case, tables, effort in cases:
            made = [each for model in models(sweep, tables) for each in predictions(model, effort)]
            for tactics, kept in (
                ("contenders", [each for each in made if each[0]]),
                ("all", made),
            ):
                quality = prediction_quality([row for _, row in kept]) or {}
                rows.append({"family": family, "case": case, "tactics": tactics, **quality})
    line = (
        "error {median_error_percent:.1f}% median, {p90_error_percent:.1f}% p90; "
        "{inside_90_percent_interval:.0f}% inside"
    )
    return rows, {"{family}, {case}, {tactics}".format_map(r): line.format_map(r) for r in rows}


def predictions(model: Model, effort: Effort) -> Iterator[tuple[bool, tuple[float, float, float]]]:
    """Whether it is a contender, then (measured, predicted, uncertainty) just before its tuning."""
    recording = Recording(model.sweep)
    search = Search(Predictor(recording.device, model.tables), effort)
    for problem in recording.problems():
        candidates = recording.candidates(problem)
        predicted = search.predictor.predict(problem, candidates)
        bound_us = CONTENDER * min(each.latency_us for each in predicted)
        for candidate, each in zip(candidates, predicted, strict=True):
            measured_us = recording.latency_us(problem, candidate)
            yield each.latency_us < bound_us, (measured_us, each.latency_us, each.uncertainty)
        search.tune(problem, candidates, recording.bench(problem))
