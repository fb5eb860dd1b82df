"""From a call's tensors to its problem, with an error that names any argument that is wrong."""

from typing import cast

import torch
from torch import Tensor

from autotune_model.runners.nvfp4 import BLOCK, W4A16, scale_bytes
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.grouped_form import GROUPED_GEMM, form_of
from autotune_model.tactics.problem import Problem

OUTPUT_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in OUTPUT_DTYPES.items()}
ALIGNMENT_BYTES = 16  # Of vector loads and of TMA.

PACKED_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
W4A16_DTYPES = (torch.bfloat16, torch.float16)
_SCALE_DTYPES = (torch.uint8, torch.float8_e4m3fn)


def problem_of(
    act_fp4: Tensor,
    weight: Tensor,
    act_sf: Tensor,
    weight_scale: Tensor,
    alpha: Tensor,
    output_dtype: torch.dtype,
    bias: Tensor | None = None,
    column_major: bool = False,
) -> Problem:
    """Raises InputError. Reads no tensor's data, so it never synchronises."""
    dtype_name = output_dtype_name("output_dtype", output_dtype)
    device = act_fp4.device
    check_tensor("act_fp4", act_fp4, PACKED_DTYPES, device)
    check_tensor("weight", weight, PACKED_DTYPES, device)
    groups, m, n, k = _sizes(act_fp4, weight)
    check_scales("act_sf", act_sf, groups, m, k, device)
    check_scales("weight_scale", weight_scale, groups, n, k, device)
    check_scalar("alpha", alpha, device)
    check_bias(bias, (n,), output_dtype, device)
    form = ("bias",) * (bias is not None) + ("column_major",) * column_major
    return Problem(m, n, k, "nvfp4", dtype_name, "gemm", groups, form)


