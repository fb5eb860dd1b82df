"""Our own kernels under compute-sanitizer. Run as a script, this file launches them."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

from autotune_model.runners import fp8, nvfp4
from autotune_model.runners.backends.decode import bind_decode
from autotune_model.runners.grouped.check import random_grouped_operands
from autotune_model.runners.grouped.operands import empty_outputs
from autotune_model.runners.live_device import live_device
from autotune_model.runners.operands import empty_output
from autotune_model.runners.quantize import quantize_dynamic_on_gpu, quantize_on_gpu
from autotune_model.runners.unified import UnifiedRunner
from autotune_model.tactics.grouped_form import form_of
from autotune_model.tactics.problem import Problem

PROBLEMS = [Problem(m, n, k) for m in (3, 31, 129) for n, k in ((201, 464), (136, 1312))]
GROUPED_PROBLEMS = [
    Problem(m, 320, k, op="grouped_gemm", groups=5, form=form)
    for m, k in ((7, 1056), (201, 288))
    for form in ((), ("swiglu",), ("prob", "quantized", "swiglu"), ("backward", "geglu", "prob"))
]


@pytest.mark.gpu
@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.parametrize("dtype", ["nvfp4", nvfp4.W4A16])
def test_the_sanitizer_finds_nothing(tool, dtype):
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--print-limit=5"]
    # cuda-bindings probes the driver with calls that fail, and the tool undercounts our barriers.
    command += ["--report-api-errors=no", "--num-cuda-barriers=32"]
    ours_only = "--kernel-name=kernel_substring=kernel_cutlass"
    # With the allocator's cache, an access past a tensor's end would land in valid memory.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(
        [*command, ours_only, sys.executable, __file__, dtype],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[:2000]
    assert "launched every kernel" in result.stdout


@contextmanager
def named(*launch):
    """A fault ends the process, so the last line printed names its launch."""
    print(*launch, flush=True)
    yield
    torch.cuda.synchronize()


def on_gpu(operands):
    return [each if each is None else each.cuda() for each in operands]


def launch_every_kernel(dtype):
    runner, device = UnifiedRunner(allowed_backends="cutedsl,cuda_core"), live_device(0)
    form = ("bias", "feature_alpha") if dtype == nvfp4.W4A16 else ()
    for problem in (replace(each, dtype=dtype, form=form) for each in PROBLEMS):
        operands, out = on_gpu(nvfp4.random_operands(problem, "cpu")), empty_output(problem, "cuda")
        for candidate in runner.candidates(problem, device):
            if candidate.geometry.split_k in (1, 3):
                with named(problem, candidate.tactic):
                    runner.bind(problem, device, candidate.tactic)(*operands, out)
        act, weight, act_sf, weight_scale, alpha, _ = operands
        if act_sf is None:
            # Only our two conversions. The GEMM between them is cuBLASLt's.
            with named(problem, "FP8"), mock.patch.object(fp8, "scaled_mm"):
                fp8.gemm_on_gpu(act, weight[:128], weight_scale, alpha[:1], None)
        else:
            x = torch.empty(problem.m, problem.k, dtype=torch.bfloat16, device="cuda")
            bind_decode(device, "bfloat16", problem.k)(act, act_sf, 0, problem.m, x)
            quantize_on_gpu(x, alpha)
            quantize_dynamic_on_gpu(x, alpha)
    for problem in GROUPED_PROBLEMS:
        if dtype == "nvfp4" or form_of(problem.form).variant is None:
            launch_grouped_with_bad_offsets(runner, device, replace(problem, dtype=dtype))
    torch.cuda.synchronize()
    print("launched every kernel")


def launch_grouped_with_bad_offsets(runner, device, problem):
    operands = random_grouped_operands(problem, "cpu")
    operands.offsets[:3] = torch.tensor([-5, problem.m // 2, 1])
    operands.offsets[-2] = 2**31 - 1
    if operands.tokens is not None:
        operands.tokens[:2] = torch.tensor([-1, 2**31 - 1])
    tensors = on_gpu(operands)
    for candidate in runner.candidates(problem, device):
        with named(problem, candidate.tactic):
            runner.bind(problem, device, candidate.tactic)(
                *tensors, *empty_outputs(problem, "cuda")
            )


if __name__ == "__main__":
    launch_every_kernel(sys.argv[1])
