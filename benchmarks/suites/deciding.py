"""The search's own cost: time to decide, time and memory to load, and growth with table size."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from autotune_model.cost_models.predictor import Predictor
from autotune_model.cost_models.tables import SHIPPED_FOLDER, read_table, write_rows
from autotune_model.measure.replay import Recording
from autotune_model.search import Search
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.known_devices import KNOWN_DEVICES
from autotune_model.tactics.problem import Problem
from benchmarks.harness.held_out import family_sweep, models

SWEEP = SHIPPED_FOLDER / "h100.parquet"
TACTICS = 100
# From a fresh interpreter to the first ranking, which includes fitting the tables.
LOAD = """
import json, sys, time
started_s = time.perf_counter()
from autotune_model.cost_models.predictor import Predictor
from autotune_model.cost_models.tables import read_table, shipped_tables
from autotune_model.tactics.known_devices import known_device
tables = [read_table(path) for path in sys.argv[1:]] or shipped_tables("h100")
table = next(each for each in tables if each.conditions[0].problem.op == "gemm")
rivals = [table.candidates[i] for i in table.candidate_of_row[table.conditions_of_row == 0]]
Predictor(known_device("h100"), tables).rank(table.conditions[0].problem, rivals)
seconds = time.perf_counter() - started_s
peak_kib = next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]
print(json.dumps({"rows": sum(map(len, tables)), "seconds": seconds, "mib": int(peak_kib) / 1024}))
"""


def add_arguments(parser: ArgumentParser) -> None:
    """It has no options."""


def run(args: Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    sweep = read_table(SWEEP)
    model = next(models(sweep, sweep))
    recording = Recording(model.sweep)
    rows: list[dict[str, Any]] = []
    for copies, has_tables in product((1, 11), (True, False)):
        predictor = Predictor(recording.device, model.tables if has_tables else ())
        case = f"deciding, {'with' if has_tables else 'no'} tables"
        benches = {each: _copies_bench(recording, each, copies) for each in recording.problems()}
        rows.append({"case": case, **_decide(predictor, benches)})
    rows.append({"case": "deciding, no tables, one list of tactics", **_decide_on_one_list()})
    for count in (1000, 2000, 4000):
        rows.append({"case": "undescribed tactics, all timed", **_decide_blindly(count)})
    rows.append({"case": "loading the shipped tables", **_load()})
    with tempfile.TemporaryDirectory() as folder:
        for copies in (2, 22):
            path = Path(folder) / "large.parquet"
            write_rows(path, _enlarged(sweep.rows, copies))
            rows.append({"case": "loading a large table", **_load(path)})
    figures = [{k: round(v, 2) for k, v in row.items() if k != "case"} for row in rows]
    return rows, {
        "results": [f"{row['case']}: {each}" for row, each in zip(rows, figures, strict=True)]
    }


class _Bench:
    """It costs next to nothing, so all the time is the search's."""

    def __init__(self, candidates: Sequence[Candidate], latencies_us: Sequence[float]) -> None:
        self.candidates = candidates
        self._latency_us = dict(zip(map(id, candidates), latencies_us, strict=True))

    def is_compiled(self, candidate: Candidate) -> bool:
        return True

    def compile_ahead(self, candidates: Sequence[Candidate]) -> None:
        """Nothing needs it."""

    def measure(self, candidate: Candidate, best_us: float | None) -> Sequence[float]:
        return (self._latency_us[id(candidate)],)

    def check(self, candidate: Candidate) -> bool:
        return True


def _copies_bench(recording: Recording, problem: Problem, copies: int) -> _Bench:
    """Copies of 100 of the problem's tactics, the best among them."""
    best, *others = sorted(
        recording.candidates(problem), key=lambda each: recording.latency_us(problem, each)
    )
    listed = [*Random(0).sample(others, TACTICS - 1), best]
    candidates = [_copy(each, copy) for copy in range(copies) for each in listed]
    return _Bench(candidates, [recording.latency_us(problem, each) for each in listed] * copies)


def _copy(candidate: Candidate, copy: int) -> Candidate:
    return replace(candidate, sub_tactic=(candidate.sub_tactic, copy)) if copy else candidate


def _decide_on_one_list() -> dict[str, float]:
    """As in most hosts. Our own runners list other tactics for each problem."""
    recording = Recording(next(models(family_sweep("Triton FP8"), None)).sweep)
    listed = Random(0).sample(recording.candidates(recording.problems()[0]), TACTICS)
    benches = {
        problem: _Bench(listed, [recording.latency_us(problem, each) for each in listed])
        for problem in recording.problems()
    }
    return _decide(Predictor(recording.device), benches)


def _decide_blindly(count: int) -> dict[str, float]:
    unknown = [Candidate("unknown", number) for number in range(count)]
    bench = _Bench(unknown, [10.0 + number % 97 for number in range(count)])
    started_s = time.process_time()
    Search(Predictor(KNOWN_DEVICES[0])).tune(Problem(64, 4096, 4096), unknown, bench)
    return {"tactics": count, "seconds": time.process_time() - started_s}


def _decide(predictor: Predictor, benches: Mapping[Problem, _Bench]) -> dict[str, float]:
    """The first problem fits the tables, which counts as loading."""
    search = Search(predictor)
    spent_ms = []
    for problem, bench in benches.items():
        started_s = time.process_time()
        search.tune(problem, bench.candidates, bench)
        spent_ms.append(1e3 * (time.process_time() - started_s))
    return {
        "tactics": statistics.fmean(len(bench.candidates) for bench in benches.values()),
        "first_ms": spent_ms[0],
        "mean_ms": statistics.fmean(spent_ms[1:]),
        "median_ms": statistics.median(spent_ms[1:]),
    }


def _enlarged(rows: pa.Table, copies: int) -> pa.Table:
    column = rows.column_names.index("n")
    return pa.concat_tables(
        rows.set_column(column, "n", pc.add(rows["n"], 16 * copy)) for copy in range(copies)
    )


def _load(*paths: Path) -> dict[str, float]:
    command = [sys.executable, "-c", LOAD, *map(str, paths)]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(3)]
    return {name: statistics.median(each[name] for each in runs) for name in runs[0]}
