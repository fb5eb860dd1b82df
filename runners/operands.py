"""From a call's tensors to its problem, with an error that names any argument that is wrong."""

import torch
from torch import Tensor

from autotune_model.runners.nvfp4 import BLOCK, scale_bytes
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import Problem

OUTPUT_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in OUTPUT_DTYPES.items()}
ALIGNMENT_BYTES = 16  # Of vector loads and of TMA.

PACKED_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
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
    form: tuple[str, ...] = ("column_major",) if column_major else ()
    if bias is not None:
        check_tensor("bias", bias, (output_dtype,), device)
        if bias.shape != (n,):
            raise InputError(f"bias must have shape ({n},), not {tuple(bias.shape)}")
        form = ("bias", *form)
    return Problem(m, n, k, "nvfp4", dtype_name, "gemm", groups, form)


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
    if tensor.dtype not in dtypes:
        raise InputError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if tensor.device != device:
        raise InputError(f"{name} is on {tensor.device}, but the activation is on {device}")
    if not tensor.is_contiguous():
        raise InputError(f"{name} must be contiguous, but its strides are {tensor.stride()}")
    if aligned and tensor.storage_offset() * tensor.element_size() % ALIGNMENT_BYTES:
        raise InputError(f"{name} must start on a {ALIGNMENT_BYTES}-byte boundary: clone it")


def output_dtype_name(name: str, dtype: torch.dtype) -> str:
    if dtype not in DTYPE_NAMES:
        raise InputError(f"{name} must be one of {', '.join(OUTPUT_DTYPES)}, not {dtype}")
    return DTYPE_NAMES[dtype]


def check_scalar(name: str, tensor: Tensor, device: torch.device) -> None:
    check_tensor(name, tensor, (torch.float32,), device, aligned=False)
    if tensor.numel() != 1:
        raise InputError(f"{name} must have one element, not shape {tuple(tensor.shape)}")


def unpacked_k(half_k: int) -> int:
    if half_k == 0 or 2 * half_k % BLOCK:
        raise InputError(f"act_fp4 has K = {2 * half_k}, not a positive multiple of {BLOCK}")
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


def _sizes(act_fp4: Tensor, weight: Tensor) -> tuple[int, int, int, int]:
    act_shape, weight_shape = tuple(act_fp4.shape), tuple(weight.shape)
    if len(act_shape) not in (2, 3):
        raise InputError(f"act_fp4 must be [M, K/2] or [B, M, K/2], not {act_shape}")
    *batch, m, half_k = act_shape
    if weight_shape[:-2] + weight_shape[-1:] != (*batch, half_k) or len(weight_shape) < 2:
        expected = ", ".join(map(str, (*batch, "N", half_k)))
        raise InputError(f"weight must be [{expected}] to match act_fp4, not {weight_shape}")
    return batch[0] if batch else 1, m, weight_shape[-2], unpacked_k(half_k)
