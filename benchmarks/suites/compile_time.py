"""Tuning from empty caches, as a sum: compiling here, plus timing from a ``tuning_time`` run.

FlashInfer's AutoTuner compiles each tactic when it first runs it, one after another. Ours makes the
requests that its search made on the GPU, to as many workers as this machine has cores.
"""

import ast
import json
import os
import tempfile
import time
from pathlib import Path

from autotune_model.runners.compile.kernel_cache import KernelCache
from autotune_model.runners.unified import UnifiedRunner
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.problem import Problem


def add_arguments(parser):
    parser.add_argument("timed", type=Path, help="the tuning_time.json of a run on a Hopper GPU")


def run(args):
    timed = json.loads(args.timed.read_text())
    requests = [
        (row["kind"], ast.literal_eval(row["tactic"]))
        for row in timed["rows"]
        if row["kind"] in ("hint", "wait")
    ]
    runner = UnifiedRunner(allowed_backends="cutlass")
    where = Problem(16, 4096, 4096), known_device("h100")
    every = [("wait", tactic) for tactic in runner.valid_tactics(*where)]
    cores = len(os.sched_getaffinity(0))
    rows = []
    # The sweep leaves no compile running, which would slow the run after it.
    for name, asked, workers in (("sweep", every, 1), ("cold", requests, cores)):
        steps = [(kind, runner.kernels(*where, tactic)) for kind, tactic in asked]
        compile_s, timing_s = _compile_s(steps, workers), timed["summary"][name]["seconds"]
        rows.append(
            {
                "contestant": name,
                "tactics_waited_for": len({tactic for kind, tactic in asked if kind == "wait"}),
                "compile_s_here": compile_s,
                "timing_s_on_gpu": timing_s,
                "sum_s": compile_s + timing_s,
            }
        )
    sweep, ours = rows
    return rows, {
        "label": "a sum: compiling on this machine, and timing on another",
        "gpus": timed["environment"]["gpus"],
        "cores": cores,
        "flashinfer": sweep,
        "ours": ours,
        "times_sooner": sweep["sum_s"] / ours["sum_s"],
    }


def _compile_s(steps, workers):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        cache = KernelCache(Path(folder), max_workers=workers)
        started_s = time.perf_counter()
        for kind, specs in steps:
            futures = [cache.compile(spec, urgent=kind == "wait") for spec in specs]
            for future in futures if kind == "wait" else ():
                future.result()
        return time.perf_counter() - started_s
