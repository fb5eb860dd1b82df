"""The dense GEMM's op."""

from collections.abc import Hashable
from math import gcd

import torch
from torch import Tensor

from autotune_model.ops import runtime
from autotune_model.ops.plans import PLANS, current_gpu
from autotune_model.runners import nvfp4
from autotune_model.runners.operands import (
    ALIGNMENT_BYTES,
    empty_output,
    problem_of,
)
from autotune_model.runners.unified import parse_backends

# torch.library.custom_op would add 11 us to every call.
LIBRARY = torch.library.Library("autotune_model", "FRAGMENT")
LIBRARY.define(
    "nvfp4_gemm(Tensor act_fp4, Tensor weight, Tensor act_sf, Tensor weight_scale, Tensor alpha, "
    "ScalarType output_dtype, str? allowed_backends=None, Tensor? bias=None, "
    "bool column_major=False) -> Tensor",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)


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
    # The one thing that a plan's guard does not see.
    alignment = gcd(
        act_fp4.storage_offset(),
        weight.storage_offset(),
        act_sf.storage_offset(),
        weight_scale.storage_offset(),
    )
    if bias is not None:
        tensors += (bias,)
        alignment = gcd(alignment, bias.storage_offset() * bias.itemsize)
    for plan in PLANS.get(key, ()):
        if plan.accepts(*tensors) and not alignment % ALIGNMENT_BYTES:
            break
    else:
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


@torch.no_grad()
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


# There is no backward pass, and autograd's fallback would add 0.3 us to say so.
LIBRARY.impl("nvfp4_gemm", torch.library.fallthrough_kernel, "Autograd")
LIBRARY.impl("nvfp4_gemm", _gemm_on_gpu, "CUDA")
LIBRARY.impl("nvfp4_gemm", _gemm_on_cpu, "CPU")
torch.library.register_fake("autotune_model::nvfp4_gemm", _gemm_output, lib=LIBRARY)
nvfp4_gemm = torch.ops.autotune_model.nvfp4_gemm.default
