"""Reads which kernels a call launches, from a CUDA graph capture that is never run."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache

import torch

from autotune_model.tactics.kernel_launch import KernelLaunch, Signature

MAX_NODES = 64
_RELAXED_CAPTURE = 2  # Allows the allocations that torch makes, as it does not know of the capture.
_REGISTERS = 4  # CU_FUNC_ATTRIBUTE_NUM_REGS
_CLUSTER_DIMENSION = 4  # CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2"""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("unread", c_void_p * 4),
    )


def signature_of(launch: Callable[[], object]) -> Signature:
    """Empty if the call cannot be captured.

    It must have run once before, or whatever it sets up on the GPU at first use would be lost.
    """
    driver, stream, graph = _driver(), _capture_stream(torch.cuda.current_device()), c_void_p()
    with torch.cuda.stream(stream):
        if driver.cuStreamBeginCapture_v2(c_void_p(stream.cuda_stream), _RELAXED_CAPTURE):
            return ()
        try:
            launch()
            has_run = True
        except Exception:  # It synchronises, say. Each library has its own classes.
            has_run = False
        finally:
            status = driver.cuStreamEndCapture(c_void_p(stream.cuda_stream), byref(graph))
    if status:
        return ()
    try:
        return _kernels(graph) if has_run else ()
    finally:
        driver.cuGraphDestroy(graph)


def _kernels(graph: c_void_p) -> Signature:
    driver, nodes, count = _driver(), (c_void_p * MAX_NODES)(), c_size_t(MAX_NODES)
    if driver.cuGraphGetNodes(graph, nodes, byref(count)):
        return ()
    kernels = []
    for node in map(c_void_p, nodes[: count.value]):
        read, name, registers, cluster = _KernelNode(), c_char_p(), c_int(), (c_uint * 16)()
        if driver.cuGraphKernelNodeGetParams_v2(node, byref(read)):
            continue  # A copy, or an allocation.
        function = c_void_p(read.function)
        if driver.cuFuncGetName(byref(name), function) or not name.value:
            return ()
        driver.cuFuncGetAttribute(byref(registers), _REGISTERS, function)
        driver.cuGraphKernelNodeGetAttribute(node, _CLUSTER_DIMENSION, cluster)
        kernels.append(
            KernelLaunch(
                name.value.decode(),
                tuple(read.block),
                tuple(cluster[:3]),
                read.shared_bytes,
                registers.value,
                tuple(read.grid),
            )
        )
    return tuple(kernels)


@cache
def _driver() -> ctypes.CDLL:
    """Hosts' containers pin cuda-bindings to many versions, and it takes 50 ms to import."""
    return ctypes.CDLL("libcuda.so.1")


@cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    """The default stream cannot be captured."""
    return torch.cuda.Stream(device_index)
