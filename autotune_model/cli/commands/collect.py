"""``autotune-model collect``"""

import random
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from autotune_model.cli.commands import Report
from autotune_model.cli.commands.arguments import positive_float, whole_number
from autotune_model.cli.commands.gpu_job import add_layer_arguments, requested_layers, worker_gpu
from autotune_model.cli.commands.warmup_report import format_seconds
from autotune_model.cli.text_table import printable
from autotune_model.store.gpu_store import quarantine_path
from autotune_model.store.quarantine import Quarantine
from autotune_model.tactics.problem import Problem
from autotune_model.tuning.collect import collect
from autotune_model.tuning.ranks import joined_ranks
from autotune_model.tuning.warmup import Layer

MAX_BETWEEN = 1000


def add_arguments(parser: ArgumentParser) -> None:
    add_layer_arguments(parser)
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        metavar="TABLE",
        help="a parquet file; if it exists, only what it lacks is timed",
    )
    parser.add_argument(
        "--between",
        type=partial(whole_number, minimum=0, limit=MAX_BETWEEN),
        default=2,
        metavar="N",
        help="token counts to draw for each shape besides the buckets (default: 2)",
    )
    parser.add_argument(
        "--time-limit",
        type=positive_float,
        metavar="SECONDS",
        help="start no problem after this long; a rerun does the rest",
    )


def run(args: Namespace) -> Report:
    problems = [each for layer in requested_layers(args) for each in _problems(layer, args.between)]
    with joined_ranks() as ranks, worker_gpu(ranks.local_rank, args.backends) as gpu:
        quarantine = Quarantine(quarantine_path(), gpu.setup.device.name)
        done = collect(gpu, quarantine, problems, args.output, ranks, args.time_limit)
    if ranks.rank > 0:
        return Report(None, "")
    lines = [
        printable(f"{args.output} has {done.rows:,} rows, {done.new_rows:,} of them new."),
        f"Time: {format_seconds(done.seconds)}.",
    ]
    if done.unfinished:
        lines.append(f"{done.unfinished} of {len(problems)} problems are left for a rerun.")
    return Report(
        asdict(done), "\n".join(lines), exit_code=1 if done.unfinished or not done.rows else 0
    )


def _problems(layer: Layer, between: int) -> list[Problem]:
    """The draws are even in log M, and the same on every run, so that a rerun can resume."""
    draws = random.Random(f"{layer.problem.n}x{layer.problem.k}")
    buckets = {bucket.m for bucket in layer.buckets()}
    drawn = (round(layer.max_rows ** draws.random()) for _ in range(20 * between))
    others = list(dict.fromkeys(m for m in drawn if m not in buckets))[:between]
    return [replace(layer.problem, m=m) for m in sorted([*buckets, *others])]
