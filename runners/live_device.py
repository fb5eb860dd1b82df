"""The GPUs of this process."""

import ctypes
from collections.abc import Callable
from functools import cache

import torch

from autotune_model.tactics.device import Device
from autotune_model.tactics.known_devices import describe_device

# Values of CUdevice_attribute. torch 2.9 reports none of the three.
_CLOCK_KHZ, _MEMORY_CLOCK_KHZ, _MEMORY_BUS_BITS = 13, 36, 37


@cache
def live_device(index: int) -> Device:
    gpu = torch.cuda.get_device_properties(index)
    transfers_per_s = 2e3 * _attribute(index, _MEMORY_CLOCK_KHZ)  # Double data rate.
    return describe_device(
        name=gpu.name,
        sm_version=10 * gpu.major + gpu.minor,
        sm_count=gpu.multi_processor_count,
        l2_bytes=gpu.L2_cache_size,
        shared_bytes_per_sm=gpu.shared_memory_per_multiprocessor,
        memory_bytes_per_s=transfers_per_s * _attribute(index, _MEMORY_BUS_BITS) / 8,
        clock_hz=1e3 * _attribute(index, _CLOCK_KHZ),
    )


def _attribute(index: int, attribute: int) -> int:
    value = ctypes.c_int()
    driver = ctypes.CDLL("libcuda.so.1")
    if status := driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, index):
        raise RuntimeError(f"The CUDA driver gave error {status} when asked about GPU {index}")
    return value.value


def _no_stream(index: int) -> int:
    raise RuntimeError("This build of torch has no CUDA")


# torch's current stream on a device, as a cudaStream_t. It is the call that Inductor's generated
# code makes; the public one builds a Stream object, and takes microseconds.
raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _no_stream)
