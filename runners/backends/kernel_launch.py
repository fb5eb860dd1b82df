"""Launching one of our GEMM kernels, which all take their operands in a launch's own order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from autotune_model.runners.base import AnyLaunch
from autotune_model.runners.compile.kernel_cache import kernel_cache
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.torch_private import empty_strided, raw_stream


def bind_kernel(spec: KernelSpec, sizes: Sequence[int], scratch_bytes: int = 0) -> AnyLaunch:
    """The kernel gets the tensors' addresses, its scratch, the stream, ``sizes`` and ``more``."""
    kernel = kernel_cache().load(spec)

    def launch(*tensors: Tensor, more: Sequence[int] = ()) -> None:
        # From torch's allocator in each call, so that streams and graphs share none.
        scratch = empty_strided((scratch_bytes,), (1,), torch.uint8) if scratch_bytes else None
        kernel(
            *[0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, scratch)],
            raw_stream(tensors[0].get_device()),
            *sizes,
            *more,
        )

    return launch
