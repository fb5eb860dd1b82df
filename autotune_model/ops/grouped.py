"""The grouped GEMM's ops. Importing ``autotune_model.ops`` registers them too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autotune_model.ops import runtime
from autotune_model.ops.plans import find_plan
from autotune_model.ops.registration import define_op
from autotune_model.runners.grouped.operands import (
    GroupedOperands,
    GroupedOutputs,
    empty_outputs,
    empty_second,
    grouped_problem_of,
)
from autotune_model.runners.grouped.reference import write_reference
from autotune_model.runners.torch_private import current_gpu
from autotune_model.runners.unified import parse_backends
from autotune_model.tactics.grouped_form import GroupedForm

# Takes the operands, output_dtype, allowed_backends, activation and variant.
Implementation = Callable[
    [GroupedOperands, torch.dtype, str | None, str | None, str | None], GroupedOutputs
]

_OPERANDS = (
    "Tensor act_fp4, Tensor weight, Tensor act_sf, Tensor weight_scale, Tensor alpha, "
    "Tensor? offsets, Tensor? prob"
)


def on_gpu(
    operands: GroupedOperands,
    output_dtype: torch.dtype,
    allowed_backends: str | None,
    activation: str | None,
    variant: str | None,
) -> GroupedOutputs:
    act, weight, act_sf, weight_scale, _, offsets, prob, extra, bias, tokens = operands
    tensors = [tensor for tensor in operands if tensor is not None]
    starts = act.data_ptr() | weight.data_ptr() | weight_scale.data_ptr()
    for tensor in act_sf, bias, extra if variant == "backward" else None:
        if tensor is not None:
            starts |= tensor.data_ptr()
    form = (activation, variant, prob is None, offsets is None, bias is None, tokens is None)
    rows = act.nbytes if tokens is None else tokens.nbytes
    key = (rows, weight.shape, output_dtype, allowed_backends, form, current_gpu())
    plan = find_plan(key, tensors, starts)
    if plan is None:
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
    return empty_outputs(problem, operands.act.device)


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


IMPLEMENTATIONS = (on_gpu, _on_cpu, _outputs)


def _call(run: Implementation, variant: str | None, *arguments: Any) -> Tensor | tuple[Any, ...]:
    """torch leaves out trailing arguments that have their default."""
    defaults = (None, "swiglu" if variant in ("preactivation", "backward") else None)
    *tensors, eighth, allowed_backends, activation = arguments + defaults[len(arguments) - 8 :]
    if variant == "quantized":
        extra, output_dtype = eighth, torch.bfloat16  # Which nothing is written in.
    elif variant == "backward":
        extra, output_dtype = eighth, eighth.dtype
    else:
        extra, output_dtype = None, eighth
    operands = GroupedOperands._make((*tensors, extra, None, None))
    outputs = run(operands, output_dtype, allowed_backends, activation, variant)
    return outputs.out if variant is None else tuple(outputs)


def _define(name: str, variant: str | None, eighth: str, activation: str) -> Any:
    results = "Tensor" if variant is None else "(Tensor, Tensor)"
    return define_op(
        f"{name}({_OPERANDS}, {eighth}, str? allowed_backends=None, {activation}) -> {results}",
        *(partial(_call, run, variant) for run in IMPLEMENTATIONS),
    )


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
