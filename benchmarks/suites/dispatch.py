"""Host time of the ops on the GPU, beside torch.mm and FlashInfer's cached-tactic lookup."""

import importlib.util
import itertools
import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from autotune_model import autotune, ops
from autotune_model.cli.commands.demo import LLAMA_8B
from autotune_model.ops import runtime
from autotune_model.ops.plans import PLANS
from autotune_model.runners import nvfp4
from autotune_model.tactics.problem import Problem
from benchmarks.harness.live_hosts import LiveHost, live_flashinfer, retimed_us
from benchmarks.harness.llama_tuning import empty_caches, first_tokens, inputs_for

# torch.mm's host time depends on the shape: for some, cuBLAS launches two kernels.
PROBLEMS = [
    Problem(8, 1024, 1024),
    *(replace(layer.problem, m=m) for layer in LLAMA_8B for m in (1, 8)),
]
CALLS = 100  # Well short of filling the launch queue, so the host never waits for the GPU.
ROUNDS = 9
MAX_TOKENS = 256


def add_arguments(parser: ArgumentParser) -> None:
    """It takes no options."""


def run(args: Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    with empty_caches(), ExitStack() as stack:
        has_rival = importlib.util.find_spec("flashinfer") is not None
        host = stack.enter_context(live_flashinfer("cuda_core")) if has_rival else None
        rows = [_row(problem, host) for problem in PROBLEMS]
        new_m_us = _new_m_us(PROBLEMS[0])
    calls = [name for name, value in rows[0].items() if isinstance(value, float)]
    over_mm = {
        name: [row[name] / row["torch.mm"] for row in rows] for name in calls if "gemm" in name
    }
    return rows, {
        "host_us": {name: statistics.geometric_mean(row[name] for row in rows) for name in calls},
        "over_torch_mm": {name: {"least": min(r), "most": max(r)} for name, r in over_mm.items()},
        "first_call_at_a_new_m_us": new_m_us,
    }


def _row(problem: Problem, host: LiveHost | None) -> dict[str, Any]:
    inputs = inputs_for(problem)
    calls = _our_calls(inputs)
    with autotune():
        calls["ops.nvfp4_gemm"]()
        calls["ops.w4a16_gemm"]()
    if host is not None:
        host.tune([inputs])
        calls["FlashInfer's lookup"] = partial(
            host.tuner.choose_one, host.op, [host.runner], host.config, inputs
        )
    times_us = retimed_us(lambda name: _call_us(calls[name]), calls, ROUNDS)
    tactic, _ = runtime.dispatcher_for(inputs[0].device, None).choose(problem)
    return {"m": problem.m, "n": problem.n, "k": problem.k, "tactic": repr(tactic), **times_us}


def _our_calls(inputs: list[torch.Tensor]) -> dict[str, Callable[[], object]]:
    act, weight, act_sf, weight_scale, alpha = inputs
    x = nvfp4.dequantize(act, act_sf, torch.bfloat16)
    dense = nvfp4.dequantize(weight, weight_scale, torch.bfloat16).T
    global_scale, dtype = nvfp4.global_scale_of(x), torch.bfloat16
    return {
        "torch.mm": lambda: torch.mm(x, dense),
        "torch.ops.autotune_model.nvfp4_gemm": lambda: torch.ops.autotune_model.nvfp4_gemm(
            act, weight, act_sf, weight_scale, alpha, dtype
        ),
        "ops.nvfp4_gemm": lambda: ops.nvfp4_gemm(act, weight, act_sf, weight_scale, alpha, dtype),
        "ops.w4a16_gemm": lambda: ops.w4a16_gemm(x, weight, weight_scale, alpha),
        "F.linear": partial(torch.nn.functional.linear, x, dense.T),
        "nvfp4_quantize": lambda: torch.ops.autotune_model.nvfp4_quantize(x, global_scale),
        # Like FlashInfer's, it goes by shapes. The op then validates the tensors.
        "our lookup": lambda: PLANS[ops.dense.gemm_key(act, weight, dtype)],
    }


def _call_us(call: Callable[[], object]) -> float:
    call()
    torch.cuda.synchronize()
    start_s = time.perf_counter()
    for _ in itertools.repeat(None, CALLS):
        call()
    return 1e6 * (time.perf_counter() - start_s) / CALLS


def _new_m_us(problem: Problem) -> float:
    largest = inputs_for(replace(problem, m=MAX_TOKENS))
    with autotune():
        ops.nvfp4_gemm(*largest, torch.bfloat16)
    times_us = []
    for m in range(3, MAX_TOKENS, 6):
        inputs = first_tokens(largest, m)
        start_s = time.perf_counter()
        ops.nvfp4_gemm(*inputs, torch.bfloat16)
        times_us.append(1e6 * (time.perf_counter() - start_s))
    return statistics.median(times_us)
