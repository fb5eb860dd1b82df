"""Quantising activations on the GPU."""

import logging
from functools import cache

import torch
from torch import Tensor

from autotune_model.runners import nvfp4
from autotune_model.runners.compile.kernel_cache import Kernel, optional_kernel
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.live_device import live_device
from autotune_model.runners.operands import DTYPE_NAMES, OUTPUT_DTYPES, readable
from autotune_model.runners.torch_private import empty_strided, raw_stream
from autotune_model.tactics.errors import TacticFailedError

logger = logging.getLogger(__name__)

_SCAN_CTAS = 128  # At most. Each leaves one maximum, and about one for each SM is enough.


def quantize_kernel(arch: str, dtype_name: str) -> KernelSpec:
    return KernelSpec("autotune_model.runners.kernels.quantize", arch, (dtype_name,))


def quantize_on_gpu(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """``nvfp4.quantize`` for validated operands whose device is current."""
    kernel = _kernel(x.get_device(), x.dtype)
    if kernel is None or not x.numel():
        return nvfp4.quantize(x, global_scale)
    return _launch(kernel, x, global_scale, 0, 0, 0)


def quantize_dynamic_on_gpu(
    x: Tensor, weight_global_scale: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The same for ``nvfp4.quantize_dynamic``."""
    kernel = _kernel(x.get_device(), x.dtype)
    if kernel is None or not x.numel():
        return nvfp4.quantize_dynamic(x, weight_global_scale)
    maxima = empty_strided((_SCAN_CTAS,), (1,), torch.float32)
    alpha = empty_strided((1,), (1,), torch.float32)
    addresses = maxima.data_ptr(), alpha.data_ptr()
    return *_launch(kernel, x, weight_global_scale, *addresses, _SCAN_CTAS), alpha


def ready_quantizer(index: int, dtype_name: str) -> None:
    """Compile and load the kernel now."""
    try:
        _kernel(index, OUTPUT_DTYPES[dtype_name])
    except TacticFailedError as error:  # The GEMMs still serve operands quantised elsewhere.
        logger.warning("nvfp4_quantize cannot run: %s", error)


def _launch(
    kernel: Kernel, x: Tensor, global_scale: Tensor, maxima_at: int, alpha_at: int, parts: int
) -> tuple[Tensor, Tensor]:
    x = readable(x)
    if x.dim() == 2:
        batch, (rows, k) = 1, x.shape
        packed = empty_strided((rows, k // 2), (k // 2, 1), torch.uint8)
    else:
        batch, rows, k = x.shape
        packed = x.new_empty((batch, rows, k // 2), dtype=torch.uint8)
    scales = empty_strided((batch * nvfp4.scale_bytes(rows, k),), (1,), torch.uint8)
    addresses = (x.data_ptr(), global_scale.data_ptr(), packed.data_ptr(), scales.data_ptr())
    kernel(*addresses, maxima_at, alpha_at, raw_stream(x.get_device()), batch, rows, k, parts)
    return packed, scales


@cache
def _kernel(index: int, dtype: torch.dtype) -> Kernel | None:
    """None where it is not compiled and cannot be."""
    device = live_device(index)
    return optional_kernel(quantize_kernel(device.arch, DTYPE_NAMES[dtype]), device)
