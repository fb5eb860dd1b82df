"""The GPU that a host's tensors are on."""

from collections.abc import Sequence

import torch

from autotune_model.tactics.device import Device


def named_device(inputs: Sequence[object]) -> Device:
    """Only its name and size, which is all that the general model needs. A CPU has no SMs."""
    if (index := _gpu_index(inputs)) is None:
        return Device("CPU", 0, 0, 0, 0, 0.0, 0.0)
    gpu = torch.cuda.get_device_properties(index)
    return Device(gpu.name, 10 * gpu.major + gpu.minor, gpu.multi_processor_count, 0, 0, 0.0, 0.0)


def described_device(inputs: Sequence[object]) -> Device:
    """With the peak rates that a roofline needs, which take the driver's bindings to read."""
    from autotune_model.runners.live_device import live_device

    return live_device(_gpu_index(inputs) or 0)


def _gpu_index(inputs: Sequence[object]) -> int | None:
    tensors = (each for each in inputs if isinstance(each, torch.Tensor) and each.is_cuda)
    return next((each.get_device() for each in tensors), None)
