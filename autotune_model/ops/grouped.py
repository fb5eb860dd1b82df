"""The grouped GEMM's ops. Importing ``autotune_model.ops`` registers them too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autotune_model.ops import runtime
from autotune_model.ops.plans import PLANS, current_gpu
from autotune_model.runners.grouped.operands import (
    GroupedOperands,
    GroupedOutputs,
    empty_outputs,
    empty_second,
    grouped_problem_of,
)
from autotune_model.runners.grouped.reference import write_reference
from autotune_model.runners.operands import ALIGNMENT_BYTES
from autotune_model.runners.unified import parse_backends
from autotune_model.tactics.grouped_form import GroupedForm

# Takes the operands, output_dtype, allowed_backends, activation and variant.
_Implementation = Callable[
    [GroupedOperands, torch.dtype, str | None, str | None, str | None], GroupedOutputs
]

_LIBRARY = torch.library.Library("autotune_model", "FRAGMENT")
_OPERANDS = (
    "Tensor act_fp4, Tensor weight, Tensor act_sf, Tensor weight_scale, Tensor alpha, "
    "Tensor? offsets, Tensor? prob"
)


def _on_gpu(
    operands: GroupedOperands,
    output_dtype: torch.dtype,
    allowed_backends: str | None,
    activation: str | None,
    variant: str | None,
) -> GroupedOutputs:
    act_fp4, weight, act_sf, weight_scale, _, offsets, prob, extra = operands
    tensors = [tensor for tensor in operands if tensor is not None]
    # The one thing that a plan's guard does not see.
    starts = act_fp4.data_ptr() | weight.data_ptr() | act_sf.data_ptr() | weight_scale.data_ptr()
    if extra is not None and variant == "backward":
        starts |= extra.data_ptr()
    form = (activation, variant, prob is None, offsets is None)
    key = (act_fp4.shape, weight.shape, output_dtype, allowed_backends, form, current_gpu())
    for plan in PLANS.get(key, ()):
        if plan.accepts(*tensors) and not starts % ALIGNMENT_BYTES:
            break
    else:
        problem = grouped_problem_of(operands, output_dtype, activation, variant)
        out_like = empty_outputs(problem, "meta").out
        plan = runtime.new_plan(key, tensors, problem, out_like, allowed_backends)
    out = plan.allocate()
    second = empty_second(out, variant, prob is not None)
    plan.launch(*operands, out, second)
    return GroupedOutputs(out, second)


def _outputs(
    operands: GroupedOperands,
    output_dtype: torch.dtype,
    allowed_backends: str | None,
    activation: str | None,
    variant: str | None,
) -> GroupedOutputs:
    parse_backends(allowed_backends)
    problem = grouped_problem_of(operands, output_dtype, activation, variant)
    return empty_outputs(problem, operands.act_fp4.device)


@torch.no_grad()
def _on_cpu(
    operands: GroupedOperands,
    output_dtype: torch.dtype,
    allowed_backends: str | None,
    activation: str | None,
    variant: str | None,
) -> GroupedOutputs:
    outputs = _outputs(operands, output_dtype, allowed_backends, activation, variant)
    write_reference(operands, GroupedForm(activation, variant, operands.prob is not None), outputs)
    return outputs


def _call(run: _Implementation, variant: str | None, *arguments: Any) -> Tensor | tuple[Any, ...]:
    """torch leaves out trailing arguments that have their default."""
    defaults = (None, "swiglu" if variant in ("preactivation", "backward") else None)
    *tensors, eighth, allowed_backends, activation = arguments + defaults[len(arguments) - 8 :]
    if variant == "quantized":
        extra, output_dtype = eighth, torch.bfloat16  # Which nothing is written in.
    elif variant == "backward":
        extra, output_dtype = eighth, eighth.dtype
    else:
        extra, output_dtype = None, eighth
    operands = GroupedOperands._make((*tensors, extra))
    outputs = run(operands, output_dtype, allowed_backends, activation, variant)
    return outputs.out if variant is None else tuple(outputs)


def _define(name: str, variant: str | None, eighth: str, activation: str) -> Any:
    results = "Tensor" if variant is None else "(Tensor, Tensor)"
    _LIBRARY.define(
        f"{name}({_OPERANDS}, {eighth}, str? allowed_backends=None, {activation}) -> {results}",
        tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
    )
    # Autograd's fallback would give an output that asks for a gradient and never passes one on.
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    _LIBRARY.impl(name, partial(_call, _on_gpu, variant), "CUDA")
    _LIBRARY.impl(name, partial(_call, _on_cpu, variant), "CPU")
    fake = partial(_call, _outputs, variant)
    torch.library.register_fake(f"autotune_model::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.autotune_model, name).default


nvfp4_grouped_gemm = _define(
    "nvfp4_grouped_gemm", None, "ScalarType output_dtype", "str? activation=None"
)
nvfp4_grouped_gemm_quantized = _define(
    "nvfp4_grouped_gemm_quantized", "quantized", "Tensor global_scale", "str? activation=None"
)
nvfp4_grouped_gemm_glu = _define(
    "nvfp4_grouped_gemm_glu", "preactivation", "ScalarType output_dtype", "str activation='swiglu'"
)
nvfp4_grouped_gemm_dglu = _define(
    "nvfp4_grouped_gemm_dglu", "backward", "Tensor preactivation", "str activation='swiglu'"
)
