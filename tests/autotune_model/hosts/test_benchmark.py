"""The benchmark of the hosts needs a GPU, so its hold on the plugin is tested here."""

import logging

import torch

from benchmarks.harness.live_hosts import LiveHost
from benchmarks.suites import hosts
from tests.autotune_model.hosts.warm_up import ALL_BACKENDS, operands


def test_the_plugin_searches_in_its_own_runs_and_not_for_the_sweep(trtllm, gpu, caplog):
    runner = trtllm.ops.NVFP4GemmUnifiedRunner(0, torch.bfloat16, ALL_BACKENDS.split(","))
    op = "trtllm::nvfp4_gemm::gemm"
    host = LiveHost(trtllm.tuner, trtllm.autotuner.autotune, op, runner, runner.tuning_config)
    layers = [operands(1, 7168, 2048)]

    _, searched = hosts.tune(host, layers, [])
    _, swept = hosts.tune(host, layers, None)

    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert not searched
    assert len(swept) == len(gpu.trtllm_tactics(1))
