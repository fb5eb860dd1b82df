"""Microseconds a query of the perf database, beside aiconfigurator's Python API and its core."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from autotune_model.cost_models.arrays import Ints
from autotune_model.cost_models.database import Estimator, PerfDatabase
from benchmarks.harness.published_tables import Aiconfigurator, measured, systems_folder

SYSTEM = "b200_sxm"
BATCH = 10_000
SINGLES = 1000
ROUNDS = 5
# Its EMPIRICAL takes seconds for a whole batch, so it is timed on the first of the queries.
SLOW_MODE_QUERIES = 300

_OUR_FIRST_ANSWER = f"-m autotune_model estimate --system {SYSTEM} --m 100 --n 2880 --k 2880"
_THEIR_FIRST_ANSWER = f"""
from aiconfigurator_core.sdk import common, perf_database
from aiconfigurator_core.sdk.operations.gemm import GEMM
database = perf_database.get_database("{SYSTEM}", "trtllm", "current")
GEMM("gemm", 1.0, 2880, 2880, common.GEMMQuantMode.nvfp4)._engine_query(database, x=100)
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    database, random = PerfDatabase(), np.random.default_rng(0)
    rows, summary = [], {}
    for mode in ("SILICON", "HYBRID", "EMPIRICAL", "SOL", "LEARNED"):
        ours = database.estimator(SYSTEM, mode=mode)
        theirs = Aiconfigurator(systems_folder(), SYSTEM, "SILICON" if mode == "LEARNED" else mode)
        for sites in ("known", "new"):
            rounds = [_round(ours, theirs, _queries(random, sites)) for _ in range(ROUNDS)]
            times_us = {name: round(median(r[name] for r in rounds), 2) for name in rounds[0]}
            rows.append({"mode": mode, "sites": sites, **times_us})
            summary[f"{mode}, {sites} sites"] = times_us
    commands = {"ours": _OUR_FIRST_ANSWER.split(), "theirs": ["-c", _THEIR_FIRST_ANSWER]}
    summary["first answer of a process, s"] = {
        name: round(median(_seconds(partial(_python, words)) for _ in range(ROUNDS)), 2)
        for name, words in commands.items()
    }
    return rows, summary


def _queries(random: np.random.Generator, sites: str) -> Ints:
    """Fresh ones each round, so that neither side answers from a cache."""
    tokens = 2 ** random.uniform(0, 14, BATCH)
    if sites == "known":
        shapes = random.choice(measured(SYSTEM)[0][:, 1:], BATCH)
    else:
        shapes = 2 ** random.uniform(7, 16, (BATCH, 2))
    return np.column_stack([tokens, shapes]).astype(np.int64)


def _round(ours: Estimator, theirs: Aiconfigurator, queries: Ints) -> dict[str, float]:
    """Their operators, and for the Rust core their JSON, are made before the clock starts."""
    listed = queries.tolist()
    sample = listed[: SLOW_MODE_QUERIES if ours.request.mode == "EMPIRICAL" else BATCH]
    calls = [(theirs.operator(n, k), m) for m, n, k in sample]
    rust_calls = [(theirs.as_json([operator]), m + 1) for operator, m in calls]
    work: dict[str, tuple[Callable[[], object], int]] = {
        "ours_batch": (lambda: ours.many(queries), BATCH),
        "ours_single": (lambda: [ours.one(*query) for query in listed[:SINGLES]], SINGLES),
        "theirs_python": (lambda: [theirs.ask(*call) for call in calls], len(calls)),
        "theirs_rust": (lambda: theirs.ask_rust(rust_calls), len(calls)),
    }
    # Processor time, so that other programs cannot slow the longer jobs more than the short ones.
    return {name: _seconds(job, time.process_time) / n * 1e6 for name, (job, n) in work.items()}


def _python(words: list[str]) -> None:
    subprocess.run([sys.executable, *words], check=True, capture_output=True)


def _seconds(job: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    job()
    return clock() - start
