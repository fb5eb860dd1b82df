"""What the plugin itself costs: at start-up, for each problem tuned, and at inference (no GPU).

It runs in the TensorRT-LLM stand-in, over simulated Blackwell tactics that take no time to time.
"""

import itertools
import logging
import re
import statistics
import subprocess
import sys
import time
import timeit
from unittest import mock

import torch

import autotune_model
from benchmarks.harness.llama_tuning import empty_caches
from benchmarks.stand_in import trtllm_stand_in
from benchmarks.stand_in.operands import operands
from benchmarks.stand_in.simulated_gpu import SimulatedGpu

OP = "trtllm::nvfp4_gemm::gemm"
SHAPES = ((7168, 2048), (2112, 7168), (4608, 7168), (7168, 2304))  # Of DeepSeek-V3 under TP 8.
BUCKETS = 13

RUBIN_TACTICS = [
    ("cutedsl", ("base", (rows, n, 256), (mma_rows, n, 128), *rest, "m", split_k))
    for (rows, mma_rows), n, *rest, split_k in itertools.product(
        ((128, 128), (256, 256), (256, 128), (512, 256)),
        (64, 128, 192, 256),
        ((2, 1), (2, 2), (4, 2), (2, 4)),
        (False,),
        (False, True),
        ("static", "clc_dynamic"),
        (1, 2, 4, 8),
    )
]


def add_arguments(parser):
    """It takes none."""


def run(args):
    logging.getLogger("autotune_model.hosts").setLevel("WARNING")
    summary = {"start_up_ms": _start_up_ms()}
    with SimulatedGpu().in_place_of_cuda() as gpu, trtllm_stand_in("2026") as host:
        blackwell = gpu.trtllm_tactics(16)
        rubin = [*blackwell[:40], *RUBIN_TACTICS]
        rows = [_tuning(host, gpu, tactics) for tactics in (blackwell, rubin)]
        summary["choose_one_us"] = _inference_us(host)
    return rows, summary | {"tuning": rows}


def _start_up_ms():
    """Python's own figure for importing the hook, which is all that the .pth file does."""
    command = [sys.executable, "-X", "importtime", "-c", "pass"]
    reports = [subprocess.run(command, capture_output=True, text=True).stderr for _ in range(21)]
    pattern = re.compile(r"(\d+) \| +_autotune_model_startup")
    return statistics.median(int(pattern.search(report)[1]) for report in reports) / 1e3


def _tuning(host, gpu, tactics):
    """The time of a warm-up, less the time inside the host's timer."""
    tuner, runner, in_timer_s = host.autotuner.AutoTuner.get(), _runner(host), []

    def time_ms(self, runner, inputs, tactic, tuning_config, use_cuda_graph=False):
        started_s = time.process_time()
        (m, half_k), n = inputs[0].shape, len(inputs[1])
        latency_us = gpu.latency_us(m, n, 2 * half_k, tactic)
        in_timer_s.append(time.process_time() - started_s)
        return latency_us / 1e3

    each_s = []
    with (
        empty_caches(),
        mock.patch.object(type(tuner), "_profile_single_kernel", time_ms),
        mock.patch.multiple(
            type(runner),
            get_valid_tactics=lambda *_: tactics,
            should_profile_tactic_in_subprocess=lambda *_: False,
        ),
    ):
        autotune_model.install()
        with host.autotuner.autotune():
            for (n, k), power in itertools.product(SHAPES, range(BUCKETS)):
                inputs = operands(1 << power, n, k)
                profile = host.autotuner.OptimizationProfile([each.shape for each in inputs])
                started_s, timings = time.process_time(), len(in_timer_s)
                tuner._profile_runners(OP, [runner], inputs, profile, runner.tuning_config)
                each_s.append(time.process_time() - started_s - sum(in_timer_s[timings:]))
        autotune_model.uninstall()
    return {
        "tactics": len(tactics),
        "timings_a_problem": len(in_timer_s) / len(each_s),
        "first_problem_ms": 1e3 * each_s[0],
        "later_problem_ms": 1e3 * statistics.mean(each_s[1:]),
    }


def _inference_us(host):
    tuner, runner, inputs = host.autotuner.AutoTuner.get(), _runner(host), operands(16, *SHAPES[0])
    best_us = {}
    for name, switch in [("on", autotune_model.install), ("off", autotune_model.uninstall)] * 10:
        switch()
        seconds = timeit.timeit(
            lambda: tuner.choose_one(OP, [runner], runner.tuning_config, inputs), number=1000
        )
        best_us[name] = min(best_us.get(name, float("inf")), 1e3 * seconds)
    return best_us


def _runner(host):
    return host.ops.NVFP4GemmUnifiedRunner(0, torch.bfloat16, ["cutlass"])
