"""The ops that multiply NVFP4 weights by 16-bit activations, which they take as they are."""

from collections.abc import Callable

import torch
from torch import Tensor

from autotune_model.ops import grouped, runtime
from autotune_model.ops.plans import find_plan
from autotune_model.ops.registration import define_op
from autotune_model.runners import nvfp4
from autotune_model.runners.base import UnsupportedError
from autotune_model.runners.grouped.operands import GroupedOperands
from autotune_model.runners.live_device import live_device
from autotune_model.runners.operands import (
    DTYPE_NAMES,
    W4A16_DTYPES,
    readable,
    w4a16_problem_of,
)
from autotune_model.runners.torch_private import current_gpu
from autotune_model.runners.unified import UnifiedRunner, parse_backends
from autotune_model.tactics.problem import Problem


def supports_w4a16(device: torch.device | str, dtype: torch.dtype = torch.bfloat16) -> bool:
    """Whether both ops can run on activations of ``dtype`` there. It compiles nothing."""
    device = torch.device(device)
    if dtype not in W4A16_DTYPES or device.type != "cuda":
        return dtype in W4A16_DTYPES and device.type == "cpu"
    with torch.cuda.device(device):
        problem = Problem(1, 128, 128, nvfp4.W4A16, DTYPE_NAMES[dtype])
        try:
            return bool(UnifiedRunner().candidates(problem, live_device(current_gpu())))
        except UnsupportedError:
            return False


def _gemm_on_gpu(
    act: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    alpha: Tensor,
    bias: Tensor | None = None,
    allowed_backends: str | None = None,
) -> Tensor:
    key = (act.nbytes, weight.shape, alpha.nbytes, bias is None, allowed_backends, current_gpu())
    starts = act.data_ptr() | weight.data_ptr() | weight_scale.data_ptr()
    tensors: tuple[Tensor, ...] = (act, weight, weight_scale, alpha)
    if bias is not None:
        tensors += (bias,)
        starts |= bias.data_ptr()
    plan = find_plan(key, tensors, starts)
    if plan is None:
        if (copy := readable(act)) is not act:
            return _gemm_on_gpu(copy, weight, weight_scale, alpha, bias, allowed_backends)
        problem = w4a16_problem_of(act, weight, weight_scale, alpha, bias)
        out_like = act.new_empty((*act.shape[:-1], problem.n), device="meta")
        plan = runtime.new_plan(key, tensors, problem, out_like, allowed_backends)
    out = plan.allocate()
    plan.launch(act, weight, None, weight_scale, alpha, bias, out)
    return out


def _gemm_output(
    act: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    alpha: Tensor,
    bias: Tensor | None = None,
    allowed_backends: str | None = None,
) -> Tensor:
    parse_backends(allowed_backends)
    problem = w4a16_problem_of(act, weight, weight_scale, alpha, bias)
    return act.new_empty((*act.shape[:-1], problem.n))


def _gemm_on_cpu(
    act: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    alpha: Tensor,
    bias: Tensor | None = None,
    allowed_backends: str | None = None,
) -> Tensor:
    out = _gemm_output(act, weight, weight_scale, alpha, bias, allowed_backends)
    return out.copy_(nvfp4.reference_gemm(act, weight, None, weight_scale, alpha, act.dtype, bias))


def _grouped_with(run: grouped.Implementation) -> Callable[..., Tensor]:
    def call(
        act: Tensor,
        weight: Tensor,
        weight_scale: Tensor,
        alpha: Tensor,
        offsets: Tensor | None,
        prob: Tensor | None = None,
        bias: Tensor | None = None,
        tokens: Tensor | None = None,
        activation: str | None = None,
        allowed_backends: str | None = None,
    ) -> Tensor:
        if run is grouped.on_gpu:
            act = readable(act)
        operands = GroupedOperands(
            act, weight, None, weight_scale, alpha, offsets, prob, None, bias, tokens
        )
        return run(operands, act.dtype, allowed_backends, activation, None).out

    return call


w4a16_gemm = define_op(
    "w4a16_gemm(Tensor act, Tensor weight, Tensor weight_scale, Tensor alpha, Tensor? bias=None, "
    "str? allowed_backends=None) -> Tensor",
    _gemm_on_gpu,
    _gemm_on_cpu,
    _gemm_output,
)
w4a16_grouped_gemm = define_op(
    "w4a16_grouped_gemm(Tensor act, Tensor weight, Tensor weight_scale, Tensor alpha, "
    "Tensor? offsets, Tensor? prob=None, Tensor? bias=None, Tensor? tokens=None, "
    "str? activation=None, str? allowed_backends=None) -> Tensor",
    *map(_grouped_with, grouped.IMPLEMENTATIONS),
)
