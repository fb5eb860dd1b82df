"""Importing this registers ``torch.ops.autotune_model.*``."""

from collections.abc import Callable, Hashable
from math import gcd
from typing import Any

import torch
from torch import Tensor

from autotune_model import runtime
from autotune_model.grouped_ops import nvfp4_grouped_gemm as nvfp4_grouped_gemm
from autotune_model.grouped_ops import nvfp4_grouped_gemm_dglu as nvfp4_grouped_gemm_dglu
from autotune_model.grouped_ops import nvfp4_grouped_gemm_glu as nvfp4_grouped_gemm_glu
from autotune_model.grouped_ops import nvfp4_grouped_gemm_quantized as nvfp4_grouped_gemm_quantized
from autotune_model.plans import PLANS, current_gpu
from autotune_model.runners import nvfp4
from autotune_model.runners.operands import (
    ALIGNMENT_BYTES,
    DTYPE_NAMES,
    check_scalar,
    empty_output,
    problem_of,
)
from autotune_model.runners.quantize import quantize_dynamic_on_gpu, quantize_on_gpu
from autotune_model.runners.unified import parse_backends
from autotune_model.tactics.errors import InputError

_Quantizer = Callable[[Tensor, Tensor], tuple[Tensor, ...]]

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


def _check_quantize(x: Tensor, global_scale: Tensor, scale_name: str) -> None:
    if x.dtype not in DTYPE_NAMES:
        raise InputError(f"x must be {' or '.join(map(str, DTYPE_NAMES))}, not {x.dtype}")
    if x.dim() not in (2, 3) or x.shape[-1] == 0 or x.shape[-1] % nvfp4.BLOCK:
        raise InputError(
            f"x must be [M, K] or [B, M, K] with K a positive multiple of {nvfp4.BLOCK}, "
            f"not {tuple(x.shape)}"
        )
    check_scalar(scale_name, global_scale, x.device)


def _quantize_outputs(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    *batch, rows, k = x.shape
    packed = x.new_empty((*batch, rows, k // 2), dtype=torch.uint8)
    return packed, packed.new_empty((batch[0] if batch else 1) * nvfp4.scale_bytes(rows, k))


def _quantize_dynamic_outputs(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return *_quantize_outputs(x, global_scale), global_scale.new_empty(1)


def _define_quantizer(
    name: str,
    scale_name: str,
    results: str,
    on_gpu: _Quantizer,
    on_cpu: _Quantizer,
    outputs: _Quantizer,
) -> Any:
    def checked_on_gpu(x: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        _check_quantize(x, scale, scale_name)
        if x.get_device() == current_gpu():
            return on_gpu(x, scale)
        with torch.cuda.device_of(x):
            return on_gpu(x, scale)

    def checked_on_cpu(x: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        _check_quantize(x, scale, scale_name)
        return on_cpu(x.contiguous(), scale)

    def checked_outputs(x: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        _check_quantize(x, scale, scale_name)
        return outputs(x, scale)

    schema = f"{name}(Tensor x, Tensor {scale_name}) -> {results}"
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, checked_on_gpu, "CUDA")
    LIBRARY.impl(name, checked_on_cpu, "CPU")
    torch.library.register_fake(f"autotune_model::{name}", checked_outputs, lib=LIBRARY)
    return getattr(torch.ops.autotune_model, name).default


# There is no backward pass, and autograd's fallback would add 0.3 us to say so.
LIBRARY.impl("nvfp4_gemm", torch.library.fallthrough_kernel, "Autograd")
LIBRARY.impl("nvfp4_gemm", _gemm_on_gpu, "CUDA")
LIBRARY.impl("nvfp4_gemm", _gemm_on_cpu, "CPU")
torch.library.register_fake("autotune_model::nvfp4_gemm", _gemm_output, lib=LIBRARY)
nvfp4_gemm = torch.ops.autotune_model.nvfp4_gemm.default

nvfp4_quantize = _define_quantizer(
    "nvfp4_quantize",
    "global_scale",
    "(Tensor, Tensor)",
    quantize_on_gpu,
    nvfp4.quantize,
    _quantize_outputs,
)
nvfp4_quantize_dynamic = _define_quantizer(
    "nvfp4_quantize_dynamic",
    "weight_global_scale",
    "(Tensor, Tensor, Tensor)",
    quantize_dynamic_on_gpu,
    nvfp4.quantize_dynamic,
    _quantize_dynamic_outputs,
)
# Or alpha would ask for a gradient.
LIBRARY.impl("nvfp4_quantize_dynamic", torch.library.fallthrough_kernel, "Autograd")
