"""Against TensorRT-LLM itself, wherever it can be imported."""

import pytest
import torch

from autotune_model.hosts.plugin import install
from autotune_model.hosts.trtllm import adapter, runners
from autotune_model.runners.check import matches_reference
from autotune_model.runners.live_device import live_device
from autotune_model.runners.nvfp4 import random_operands
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.problem import Problem
from tests.autotune_model.hosts.warm_up import ALL_BACKENDS


@pytest.fixture
def host():
    reason = "TensorRT-LLM is not installed"
    pytest.importorskip("tensorrt_llm._torch.custom_ops", reason=reason, exc_type=ImportError)
    return pytest.importorskip("tensorrt_llm._torch.autotuner")


@pytest.fixture
def gemm(host):
    if live_device(0).fp4_flops is None:
        pytest.skip("TensorRT-LLM's NVFP4 kernels need FP4 tensor cores")
    host.AutoTuner.get().clear_cache()
    operands = random_operands(Problem(8, 4096, 4096), "cuda")

    def call():
        op = torch.ops.trtllm.nvfp4_gemm
        return operands, op(*operands[:5], torch.bfloat16, allowed_backends=ALL_BACKENDS)

    return call


def test_every_hook_fits(host):
    assert adapter.misfits(host) == []


@pytest.mark.gpu
def test_every_tactic_decodes(host, gemm):
    with host.AutoTuner.get().capture() as capture:
        gemm()
    choices = [choice for (choice,) in capture]
    name, tactics = type(choices[0][0]).__name__, [tactic for _, tactic in choices]
    candidates = runners.candidates_of(name, tactics, "")
    assert {each.backend for each in candidates if each.geometry == Geometry()} <= {"cutlass"}


@pytest.mark.gpu
def test_tuning_is_shortened_and_its_winner_is_right(host, gemm, caplog):
    install()
    with host.autotune():
        gemm()
    assert "in 4 problems" in caplog.text
    assert "standing aside" not in caplog.text
    assert len(host.AutoTuner.get().profiling_cache.cache) == 4
    assert matches_reference(*gemm())
