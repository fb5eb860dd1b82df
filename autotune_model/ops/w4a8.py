"""The op that rounds activations and NVFP4 weights to FP8. torch picks its kernel."""

import torch
from torch import Tensor

from autotune_model.ops.registration import define_op
from autotune_model.runners import fp8
from autotune_model.runners.live_device import live_device
from autotune_model.runners.operands import check_dtype, readable, w4a16_problem_of
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import Problem

_FEATURE_MULTIPLE = 16  # Of the FP8 kernels.


def supports_w4a8(device: torch.device | str) -> bool:
    device = torch.device(device)
    if device.type != "cuda":
        return device.type == "cpu"
    index = torch.cuda.current_device() if device.index is None else device.index
    return live_device(index).sm_version >= fp8.FIRST_SM_VERSION


def _problem_of(
    act: Tensor, weight: Tensor, weight_scale: Tensor, alpha: Tensor, bias: Tensor | None
) -> Problem:
    check_dtype("act", act, (torch.bfloat16,))
    problem = w4a16_problem_of(act, weight, weight_scale, alpha, bias)
    if problem.n % _FEATURE_MULTIPLE:
        raise InputError(f"weight has N = {problem.n}, not a multiple of {_FEATURE_MULTIPLE}")
    return problem


def _output(
    act: Tensor, weight: Tensor, weight_scale: Tensor, alpha: Tensor, bias: Tensor | None = None
) -> Tensor:
    return act.new_empty((*act.shape[:-1], _problem_of(act, weight, weight_scale, alpha, bias).n))


def _on_cpu(
    act: Tensor, weight: Tensor, weight_scale: Tensor, alpha: Tensor, bias: Tensor | None = None
) -> Tensor:
    operands = (act, weight, weight_scale, alpha, bias)
    return _output(*operands).copy_(fp8.reference_gemm(*operands))


@torch.no_grad()
def _on_gpu(
    act: Tensor, weight: Tensor, weight_scale: Tensor, alpha: Tensor, bias: Tensor | None = None
) -> Tensor:
    rest = (weight, weight_scale, alpha, bias)
    problem = _problem_of(act, *rest)
    if not supports_w4a8(act.device):
        raise InputError(f"{live_device(act.get_device()).name} has no FP8 tensor cores")
    if not problem.m * problem.n:
        return _output(act, *rest)
    with torch.cuda.device_of(act):
        out = fp8.gemm_on_gpu(readable(act).view(problem.m, problem.k), *rest)
    return out.view(*act.shape[:-1], problem.n)


w4a8_gemm = define_op(
    "w4a8_gemm(Tensor act, Tensor weight, Tensor weight_scale, Tensor alpha, Tensor? bias=None) "
    "-> Tensor",
    _on_gpu,
    _on_cpu,
    _output,
)
