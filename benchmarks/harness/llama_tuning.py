"""Llama 3.1 8B as a tuning job, and tables that have never seen its shapes."""

import os
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from autotune_model.cli.commands.demo import LLAMA_8B
from autotune_model.cost_models.tables import SHIPPED_FOLDER, read_table, write_rows
from autotune_model.measure.replay import regret_percent
from autotune_model.runners.nvfp4 import random_operands, scale_bytes
from autotune_model.tactics.buckets import token_buckets
from autotune_model.tactics.problem import Problem

# Not one of the model's. Each tuner first runs on it, to load kernels and start its libraries.
REHEARSAL = Problem(4096, 1024, 1024)


def add_job_arguments(parser):
    parser.add_argument(
        "--quick", action="store_true", help="one layer and four buckets: a check, not a figure"
    )
    parser.add_argument(
        "--no-sweep", action="store_true", help="leave out the slow rival, and so the ratios"
    )
    parser.add_argument(
        "--tables",
        type=Path,
        nargs="+",
        default=sorted(SHIPPED_FOLDER.glob("*.parquet")),
        metavar="FILE",
        help="in place of the shipped tables",
    )


class Job:
    def __init__(self, quick):
        layers, max_tokens = (LLAMA_8B[:1], 8) if quick else (LLAMA_8B, 4096)
        self.largest = [replace(layer.problem, m=max_tokens) for layer in layers]
        self.problems = [
            replace(each, m=m) for each in self.largest for m in token_buckets(max_tokens)
        ]
        self.layers = [inputs_for(each) for each in self.largest]

    def inputs(self, problem):
        largest = replace(problem, m=self.largest[0].m)
        return first_tokens(self.layers[self.largest.index(largest)], problem.m)


def inputs_for(problem):
    return list(random_operands(problem, "cuda")[:5])


def first_tokens(inputs, m):
    act, weight, act_sf, *rest = inputs
    return [act[:m], weight, act_sf[: scale_bytes(m, 2 * act.shape[1])], *rest]


def load_every_kernel(runner):
    """So that no contestant pays for it."""
    inputs, seen = inputs_for(REHEARSAL), set()
    for m in token_buckets(REHEARSAL.m):
        some = first_tokens(inputs, m)
        for tactic in set(runner.get_valid_tactics(some, None)) - seen:
            runner(some, tactic=tactic)
            seen.add(tactic)
    torch.cuda.synchronize()


@contextmanager
def files_without_llama(paths):
    """Copies of the tables, on disk so that reading them is part of what is timed."""
    shapes = {(layer.problem.n, layer.problem.k) for layer in LLAMA_8B}
    with tempfile.TemporaryDirectory() as folder:
        copies = []
        for path in paths:
            table = read_table(path)
            keep = [(each.problem.n, each.problem.k) not in shapes for each in table.conditions]
            if any(keep):
                copies.append(Path(folder) / path.name)
                write_rows(copies[-1], table.select(keep).rows)
        yield copies


@contextmanager
def empty_caches():
    """No winners and no stored timings. The process keeps its folder of compiled kernels."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, AUTOTUNE_MODEL_CACHE_DIR=folder),
    ):
        yield


def seconds_for(work):
    torch.cuda.synchronize()
    started_s = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started_s


def pick_rows(problems, picks, retime):
    """Every contestant's pick for every problem, timed again side by side."""
    rows = []
    for problem in problems:
        times_us = retime(problem, [each[problem] for each in picks.values()])
        rows += [
            {
                "kind": "pick",
                "contestant": name,
                **{"m": problem.m, "n": problem.n, "k": problem.k},
                "tactic": repr(each[problem]),
                "latency_us": times_us[each[problem]],
            }
            for name, each in picks.items()
        ]
    return rows


def compare_with_sweep(results, rows):
    """Adds to each result how much sooner it ended, and how much slower its picks are."""

    def times_us(name):
        return [row["latency_us"] for row in rows if row["contestant"] == name]

    for name in results.keys() - {"sweep"} if "sweep" in results else ():
        slower = [a / b - 1 for a, b in zip(times_us(name), times_us("sweep"), strict=True)]
        results[name]["times_sooner"] = results["sweep"]["seconds"] / results[name]["seconds"]
        results[name]["percent_slower_than_sweeps_picks"] = regret_percent(slower)
