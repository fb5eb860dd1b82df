"""Writing an NVFP4 matrix out in 16 bits or FP8, for libraries that have no FP4 kernels."""

from collections.abc import Callable

from torch import Tensor

from autotune_model.runners import nvfp4
from autotune_model.runners.compile.kernel_cache import has_optional_kernel, optional_kernel
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.torch_private import raw_stream
from autotune_model.tactics.device import Device

# decode(packed, scales, first_row, rows, out): ``first_row`` is a multiple of 128.
Decode = Callable[[Tensor, Tensor, int, int, Tensor], None]

# Change it with any change to the kernel's speed. It ends the versions of the backends that decode.
VERSION = "d76d"


def decode_kernel(arch: str, dtype_name: str) -> KernelSpec:
    shortfall = nvfp4.FP8_SHORTFALL if dtype_name == "float8_e4m3fn" else 1.0
    return KernelSpec("autotune_model.runners.kernels.decode", arch, (dtype_name, shortfall))


def decode_kernels(device: Device, dtype_name: str) -> list[KernelSpec]:
    """The one that ``bind_decode`` loads, if any."""
    spec = decode_kernel(device.arch, dtype_name)
    return [spec] if has_optional_kernel(spec, device) else []


def bind_decode(device: Device, dtype_name: str, k: int) -> Decode:
    """Uses plain torch where the kernel is not compiled and cannot be."""
    band_scale_bytes = nvfp4.scale_bytes(128, k)

    def decode_with_torch(
        packed: Tensor, scales: Tensor, first_row: int, rows: int, out: Tensor
    ) -> None:
        scales = scales.flatten().narrow(
            0, first_row // 128 * band_scale_bytes, nvfp4.scale_bytes(rows, k)
        )
        decoded = nvfp4.dequantize(packed[first_row : first_row + rows], scales, out.dtype)
        out.view(-1)[: rows * k].copy_(decoded.view(-1))

    kernel = optional_kernel(decode_kernel(device.arch, dtype_name), device)
    if kernel is None:
        return decode_with_torch

    def decode(packed: Tensor, scales: Tensor, first_row: int, rows: int, out: Tensor) -> None:
        kernel(
            packed.data_ptr() + first_row * k // 2,
            scales.data_ptr() + first_row // 128 * band_scale_bytes,
            out.data_ptr(),
            raw_stream(out.get_device()),
            rows,
            k,
        )

    return decode
