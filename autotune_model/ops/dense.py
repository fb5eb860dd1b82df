"""The dense GEMM's op."""

from collections.abc import Hashable

import torch
from torch import Tensor

from autotune_model.ops import runtime
from autotune_model.ops.plans import find_plan
from autotune_model.ops.registration import define_op
from autotune_model.runners import nvfp4
from autotune_model.runners.operands import empty_output, problem_of
from autotune_model.runners.torch_private import current_gpu
from autotune_model.runners.unified import parse_backends


def gemm_key(
    act_fp4: Tensor,
    weight: Tensor,
    output_dtype: torch.dtype,
    allowed_backends: str | None = None,
    has_bias: bool = False,
    column_major: bool = False,
) -> Hashable:
    """All that decides a call's tactic, and so the key of its plans."""
    gpu = current_gpu()
    # Given the weight's shape, the activation's size tells M, and is quicker to read than a shape.
    return act_fp4.nbytes, weight.shape, output_dtype, allowed_backends, has_bias, column_major, gpu


def _gemm_on_gpu(
    act_fp4: Tensor,
    weight: Tensor,
    act_sf: Tensor,
    weight_scale: Tensor,
    alpha: Tensor,
    output_dtype: torch.dtype,
    allowed_backends: str | None = None,
    bias: Tensor | None = None,
    column_major: bool = False,
) -> Tensor:
    key = gemm_key(act_fp4, weight, output_dtype, allowed_backends, bias is not None, column_major)
    tensors: tuple[Tensor, ...] = (act_fp4, weight, act_sf, weight_scale, alpha)
    starts = act_fp4.data_ptr() | weight.data_ptr() | act_sf.data_ptr() | weight_scale.data_ptr()
    if bias is not None:
        tensors += (bias,)
        starts |= bias.data_ptr()
    plan = find_plan(key, tensors, starts)
    if plan is None:
        problem = problem_of(
            act_fp4, weight, act_sf, weight_scale, alpha, output_dtype, bias, column_major
        )
        out_like = empty_output(problem, "meta", batched=act_fp4.dim() == 3)
        plan = runtime.new_plan(key, tensors, problem, out_like, allowed_backends)
    out = plan.allocate()
    plan.launch(act_fp4, weight, act_sf, weight_scale, alpha, bias, out)
    return out


def _gemm_output(
    act_fp4: Tensor,
    weight: Tensor,
    act_sf: Tensor,
    weight_scale: Tensor,
    alpha: Tensor,
    output_dtype: torch.dtype,
    allowed_backends: str | None = None,
    bias: Tensor | None = None,
    column_major: bool = False,
) -> Tensor:
    parse_backends(allowed_backends)
    problem = problem_of(
        act_fp4, weight, act_sf, weight_scale, alpha, output_dtype, bias, column_major
    )
    return empty_output(problem, act_fp4.device, batched=act_fp4.dim() == 3)


def _gemm_on_cpu(
    act_fp4: Tensor,
    weight: Tensor,
    act_sf: Tensor,
    weight_scale: Tensor,
    alpha: Tensor,
    output_dtype: torch.dtype,
    allowed_backends: str | None = None,
    bias: Tensor | None = None,
    column_major: bool = False,
) -> Tensor:
    operands = (act_fp4, weight, act_sf, weight_scale, alpha)
    out = _gemm_output(*operands, output_dtype, allowed_backends, bias, column_major)
    return out.copy_(nvfp4.reference_gemm(*operands, output_dtype, bias))


nvfp4_gemm = define_op(
    "nvfp4_gemm(Tensor act_fp4, Tensor weight, Tensor act_sf, Tensor weight_scale, Tensor alpha, "
    "ScalarType output_dtype, str? allowed_backends=None, Tensor? bias=None, "
    "bool column_major=False) -> Tensor",
    _gemm_on_gpu,
    _gemm_on_cpu,
    _gemm_output,
)
