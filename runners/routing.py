"""From a router's choices to rows sorted by expert, and back: in plain torch, and on the GPU."""

from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from autotune_model.runners.compile.kernel_cache import Kernel, optional_kernel
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.live_device import live_device
from autotune_model.runners.operands import ALIGNMENT_BYTES, DTYPE_NAMES, W4A16_DTYPES
from autotune_model.runners.torch_private import empty_strided, raw_stream
from autotune_model.tactics.errors import TacticFailedError

_MODULE = "autotune_model.runners.kernels.routing"


def routing_kernels(arch: str) -> dict[torch.dtype | None, KernelSpec]:
    """The sort, under None, and the sum for each dtype."""
    sums = {dtype: KernelSpec(_MODULE, arch, (DTYPE_NAMES[dtype],)) for dtype in W4A16_DTYPES}
    return {None: KernelSpec(_MODULE, arch)} | sums


def sort_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    flat = chosen.flatten()
    is_known = (flat >= 0) & (flat < experts)
    ordered, slots = torch.where(is_known, flat, experts).sort(stable=True)
    every_expert = torch.arange(experts, dtype=flat.dtype, device=flat.device)
    offsets = torch.searchsorted(ordered, every_expert, right=True, out_int32=True)
    rows = torch.where(is_known, slots.argsort(), -1).view(chosen.shape)
    return offsets, (slots // chosen.shape[1]).int(), rows.int()


def combine_rows(values: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    sums = values.new_zeros((len(rows), values.shape[1]), dtype=torch.float32)
    if len(values):
        for row, weight in zip(rows.T, weights.detach().T, strict=True):
            term = values.detach()[row.clamp(0, len(values) - 1)] * weight[:, None].float()
            sums += torch.where(((row >= 0) & (row < len(values)))[:, None], term, 0)
    return sums.to(values.dtype)


def sort_on_gpu(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """For validated operands whose device is current, as is the next."""
    index, (count, top_k) = chosen.get_device(), chosen.shape
    kernel = _kernel(index, None)
    if kernel is None or not count:
        return sort_by_expert(chosen, experts)
    chosen = chosen.contiguous()
    offsets = empty_strided((experts,), (1,), torch.int32)
    tokens = empty_strided((count * top_k,), (1,), torch.int32)
    rows = empty_strided((count, top_k), (top_k, 1), torch.int32)
    addresses = chosen.data_ptr(), offsets.data_ptr(), tokens.data_ptr(), rows.data_ptr()
    kernel(*addresses, raw_stream(index), count * top_k, top_k, experts, chosen.itemsize)
    return offsets, tokens, rows


def combine_on_gpu(values: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    index, dtype = values.get_device(), values.dtype
    (count, top_k), (row_count, features) = rows.shape, values.shape
    kernel, values = _kernel(index, dtype), values.contiguous()
    if (
        kernel is None
        or not count * features
        or (values.data_ptr() | 2 * features) % ALIGNMENT_BYTES
    ):
        return combine_rows(values, rows, weights)
    if weights.dtype != dtype:
        weights = weights.float()
    rows, weights = rows.contiguous(), weights.contiguous()
    out = empty_strided((count, features), (features, 1), dtype)
    addresses = values.data_ptr(), rows.data_ptr(), weights.data_ptr(), out.data_ptr()
    kernel(*addresses, raw_stream(index), count, top_k, row_count, features, weights.itemsize)
    return out


def ready_routing(index: int) -> None:
    """Compile and load the kernels now. A failure is left for their first use to report."""
    for dtype in None, *W4A16_DTYPES:
        with suppress(TacticFailedError):
            _kernel(index, dtype)


@cache
def _kernel(index: int, dtype: torch.dtype | None) -> Kernel | None:
    """None where it is not compiled and cannot be."""
    device = live_device(index)
    return optional_kernel(routing_kernels(device.arch)[dtype], device)
