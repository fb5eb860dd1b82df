"""NVFP4 weights by activations in FP8, for prefill on a GPU whose fastest tensor cores take FP8.

Each token is rounded to E4M3 at its own scale. So is each weight, for the length of the call: an
NVFP4 value has up to six significant bits, and E4M3 has four.
"""

from functools import cache

import torch
from torch import Tensor

from autotune_model.runners import nvfp4
from autotune_model.runners.backends.decode import Decode, bind_decode, decode_kernel
from autotune_model.runners.base import MAX_SCRATCH_BYTES
from autotune_model.runners.compile.kernel_cache import Kernel, optional_kernel
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.live_device import live_device
from autotune_model.runners.torch_private import raw_stream, scaled_mm

FIRST_SM_VERSION = 89
_E4M3 = torch.float8_e4m3fn


def fp8_kernels(arch: str) -> tuple[KernelSpec, KernelSpec]:
    quantize = KernelSpec("autotune_model.runners.kernels.fp8", arch, ("bfloat16",))
    return quantize, decode_kernel(arch, "float8_e4m3fn")


def quantize_rows(act: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 values, and the factor [..., 1] that restores each row."""
    largest = act.abs().amax(-1, keepdim=True).float()
    scales = (largest / nvfp4.E4M3_MAX).clamp(min=torch.finfo(torch.float32).tiny)
    return (act * scales.reciprocal()).to(_E4M3), scales


def reference_gemm(
    act: Tensor, weight: Tensor, weight_scale: Tensor, alpha: Tensor, bias: Tensor | None
) -> Tensor:
    """In float64, once both operands are rounded."""
    values, scales = quantize_rows(act)
    sums = values.double() @ nvfp4.dequantize(weight, weight_scale, _E4M3).double().T
    out = sums * scales * (alpha.flatten() * nvfp4.FP8_SHORTFALL)
    return out if bias is None else out + bias


def gemm_on_gpu(
    act: Tensor, weight: Tensor, weight_scale: Tensor, alpha: Tensor, bias: Tensor | None
) -> Tensor:
    """For validated operands whose device is current, and an aligned activation [M, K]."""
    (m, k), n, gpu = act.shape, len(weight), act.get_device()
    quantize, decode = _conversions(gpu, k)
    if quantize is None:
        values, scales = quantize_rows(act)
    else:
        values, scales = torch.empty_like(act, dtype=_E4M3), alpha.new_empty((m, 1))
        quantize(act.data_ptr(), values.data_ptr(), scales.data_ptr(), raw_stream(gpu), m, k)
    factors = alpha.reshape(1, -1).expand(1, n) * nvfp4.FP8_SHORTFALL
    step = max(MAX_SCRATCH_BYTES // k // nvfp4.TILE_ROWS, 1) * nvfp4.TILE_ROWS
    decoded, parts = values.new_empty((min(step, n), k)), []
    for first in range(0, n, step):
        rows, features = min(step, n - first), slice(first, first + step)
        decode(weight, weight_scale, first, rows, decoded)
        parts.append(
            scaled_mm(
                *(values, decoded[:rows].T, scales, factors[:, features]),
                bias=None if bias is None else bias[features],
                out_dtype=act.dtype,
                use_fast_accum=True,  # Its error is a small part of the rounding to E4M3.
            )
        )
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


@cache
def _conversions(gpu: int, k: int) -> tuple[Kernel | None, Decode]:
    device = live_device(gpu)
    quantize = optional_kernel(fp8_kernels(device.arch)[0], device)
    return quantize, bind_decode(device, "float8_e4m3fn", k)
