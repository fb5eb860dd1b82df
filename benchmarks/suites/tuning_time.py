"""Llama 3.1 8B tuned by our tuner and by FlashInfer's, on the same cutlass tactics (GPU).

Kernels are already compiled. Our time includes reading the tables, checking each winner against
the reference, and saving it. The "cold" run searches as if nothing were compiled, and notes what it
asks for; the ``compile_time`` suite then times those compiles.
"""

import statistics
from dataclasses import replace
from functools import partial

import torch

from autotune_model.cost_models.tables import read_table
from autotune_model.measure.live import LiveBench, LiveGpu, numbered_gpu
from autotune_model.store.gpu_store import Store
from autotune_model.timing import time_cold
from autotune_model.tuning.tuner import Options, Tuner
from benchmarks.harness import llama_tuning
from benchmarks.harness.live_hosts import live_flashinfer, retimed_us

BACKEND = "cutlass"
TUNES = 3  # Each from scratch. A tune of one second is easily disturbed, so the median counts.


def add_arguments(parser):
    llama_tuning.add_job_arguments(parser)


class _ColdGpu(LiveGpu):
    """Claims that a kernel is compiled only once it has been waited for."""

    def __init__(self, gpu, setup):
        super().__init__(gpu, setup)
        self.requests = []

    def bench(self, problem):
        return _ColdBench(self, problem, set())


class _ColdBench(LiveBench):
    def is_compiled(self, candidate):
        return ("wait", candidate.tactic) in self._gpu.requests

    def compile_ahead(self, candidates):
        self._gpu.requests += [("hint", each.tactic) for each in candidates]

    def prepare(self, candidate):
        self._gpu.requests.append(("wait", candidate.tactic))
        super().prepare(candidate)


def run(args):
    job, gpu = llama_tuning.Job(args.quick), torch.device("cuda", torch.cuda.current_device())
    setup = numbered_gpu(gpu.index, BACKEND).setup
    results, picks = {}, {}
    with live_flashinfer(BACKEND) as host, llama_tuning.files_without_llama(args.tables) as files:
        llama_tuning.load_every_kernel(host.runner)
        rehearsal = [replace(llama_tuning.REHEARSAL, m=m) for m in (1, 256)]
        _tune_ours(LiveGpu(gpu, setup), rehearsal, [])
        cold_gpu = _ColdGpu(gpu, setup)
        for name, paths in ("tables", files), ("no_tables", []):
            tunes = [_tune_ours(LiveGpu(gpu, setup), job.problems, paths) for _ in range(TUNES)]
            each_s = [result["seconds"] for result, _ in tunes]
            results[name], picks[name] = tunes[each_s.index(statistics.median_high(each_s))]
            results[name]["seconds_of_each_tune"] = each_s
        results["cold"], picks["cold"] = _tune_ours(cold_gpu, job.problems, files)
        if not args.no_sweep:
            host.tune([llama_tuning.inputs_for(rehearsal[0])])
            with host.recording() as timings:
                seconds = llama_tuning.seconds_for(lambda: host.tune(job.layers))
            results["sweep"] = {"seconds": seconds, "timings": len(timings)}
            picks["sweep"] = {each: host.choose(job.inputs(each)) for each in job.problems}
        rows = llama_tuning.pick_rows(job.problems, picks, partial(_retime, host.runner, job))
        tactics = len(host.runner.get_valid_tactics(job.layers[0], None))
        table_rows = sum(len(read_table(path)) for path in files)
    llama_tuning.compare_with_sweep(results, rows)
    rows += [{"kind": kind, "tactic": repr(tactic)} for kind, tactic in cold_gpu.requests]
    sizes = {"problems": len(job.problems), "tactics_a_problem": tactics, "table_rows": table_rows}
    return rows, sizes | results


def _tune_ours(gpu, problems, table_files):
    tuner = None

    def tune():
        nonlocal tuner
        options = Options(tables=[read_table(path) for path in table_files])
        tuner = Tuner(gpu, Store(gpu.setup), options)
        for problem in problems:
            tuner.tune(problem)
        tuner.store_timings()
        gpu.close()

    with llama_tuning.empty_caches():
        seconds = llama_tuning.seconds_for(tune)
    outcomes = [tuned.outcome for tuned in tuner.results.values()]
    result = {
        "seconds": seconds,
        "timings": sum(len(outcome.measurements) for outcome in outcomes),
        "seconds_by_activity": {k: round(s, 4) for k, s in tuner.stopwatch.seconds.items()},
    }
    return result, {outcome.problem: outcome.chosen.tactic for outcome in outcomes}


def _retime(runner, job, problem, tactics):
    """As a model serves them: back to back in a graph, each on weights that are out of L2."""
    act, weight, act_sf, weight_scale, alpha = job.inputs(problem)

    def time_us(tactic):
        def launch(weight, weight_scale):
            runner([act, weight, act_sf, weight_scale, alpha], tactic=tactic)

        launches = 8 if problem.m <= 256 else 2
        return time_cold(launch, (weight, weight_scale), launches, samples=3)

    return retimed_us(time_us, tactics, rounds=3)
