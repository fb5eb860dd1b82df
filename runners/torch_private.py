"""Every private call of torch's that we make. Most save microseconds in an eager op call.

The host adapters must not import this: they run under whichever torch their host pins.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only


def _no_cuda(*arguments: object) -> Any:
    raise RuntimeError("This build of torch has no CUDA")


# torch.cuda.current_device() without its check that CUDA has started.
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", _no_cuda)

# torch's current stream on a device, as a cudaStream_t. It is the call that Inductor's generated
# code makes; the public one builds a Stream object.
raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _no_cuda)

# empty_strided(size, stride, dtype) on the current GPU: Inductor's again, and twice as fast.
empty_strided: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
empty_strided = guards._empty_strided_cuda  # type: ignore[attr-defined]

# For a tensor subclass that works below autograd.
no_torch_function: Any = torch._C._disabled_torch_function_impl

# FP8 on cuBLASLt or CUTLASS. It has no public name in torch 2.9.
scaled_mm = torch._scaled_mm


def version_of(tensor: Tensor) -> int:
    """Rises with each change in place. Tensors made in inference mode keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def guard_for(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells whether other tensors have these sizes, strides, dtypes and devices.

    It is torch.compile's own guard, and takes a third of the time that Python would.
    """
    sizes: list[Any] = [list(tensor.shape) for tensor in tensors]
    strides: list[Any] = [list(tensor.stride()) for tensor in tensors]
    return guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check
