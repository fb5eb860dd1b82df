"""Each op eager, under torch.compile and in a CUDA graph, beside torch in bf16 (GPU).

A step is eight calls, each on its own weights. The time is the wall clock's, so it is the host's
or the GPU's, whichever is slower.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autotune_model import autotune, ops
from autotune_model.linear import NVFP4Linear
from autotune_model.runners import nvfp4
from autotune_model.runners.grouped.check import random_grouped_operands
from autotune_model.tactics.grouped_form import GroupedForm
from autotune_model.tactics.problem import Problem
from benchmarks.harness.live_hosts import retimed_us
from benchmarks.harness.llama_tuning import empty_caches, seconds_for

# No table holds these shapes.
DENSE_N, DENSE_K = 5376, 4608
EXPERTS, EXPERT_N, EXPERT_K = 16, 2560, 3072
TOKENS = (6, 1500)
CALLS, STEPS, ROUNDS = 8, 5, 25
DEVICE, DTYPE = "cuda", torch.bfloat16

Call = Callable[[], object]


def add_arguments(parser: ArgumentParser) -> None:
    """It takes no options."""


@torch.no_grad()
def run(args: Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    rows = []
    with empty_caches():
        for m in TOKENS:
            layers = [dict([*_dense_calls(m), *_grouped_calls(m)]) for _ in range(CALLS)]
            for name in layers[0]:
                rows.append({"call": name, "m": m, **_times_us([each[name] for each in layers])})
    line = "{eager_us:.1f} eager, {compiled_us:.1f} compiled, {graph_us:.1f} in a graph"
    return rows, {f"{row['call']}, M = {row['m']}": line.format_map(row) for row in rows}


def _dense_calls(m: int) -> Iterator[tuple[str, Call]]:
    x = torch.randn(m, DENSE_K, dtype=DTYPE, device=DEVICE)
    linear = nn.Linear(DENSE_K, DENSE_N, bias=False, dtype=DTYPE, device=DEVICE)
    operands = nvfp4.random_operands(Problem(m, DENSE_N, DENSE_K), DEVICE)[:5]
    yield "nn.Linear", partial(linear, x)
    yield "nvfp4_gemm", partial(ops.nvfp4_gemm, *operands, DTYPE)
    for op in ops.w4a16_gemm, ops.w4a8_gemm:
        yield op.name().partition("::")[2], partial(op, x, operands[1], *operands[3:])
    yield "nvfp4_quantize", partial(ops.nvfp4_quantize, x, nvfp4.global_scale_of(x))
    yield "NVFP4Linear", partial(NVFP4Linear.from_linear(linear), x)
    in_nvfp4 = NVFP4Linear.from_linear(linear, x.abs().max(), activations="nvfp4")
    yield "NVFP4Linear, FP4 activations", partial(in_nvfp4, x)


def _grouped_calls(m: int) -> Iterator[tuple[str, Call]]:
    for op, form in (
        (ops.nvfp4_grouped_gemm, GroupedForm()),
        (ops.nvfp4_grouped_gemm_quantized, GroupedForm("swiglu", "quantized")),
        (ops.nvfp4_grouped_gemm_glu, GroupedForm("swiglu", "preactivation")),
        (ops.nvfp4_grouped_gemm_dglu, GroupedForm("swiglu", "backward")),
    ):
        problem = form.problem(m, EXPERT_N, EXPERT_K, "bfloat16", EXPERTS)
        *operands, extra, _, _ = random_grouped_operands(problem, DEVICE)
        eighth = DTYPE if extra is None else extra
        yield op.name().partition("::")[2], partial(op, *operands, eighth, None, form.activation)
    x = torch.randn(m, EXPERT_K, dtype=DTYPE, device=DEVICE)
    weight = torch.randn(EXPERTS, EXPERT_N, EXPERT_K, dtype=DTYPE, device=DEVICE)
    offsets: Tensor = operands[5]
    yield "w4a16_grouped_gemm", partial(ops.w4a16_grouped_gemm, x, operands[1], *operands[3:6])
    yield "torch._grouped_mm", partial(torch._grouped_mm, x, weight.mT, offsets)


def _times_us(calls: Sequence[Call]) -> dict[str, float]:
    def step() -> list[object]:
        return [call() for call in calls]

    with autotune():
        step()
    torch.compiler.reset()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    steps = {"eager": step, "compiled": torch.compile(step, fullgraph=True), "graph": graph.replay}
    times_us = retimed_us(lambda name: _call_us(steps[name]), steps, ROUNDS)
    return {f"{name}_us": us for name, us in times_us.items()}


def _call_us(step: Call) -> float:
    def steps() -> None:
        for _ in range(STEPS):
            step()

    step()
    return 1e6 * seconds_for(steps) / (STEPS * CALLS)
