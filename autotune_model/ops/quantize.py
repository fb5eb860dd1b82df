"""The ops that quantise activations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autotune_model.ops.registration import define_op
from autotune_model.runners import nvfp4
from autotune_model.runners.operands import DTYPE_NAMES, check_scalar
from autotune_model.runners.quantize import quantize_dynamic_on_gpu, quantize_on_gpu
from autotune_model.runners.torch_private import current_gpu
from autotune_model.tactics.errors import InputError

_Quantizer = Callable[[Tensor, Tensor], tuple[Tensor, ...]]


def _check_quantize(x: Tensor, global_scale: Tensor, scale_name: str) -> None:
    if x.dtype not in DTYPE_NAMES:
        raise InputError(f"x must be {' or '.join(map(str, DTYPE_NAMES))}, not {x.dtype}")
    if x.dim() not in (2, 3) or x.shape[-1] == 0 or x.shape[-1] % nvfp4.BLOCK:
        raise InputError(
            f"x must be [M, K] or [B, M, K] with K a positive multiple of {nvfp4.BLOCK}, "
            f"not {tuple(x.shape)}"
        )
    check_scalar(scale_name, global_scale, x.device)


def _quantize_outputs(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    *batch, rows, k = x.shape
    packed = x.new_empty((*batch, rows, k // 2), dtype=torch.uint8)
    return packed, packed.new_empty((batch[0] if batch else 1) * nvfp4.scale_bytes(rows, k))


def _quantize_dynamic_outputs(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return *_quantize_outputs(x, global_scale), global_scale.new_empty(1)


def _define_quantizer(
    name: str,
    scale_name: str,
    results: str,
    on_gpu: _Quantizer,
    on_cpu: _Quantizer,
    outputs: _Quantizer,
) -> Any:
    def checked_on_gpu(x: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        _check_quantize(x, scale, scale_name)
        if x.get_device() == current_gpu():
            return on_gpu(x, scale)
        with torch.cuda.device_of(x):
            return on_gpu(x, scale)

    def checked_on_cpu(x: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        _check_quantize(x, scale, scale_name)
        return on_cpu(x.contiguous(), scale)

    def checked_outputs(x: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        _check_quantize(x, scale, scale_name)
        return outputs(x, scale)

    schema = f"{name}(Tensor x, Tensor {scale_name}) -> {results}"
    return define_op(schema, checked_on_gpu, checked_on_cpu, checked_outputs)


nvfp4_quantize = _define_quantizer(
    "nvfp4_quantize",
    "global_scale",
    "(Tensor, Tensor)",
    quantize_on_gpu,
    nvfp4.quantize,
    _quantize_outputs,
)
nvfp4_quantize_dynamic = _define_quantizer(
    "nvfp4_quantize_dynamic",
    "weight_global_scale",
    "(Tensor, Tensor, Tensor)",
    quantize_dynamic_on_gpu,
    nvfp4.quantize_dynamic,
    _quantize_dynamic_outputs,
)
