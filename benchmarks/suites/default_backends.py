"""Llama 70B in the TensorRT-LLM stand-in with its default 40 tactics, as bare indices (GPU).

Its own kernels need Blackwell. So its 32 CUTLASS indices launch our cutlass backend's kernels, and
its 8 cuBLASLt positions our cublaslt backend's, and the plugin is told nothing about either. Under
tensor parallelism the ranks run in turn on one GPU, and the slowest counts.
"""

from functools import partial
from types import SimpleNamespace

import torch

import autotune_model
from autotune_model.measure.replay import regret_percent
from autotune_model.runners.unified import UnifiedRunner
from autotune_model.tactics.buckets import token_buckets
from autotune_model.tactics.problem import Problem
from benchmarks.harness import llama_tuning
from benchmarks.harness.live_hosts import LiveHost
from benchmarks.stand_in import trtllm_stand_in

COUNTS = {"cutlass": 32, "cublaslt": 8}


def add_arguments(parser):
    parser.add_argument("--tp", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--max-tokens", type=int, default=8192)


def run(args):
    rows = []
    with trtllm_stand_in("2026") as stand_in:
        host = _host(stand_in)
        for tp in args.tp:
            shapes = (
                (10240 // tp, 8192),
                (8192, 8192 // tp),
                (57344 // tp, 8192),
                (8192, 28672 // tp),
            )
            layers = [llama_tuning.inputs_for(Problem(args.max_tokens, *each)) for each in shapes]
            rows.append({"tp": tp, **_compare(host, layers, tp)})
            print(rows[-1], flush=True)
    return rows, {"runs": rows}


def _compare(host, layers, tp):
    ours = [_tune(host, layers, tp, rank, has_plugin=True) for rank in range(tp)]
    with host.recording() as timings:
        theirs = [_tune(host, layers, tp, rank, has_plugin=False) for rank in range(tp)]
    swept_us = {(m, n, k, tactic): us for m, n, k, tactic, us in timings}
    regrets = []
    for key in ours[0][1]:
        (m, half_k), (n, _), *_ = key[-1]
        entries = [winners[key] for _, winners in ours if key in winners]
        _, tactic, _ = min(entries, key=lambda entry: entry[2])  # As the host's merge does.
        best_us = min(us for at, us in swept_us.items() if at[:3] == (m, n, 2 * half_k))
        regrets.append(swept_us[m, n, 2 * half_k, tactic] / best_us - 1)
    plugin_s, host_s = (max(seconds for seconds, _ in each) for each in (ours, theirs))
    seconds = {"host_s": host_s, "plugin_s": plugin_s, "sooner": host_s / plugin_s}
    return {**seconds, "host_timings": len(timings), **regret_percent(regrets)}


def _tune(host, layers, tp, rank, has_plugin):
    mapping = SimpleNamespace(rank=rank, tp_rank=rank, tp_size=tp)
    host.tuner.setup_distributed_state(mapping, SimpleNamespace(tp_cp_allgather=lambda obj: [obj]))
    with llama_tuning.empty_caches():
        if has_plugin:
            autotune_model.install()
        seconds = llama_tuning.seconds_for(partial(host.tune, layers))
        autotune_model.uninstall()
    return seconds, dict(host.tuner.profiling_cache.cache)


def _host(stand_in):
    ours = {name: UnifiedRunner(torch.bfloat16, name) for name in COUNTS}
    listed = {}

    def our_tactics(inputs):
        key = (len(inputs[0]), *inputs[1].shape)
        if key not in listed:
            found = {name: runner.get_valid_tactics(inputs) for name, runner in ours.items()}
            listed[key] = {
                (name, index): tactic
                for name, tactics in found.items()
                for index, tactic in enumerate(
                    sorted(tactics)[::2] if name == "cutlass" else tactics
                )
                if index < COUNTS[name]
            }
        return listed[key]

    class NVFP4GemmUnifiedRunner(stand_in.ops.NVFP4GemmUnifiedRunner):
        def get_valid_tactics(self, inputs, profile, **kwargs):
            return list(our_tactics(inputs))

        def forward(self, inputs, tactic=-1, **kwargs):
            return ours[tactic[0]](inputs, tactic=our_tactics(inputs)[tactic])

    runner = NVFP4GemmUnifiedRunner(0, torch.bfloat16, list(COUNTS))
    # The host's kernels are built ahead, so loading ours is charged to neither side.
    rehearsal = llama_tuning.inputs_for(llama_tuning.REHEARSAL)
    for m in token_buckets(llama_tuning.REHEARSAL.m)[::6]:
        inputs = llama_tuning.first_tokens(rehearsal, m)
        for tactic in our_tactics(inputs):
            runner(inputs, tactic=tactic)
    tuner, op = stand_in.autotuner.AutoTuner.get(), "trtllm::nvfp4_gemm::gemm"
    return LiveHost(tuner, stand_in.autotuner.autotune, op, runner, runner.tuning_config)
