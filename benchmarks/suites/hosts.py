"""Llama 3.1 8B tuned by each host over our unified runner, with and without the plugin (GPU).

The plugin's runs come first, so that whatever a process pays once is charged to them. Picks are
timed again by the host's own method.
"""

import statistics
from functools import partial
from types import SimpleNamespace
from unittest import mock

import autotune_model
from autotune_model.cost_models import tables
from benchmarks.harness import llama_tuning
from benchmarks.harness.live_hosts import live_flashinfer, live_trtllm, retimed_us

HOSTS = {"trtllm-stand-in": live_trtllm, "flashinfer": live_flashinfer}


def add_arguments(parser):
    llama_tuning.add_job_arguments(parser)
    parser.add_argument("--hosts", nargs="+", choices=HOSTS, default=list(HOSTS))


def run(args):
    job = llama_tuning.Job(args.quick)
    rows, summary = [], {"problems": len(job.problems)}
    with llama_tuning.files_without_llama(args.tables) as files:
        summary["table_rows"] = sum(len(tables.read_table(path)) for path in files)
        runs = {"tables": files, "no_tables": []} | ({} if args.no_sweep else {"sweep": None})
        for name in args.hosts:
            with HOSTS[name]() as host:
                host_rows, summary[name] = _race(host, job, runs)
            rows += [{"host": name, **row} for row in host_rows]
            print(name, summary[name], flush=True)
    return rows, summary


def _race(host, job, runs):
    llama_tuning.load_every_kernel(host.runner)
    rehearsal = llama_tuning.first_tokens(llama_tuning.inputs_for(llama_tuning.REHEARSAL), 1)
    _, timings = tune(host, [rehearsal], [])
    if timings:  # The host is sweeping, and each run would take minutes.
        raise RuntimeError("The plugin used the host's timer: see its warning")
    results, picks, timing_rows = {}, {}, []
    for name, files in runs.items():
        seconds, timings = tune(host, job.layers, files)
        results[name] = {"seconds": seconds, "host_timings": len(timings)}
        picks[name] = {problem: host.choose(job.inputs(problem)) for problem in job.problems}
        assert -1 not in picks[name].values(), f"{name} left a problem untuned"
        timing_rows += [
            {"kind": "timing", "contestant": name, "m": m, "n": n, "k": k}
            | {"tactic": repr(tactic), "latency_us": latency_us}
            for m, n, k, tactic, latency_us in timings
        ]

    def retime(problem, tactics):
        return retimed_us(partial(host.time_us, job.inputs(problem)), tactics)

    with host.autotune():  # FlashInfer keeps its timing's memory pool only in here.
        rows = llama_tuning.pick_rows(job.problems, picks, retime)
    llama_tuning.compare_with_sweep(results, rows)
    counts = [len(host.runner.get_valid_tactics(job.inputs(each), None)) for each in job.problems]
    tactics = {"fewest": min(counts), "mean": statistics.mean(counts), "most": max(counts)}
    return rows + timing_rows, {"tactics_a_problem": tactics, **results}


def tune(host, layers, table_files):
    """With the plugin and those tables, or without the plugin if they are None."""
    shipped = SimpleNamespace(glob=lambda pattern: table_files)
    with (
        llama_tuning.empty_caches(),
        mock.patch.multiple(tables, SHIPPED_FOLDER=shipped, _shipped=tables.read_table),
        host.recording() as timings,
    ):
        if table_files is not None:
            autotune_model.install()
        seconds = llama_tuning.seconds_for(lambda: host.tune(layers))
        autotune_model.uninstall()
    return seconds, timings
