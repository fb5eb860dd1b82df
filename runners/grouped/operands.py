"""From a grouped call's tensors to its problem and its outputs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from autotune_model.runners.kernels.grouped_layout import GLU_RUN, MAX_EXPERTS, MAX_ROWS
from autotune_model.runners.nvfp4 import BLOCK, W4A16, scale_bytes
from autotune_model.runners.operands import (
    OUTPUT_DTYPES,
    PACKED_DTYPES,
    W4A16_DTYPES,
    check_bias,
    check_dtype,
    check_scalar,
    check_scales,
    check_tensor,
    output_dtype_name,
    unpacked_k,
)
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.grouped_form import ACTIVATIONS, GroupedForm, form_of
from autotune_model.tactics.problem import Problem


class GroupedOperands(NamedTuple):
    act: Tensor
    weight: Tensor
    act_sf: Tensor | None  # None if the activation is in 16 bits.
    weight_scale: Tensor
    alpha: Tensor
    offsets: Tensor | None
    prob: Tensor | None
    # The global scale of a quantized output, or the preactivation of the backward form.
    extra: Tensor | None = None
    # These two, and an alpha for each feature, come only with a 16-bit activation. They cost next
    # to nothing, so they are no part of the problem.
    bias: Tensor | None = None
    tokens: Tensor | None = None  # The row of ``act`` that each row of the product takes.

    @property
    def rows(self) -> int:
        return (self.act if self.tokens is None else self.tokens).shape[0]


class GroupedOutputs(NamedTuple):
    out: Tensor
    # The scales of a quantized output, the preactivation, or the gradient of prob.
    second: Tensor | None = None


# Called as launch(*operands, *outputs), on the terms of a dense ``Launch``.
GroupedLaunch = Callable[..., None]


def grouped_problem_of(
    operands: GroupedOperands,
    output_dtype: torch.dtype,
    activation: str | None = None,
    variant: str | None = None,
) -> Problem:
    """Raises InputError. Reads no tensor's data, so it never synchronises."""
    _, weight, act_sf, weight_scale, alpha, offsets, prob, extra, bias, _ = operands
    if activation not in (*ACTIVATIONS, None):
        raise InputError(f"activation must be {' or '.join(ACTIVATIONS)}, not {activation!r}")
    device = operands.act.device
    check_tensor("weight", weight, PACKED_DTYPES, device)
    experts, m, n, k = _w4a16_sizes(operands) if act_sf is None else _sizes(operands, act_sf)
    argument = "preactivation" if variant == "backward" else "output_dtype"
    dtype_name = output_dtype_name(argument, output_dtype)
    check_scales("weight_scale", weight_scale, experts, n, k, device)
    if act_sf is None and alpha.shape == (experts, n):
        check_tensor("alpha", alpha, (torch.float32,), device, aligned=False)
    else:
        _check_vector("alpha", alpha, torch.float32, experts, "expert", device)
    check_bias(bias, (experts, n), output_dtype, device)
    if offsets is not None:
        _check_vector("offsets", offsets, torch.int32, experts, "expert", device)
    if prob is not None:
        _check_vector("prob", prob, torch.float32, m, "row", device)
    form = GroupedForm(activation, variant, prob is not None, offsets is not None)
    problem = form.problem(m, n, k, dtype_name, experts, W4A16 if act_sf is None else "nvfp4")
    if reason := why_invalid(problem):
        raise InputError(reason)
    if extra is not None and variant == "quantized":
        check_scalar("global_scale", extra, device)
    elif extra is not None:
        check_tensor("preactivation", extra, (output_dtype,), device)
        if extra.shape != (m, 2 * n):
            raise InputError(f"preactivation must be [{m}, {2 * n}], not {tuple(extra.shape)}")
    return problem


