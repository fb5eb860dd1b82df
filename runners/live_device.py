"""The GPUs of this process."""

from functools import cache
from typing import Any

import torch

from autotune_model.tactics.device import Device
from autotune_model.tactics.known_devices import describe_device

_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n"


@cache
def live_device(index: int) -> Device:
    gpu = torch.cuda.get_device_properties(index)
    transfers_per_s = 2e3 * _attribute(index, "MEMORY_CLOCK_RATE")  # Two a cycle; in kHz.
    return describe_device(
        name=gpu.name,
        sm_version=10 * gpu.major + gpu.minor,
        sm_count=gpu.multi_processor_count,
        l2_bytes=gpu.L2_cache_size,
        shared_bytes_per_sm=gpu.shared_memory_per_multiprocessor,
        memory_bytes_per_s=transfers_per_s * _attribute(index, "GLOBAL_MEMORY_BUS_WIDTH") / 8,
        clock_hz=1e3 * _attribute(index, "CLOCK_RATE"),
    )


def max_active_clusters(cluster_size: int) -> int:
    """How many clusters the current GPU runs at once, if each of their CTAs fills an SM.

    A cluster cannot span two GPCs, and their sizes differ even between cards of one model.
    """
    return _max_active_clusters(torch.cuda.current_device(), cluster_size)


@cache
def _max_active_clusters(index: int, cluster_size: int) -> int:
    if cluster_size <= 2:  # SMs come in pairs.
        return live_device(index).sm_count // cluster_size
    from cuda.bindings import driver

    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x = cluster_size
    cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1
    launch = driver.CUlaunchConfig()
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = cluster_size, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = 128, 1, 1
    launch.sharedMemBytes = _attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    launch.attrs, launch.numAttrs = [cluster], 1
    kernel = _empty_kernel(index, launch.sharedMemBytes)
    return int(_checked(*driver.cuOccupancyMaxActiveClusters(kernel, launch)))


@cache
def _empty_kernel(index: int, shared_bytes: int) -> Any:
    """The driver answers only about a kernel, and this one stands in for any."""
    from cuda.bindings import driver

    # This thread may have no context yet. The primary one is torch's.
    _checked(*driver.cuCtxSetCurrent(_checked(*driver.cuDevicePrimaryCtxRetain(index))))
    module = _checked(*driver.cuModuleLoadData(_EMPTY_KERNEL))
    kernel = _checked(*driver.cuModuleGetFunction(module, b"empty"))
    for name, value in (
        ("MAX_DYNAMIC_SHARED_SIZE_BYTES", shared_bytes),
        ("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1),
    ):
        attribute = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        _checked(*driver.cuFuncSetAttribute(kernel, attribute, value))
    return kernel


def _attribute(index: int, name: str) -> int:
    """torch 2.9 reports neither the clocks nor the width of the bus."""
    from cuda.bindings import driver

    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_checked(*driver.cuDeviceGetAttribute(attribute, index)))


def _checked(status: Any, value: Any = None) -> Any:
    if status:
        raise RuntimeError(f"The CUDA driver failed with {status!r}")
    return value
