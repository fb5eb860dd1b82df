"""What the plugin costs at start-up, on an op too small to search, and at inference (no GPU).

It runs in the TensorRT-LLM stand-in, on a GPU that takes no time.
"""

import logging
import os
import re
import statistics
import subprocess
import sys
import timeit
from unittest import mock

import torch

import autotune_model
from benchmarks.harness.llama_tuning import empty_caches
from benchmarks.stand_in import trtllm_stand_in
from benchmarks.stand_in.operands import operands
from benchmarks.stand_in.simulated_gpu import SimulatedGpu

OP = "trtllm::nvfp4_gemm::gemm"
SHAPE = (7168, 2048)

# The host's tuning of one small op in a new process, where the GPU costs nothing.
SMALL_OP = """
import sys, time, torch
from benchmarks.stand_in import trtllm_stand_in
with trtllm_stand_in("2026") as host:
    class Runner(host.autotuner.TunableRunner):
        def get_valid_tactics(self, inputs, profile): return list(range(int(sys.argv[1])))
        def forward(self, inputs, tactic=-1): pass
    torch.cuda.get_device_name, torch.cuda.get_device_capability = str, lambda *_: (9, 0)
    host.autotuner.AutoTuner._timed_pass = lambda *_: 0.01
    tuner, inputs = host.autotuner.AutoTuner.get(), [torch.empty(8, 8)]
    began_s = time.perf_counter()
    with host.autotuner.autotune():
        tuner.choose_one("small", [Runner()], host.autotuner.TuningConfig(), inputs)
    print(1e3 * (time.perf_counter() - began_s))
"""


def add_arguments(parser):
    """It takes none."""


def run(args):
    logging.getLogger("autotune_model.hosts").setLevel("WARNING")
    summary = {"start_up_ms": _start_up_ms()}
    with SimulatedGpu().in_place_of_cuda(), trtllm_stand_in("2026") as host:
        summary["choose_one_us"] = _inference_us(host)
    rows = [
        {"tactics": count, "added_ms": _small_op_ms(count, "1") - _small_op_ms(count, "0")}
        for count in (2, 32)
    ]
    return rows, summary | {"small_ops": rows}


def _small_op_ms(tactics, switch):
    with empty_caches(), mock.patch.dict(os.environ, TLLM_AUTOTUNE_MODEL=switch):
        command = [sys.executable, "-c", SMALL_OP, str(tactics)]
        runs = [subprocess.run(command, capture_output=True, check=True) for _ in range(5)]
    return statistics.median(float(each.stdout) for each in runs)


def _start_up_ms():
    """Python's own figure for importing the hook, which is all that the .pth file does."""
    command = [sys.executable, "-X", "importtime", "-c", "pass"]
    reports = [subprocess.run(command, capture_output=True, text=True).stderr for _ in range(21)]
    pattern = re.compile(r"(\d+) \| +_autotune_model_startup")
    return statistics.median(int(pattern.search(report)[1]) for report in reports) / 1e3


def _inference_us(host):
    tuner, runner, inputs = host.autotuner.AutoTuner.get(), _runner(host), operands(16, *SHAPE)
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
