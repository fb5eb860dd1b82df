"""Host time of the ops on the GPU, beside torch.mm and FlashInfer's cached-tactic lookup."""

import importlib.util
import itertools
import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from autotune_model import autotune, ops, runtime
from autotune_model.plans import PLANS
from autotune_model.runners import nvfp4
from autotune_model.tactics.problem import Problem
from benchmarks.live_hosts import live_flashinfer
from benchmarks.llama_tuning import empty_caches, first_tokens, inputs_for

# Small, so that the GPU keeps up with the host, and only the host's time is measured.
PROBLEM = Problem(8, 1024, 1024)
CALLS = 200  # Well short of filling the launch queue.
ROUNDS = 25
MAX_TOKENS = 256


def add_arguments(parser: ArgumentParser) -> None:
    """It takes no options."""


def run(args: Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    inputs = inputs_for(PROBLEM)
    with empty_caches(), ExitStack() as stack:
        with autotune(max_tokens=MAX_TOKENS):
            ops.nvfp4_gemm(*inputs, torch.bfloat16)
        calls = _our_calls(inputs)
        if importlib.util.find_spec("flashinfer"):
            host = stack.enter_context(live_flashinfer("cuda_core"))
            host.tune([inputs])
            calls["FlashInfer's lookup"] = lambda: host.tuner.choose_one(
                host.op, [host.runner], host.config, inputs
            )
        rounds = [{name: _call_us(call) for name, call in calls.items()} for _ in range(ROUNDS)]
        times_us = {name: statistics.median(each[name] for each in rounds) for name in calls}
        times_us["nvfp4_gemm, first call at a new M"] = _new_m_us()
        tactic, _ = runtime.dispatcher_for(inputs[0].device, None).choose(PROBLEM)
    rows = [{"call": name, "host_us": us} for name, us in times_us.items()]
    return rows, {"tactic": repr(tactic), "host_us": times_us}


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
        "nvfp4_quantize": lambda: torch.ops.autotune_model.nvfp4_quantize(x, global_scale),
        # Like FlashInfer's, it goes by shapes. The op then validates the tensors.
        "our lookup": lambda: PLANS[ops.gemm_key(act, weight, dtype)],
    }


def _call_us(call: Callable[[], object]) -> float:
    call()
    torch.cuda.synchronize()
    start_s = time.perf_counter()
    for _ in itertools.repeat(None, CALLS):
        call()
    return 1e6 * (time.perf_counter() - start_s) / CALLS


def _new_m_us() -> float:
    largest = inputs_for(replace(PROBLEM, m=MAX_TOKENS))
    times_us = []
    for m in range(3, MAX_TOKENS, 6):
        inputs = first_tokens(largest, m)
        start_s = time.perf_counter()
        ops.nvfp4_gemm(*inputs, torch.bfloat16)
        times_us.append(1e6 * (time.perf_counter() - start_s))
    return statistics.median(times_us)