def why_invalid(problem: Problem) -> str | None:
    """What no backend takes."""
    form = form_of(problem.form)
    if not 1 <= problem.groups <= MAX_EXPERTS:
        return f"weight must hold 1 to {MAX_EXPERTS} experts, not {problem.groups}"
    if not form.has_offsets and problem.groups != 1:
        return f"offsets=None means one group, but weight holds {problem.groups} experts"
    if problem.m > MAX_ROWS:
        return f"the activation has {problem.m} rows, above the limit of {MAX_ROWS:,}"
    multiple, reason = 1, ""
    if form.activation:
        multiple = GLU_RUN if form.variant == "backward" else 2 * GLU_RUN
        reason = f": gate and up features alternate in runs of {GLU_RUN}"
    elif form.variant == "quantized":
        multiple, reason = BLOCK, ", the block of a quantized output"
    if problem.n == 0 or problem.n % multiple:
        return f"weight has N = {problem.n}, not a positive multiple of {multiple}{reason}"
    return None


def empty_outputs(problem: Problem, device: torch.device | str) -> GroupedOutputs:
    form = form_of(problem.form)
    features = form.output_features(problem.n)
    if form.variant == "quantized":
        out = torch.empty((problem.m, features // 2), dtype=torch.uint8, device=device)
    else:
        dtype = OUTPUT_DTYPES[problem.output_dtype]
        out = torch.empty((problem.m, features), dtype=dtype, device=device)
    return GroupedOutputs(out, empty_second(out, form.variant, form.has_prob))


def empty_second(out: Tensor, variant: str | None, has_prob: bool) -> Tensor | None:
    if variant is None:
        return None
    m, columns = out.shape
    if variant == "quantized":
        return out.new_empty(scale_bytes(m, 2 * columns))
    if variant == "preactivation":
        return out.new_empty((m, 2 * columns))
    return out.new_empty(m if has_prob else 0, dtype=torch.float32)


def check_prob_form(has_prob: bool, prob: Tensor | None) -> None:
    if has_prob != (prob is not None):
        compiled, called = ("with", "without") if has_prob else ("without", "with")
        raise InputError(f"This kernel was compiled {compiled} prob, and called {called} it")


def _check_vector(
    name: str, tensor: Tensor, dtype: torch.dtype, length: int, unit: str, device: torch.device
) -> None:
    check_tensor(name, tensor, (dtype,), device, aligned=False)
    if tensor.shape != (length,):
        raise InputError(
            f"{name} must have shape ({length},), one for each {unit}, not {tuple(tensor.shape)}"
        )


def _sizes(operands: GroupedOperands, act_sf: Tensor) -> tuple[int, int, int, int]:
    act_fp4, weight = operands[:2]
    check_tensor("act_fp4", act_fp4, PACKED_DTYPES, act_fp4.device)
    if act_fp4.dim() != 2:
        raise InputError(f"act_fp4 must be [M, K/2], not {tuple(act_fp4.shape)}")
    m, half_k = act_fp4.shape
    if weight.dim() != 3 or weight.shape[2] != half_k:
        shape = tuple(weight.shape)
        raise InputError(f"weight must be [E, N, {half_k}] to match act_fp4, not {shape}")
    k = unpacked_k(half_k)
    check_scales("act_sf", act_sf, 1, m, k, act_fp4.device)
    return weight.shape[0], m, weight.shape[1], k


def _w4a16_sizes(operands: GroupedOperands) -> tuple[int, int, int, int]:
    act, weight, tokens = operands.act, operands.weight, operands.tokens
    check_dtype("act", act, W4A16_DTYPES)
    if weight.dim() != 3:
        raise InputError(f"weight must be [E, N, K/2], not {tuple(weight.shape)}")
    k = unpacked_k(weight.shape[2], "weight")
    if act.dim() != 2 or act.shape[1] != k:
        raise InputError(f"act must be [M, {k}] to match weight, not {tuple(act.shape)}")
    if tokens is not None:
        _check_vector("tokens", tokens, torch.int32, tokens.numel(), "row", act.device)
        if act.shape[0] == 0 and tokens.numel():
            raise InputError("tokens names rows of act, which has none")
    return weight.shape[0], operands.rows, weight.shape[1], k