def w4a16_problem_of(
    act: Tensor, weight: Tensor, weight_scale: Tensor, alpha: Tensor, bias: Tensor | None
) -> Problem:
    """The same for a 16-bit activation [..., K]. Its layout is left to the caller."""
    check_dtype("act", act, W4A16_DTYPES)
    device = act.device
    check_tensor("weight", weight, PACKED_DTYPES, device)
    if weight.dim() != 2:
        raise InputError(f"weight must be [N, K/2], not {tuple(weight.shape)}")
    n, k = weight.shape[0], unpacked_k(weight.shape[1], "weight")
    if act.shape[-1:] != (k,):
        raise InputError(f"act must be [..., {k}] to match weight, not {tuple(act.shape)}")
    check_scales("weight_scale", weight_scale, 1, n, k, device)
    check_tensor("alpha", alpha, (torch.float32,), device, aligned=False)
    if alpha.numel() != 1 and alpha.shape != (n,):
        raise InputError(f"alpha must have one element or shape ({n},), not {tuple(alpha.shape)}")
    check_bias(bias, (n,), act.dtype, device)
    form = ("bias",) * (bias is not None) + ("feature_alpha",) * bool(alpha.numel() != 1)
    return Problem(act.numel() // k, n, k, W4A16, DTYPE_NAMES[act.dtype], form=form)


def readable(act: Tensor) -> Tensor:
    """Itself, or a copy if our kernels could not read it where it is."""
    if act.is_contiguous() and not act.data_ptr() % ALIGNMENT_BYTES:
        return act
    return act.detach().clone(memory_format=torch.contiguous_format)


def check_bias(
    bias: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if bias is not None:
        check_tensor("bias", bias, (dtype,), device)
        if bias.shape != shape:
            raise InputError(f"bias must have shape {shape}, not {tuple(bias.shape)}")


def check_dtype(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in dtypes:
        raise InputError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")


def why_not_w4a16(problem: Problem) -> str | None:
    """What a shapes file could ask for, and no op does."""
    if problem.dtype != W4A16:
        return None
    if OUTPUT_DTYPES[problem.output_dtype] not in W4A16_DTYPES:
        return f"a 16-bit activation gives an output of its own dtype, not {problem.output_dtype}"
    if problem.op == "gemm" and (problem.groups != 1 or "column_major" in problem.form):
        return "16-bit activations come with no batch of weights, and no column-major output"
    if problem.op == GROUPED_GEMM and (variant := form_of(problem.form).variant):
        return f"there is no {variant} form for 16-bit activations"
    return None


def empty_output(problem: Problem, device: torch.device | str, batched: bool = False) -> Tensor:
    """[M, N], or [B, M, N] for a batch. ``batched`` keeps the first dimension of a batch of one."""
    batch = (problem.groups,) if problem.op == "gemm" and (batched or problem.groups != 1) else ()
    dtype = OUTPUT_DTYPES[problem.output_dtype]
    if "column_major" in problem.form:
        return torch.empty((*batch, problem.n, problem.m), dtype=dtype, device=device).mT
    return torch.empty((*batch, problem.m, problem.n), dtype=dtype, device=device)


def check_tensor(
    name: str,
    tensor: Tensor,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    aligned: bool = True,
) -> None:
    check_dtype(name, tensor, dtypes)
    if tensor.device != device:
        raise InputError(f"{name} is on {tensor.device}, but the activation is on {device}")
    if not tensor.is_contiguous():
        raise InputError(f"{name} must be contiguous, but its strides are {tensor.stride()}")
    if aligned and _start(tensor) % ALIGNMENT_BYTES:
        raise InputError(f"{name} must start on a {ALIGNMENT_BYTES}-byte boundary: clone it")


def output_dtype_name(name: str, dtype: torch.dtype) -> str:
    if dtype not in DTYPE_NAMES:
        raise InputError(f"{name} must be one of {', '.join(OUTPUT_DTYPES)}, not {dtype}")
    return DTYPE_NAMES[dtype]


def check_scalar(name: str, tensor: Tensor, device: torch.device) -> None:
    check_tensor(name, tensor, (torch.float32,), device, aligned=False)
    if tensor.numel() != 1:
        raise InputError(f"{name} must have one element, not shape {tuple(tensor.shape)}")


def unpacked_k(half_k: int, name: str = "act_fp4") -> int:
    if half_k == 0 or 2 * half_k % BLOCK:
        raise InputError(f"{name} has K = {2 * half_k}, not a positive multiple of {BLOCK}")
    return 2 * half_k


def check_scales(
    name: str, scales: Tensor, groups: int, rows: int, k: int, device: torch.device
) -> None:
    check_tensor(name, scales, _SCALE_DTYPES, device)
    if scales.numel() != (expected := groups * scale_bytes(rows, k)):
        raise InputError(
            f"{name} must have {expected} elements, not {scales.numel()}: the scales of {rows} "
            f"rows with K = {k}, swizzled and padded to tiles of 128 x 4 (see swizzle_scales)"
        )


def _start(tensor: Tensor) -> int:
    """Its address on a GPU, where a storage that came through DLPack may itself be misaligned.

    A traced tensor has no address, and the CPU's reference takes a file mapped at any.
    """
    if tensor.is_cuda and tensor.untyped_storage().device.type == "cuda":
        return tensor.data_ptr()
    return cast(int, tensor.storage_offset() * tensor.element_size())


def _sizes(act_fp4: Tensor, weight: Tensor) -> tuple[int, int, int, int]:
    act_shape, weight_shape = tuple(act_fp4.shape), tuple(weight.shape)
    if len(act_shape) not in (2, 3):
        raise InputError(f"act_fp4 must be [M, K/2] or [B, M, K/2], not {act_shape}")
    *batch, m, half_k = act_shape
    if weight_shape[:-2] + weight_shape[-1:] != (*batch, half_k) or len(weight_shape) < 2:
        expected = ", ".join(map(str, (*batch, "N", half_k)))
        raise InputError(f"weight must be [{expected}] to match act_fp4, not {weight_shape}")
    return batch[0] if batch else 1, m, weight_shape[-2], unpacked_k(half_k)
