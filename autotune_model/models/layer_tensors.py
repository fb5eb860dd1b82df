"""One NVFP4 layer as checkpoints hold it, by ModelOpt's names or by compressed-tensors'."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from autotune_model.ops import nvfp4_quantize
from autotune_model.runners import nvfp4
from autotune_model.tactics.errors import InputError


class Convention(NamedTuple):
    packed: str
    weight_global_scale: str
    input_global_scale: str
    exponent: int  # Raises a stored global scale to 2688 / amax.


MODELOPT = Convention("weight", "weight_scale_2", "input_scale", -1)
COMPRESSED_TENSORS = Convention("weight_packed", "weight_global_scale", "input_global_scale", 1)

_OPTIONAL = ("bias", "pre_quant_scale", "weight_zero_point")
# These change no result: a shape, and what an attention kernel that works in 8 bits would take.
INERT = ("weight_shape", "q_scale", "k_scale", "v_scale", "k_bias", "v_bias")
_NEGATIVE_ZERO = 0x80


@dataclass(frozen=True, slots=True)
class LayerTensors:
    packed: Tensor  # [N, K/2]
    scales: Tensor  # The bytes of [N, K/16], not swizzled.
    global_scale: Tensor  # 2688 / amax, as is the input's.
    input_global_scale: Tensor | None = None
    bias: Tensor | None = None
    pre_quant_scale: Tensor | None = None

    def to_checkpoint(self, layer: str) -> dict[str, Tensor]:
        """Copies on the CPU, by compressed-tensors' names."""
        if self.pre_quant_scale is not None:
            raise InputError(f"{layer} has a pre_quant_scale, which compressed-tensors cannot hold")
        tensors = {
            COMPRESSED_TENSORS.packed: self.packed,
            "weight_scale": self.scales.view(torch.float8_e4m3fn),
            COMPRESSED_TENSORS.weight_global_scale: self.global_scale,
            COMPRESSED_TENSORS.input_global_scale: self.input_global_scale,
            "bias": self.bias,
        }
        return {
            f"{layer}.{name}": own_copy(tensor, "cpu")
            for name, tensor in tensors.items()
            if tensor is not None
        }

    def rows(self, rows: slice) -> "LayerTensors":
        bias = None if self.bias is None else self.bias[rows]
        return replace(self, packed=self.packed[rows], scales=self.scales[rows], bias=bias)


def quantize_layer(
    weight: Tensor, bias: Tensor | None = None, global_scale: Tensor | None = None
) -> LayerTensors:
    weight = weight.detach()
    if weight.shape[1] % nvfp4.BLOCK:
        raise InputError(f"in_features must be a multiple of 16, not {weight.shape[1]}")
    if not weight.isfinite().all():
        raise InputError("The weight holds NaN or infinity, which NVFP4 cannot")
    if global_scale is None:
        global_scale = nvfp4.global_scale_of(weight)
    packed, scales = nvfp4_quantize(weight, global_scale)
    scales = nvfp4.unswizzle_scales(scales, weight.shape[0], weight.shape[1])
    return LayerTensors(packed, scales, global_scale, bias=bias)


def convention_of(names: Collection[str], layer: str) -> Convention:
    """``names`` are those of all the layer's tensors, without its prefix. Raises InputError."""
    prefix = f"{layer}." if layer else ""
    conventions = (MODELOPT, COMPRESSED_TENSORS)
    convention = next((each for each in conventions if each.weight_global_scale in names), None)
    if convention is None:
        raise InputError(
            f"The checkpoint has neither {prefix}weight_scale_2 (ModelOpt) nor "
            f"{prefix}weight_global_scale (compressed-tensors): the layer is not NVFP4"
        )
    for name in convention.packed, "weight_scale":
        if name not in names:
            raise InputError(f"The checkpoint has no {prefix}{name}")
    if unknown := sorted(set(names) - {*convention[:3], "weight_scale", *_OPTIONAL, *INERT}):
        raise InputError(
            f"The checkpoint holds {prefix}{unknown[0]}, which cannot be applied: it may be a "
            "rotation or a low-rank term, and without it the layer would compute something else"
        )
    return convention


def read_layer(tensors: Mapping[str, Tensor], layer: str) -> LayerTensors:
    """``tensors`` are all of one layer's, without its prefix. Raises InputError."""
    prefix = f"{layer}." if layer else ""
    convention = convention_of(tensors, layer)
    if "weight_zero_point" in tensors and tensors["weight_zero_point"].float().any():
        raise InputError(f"{prefix}weight_zero_point is not zero, but NVFP4 is symmetric")

    def large_form(name: str) -> Tensor:
        return checked_global_scale(prefix + name, tensors[name]) ** convention.exponent

    packed, input_name = tensors[convention.packed], convention.input_global_scale
    n, k = features_of(prefix + convention.packed, packed)
    for name, size in ("bias", n), ("pre_quant_scale", k):
        check_vector(prefix + name, tensors.get(name), size)
    return LayerTensors(
        packed,
        _scale_bytes(f"{prefix}weight_scale", tensors["weight_scale"], (n, k // nvfp4.BLOCK)),
        large_form(convention.weight_global_scale),
        large_form(input_name) if input_name in tensors else None,
        tensors.get("bias"),
        tensors.get("pre_quant_scale"),
    )


def features_of(name: str, packed: Tensor) -> tuple[int, int]:
    if packed.dtype != torch.uint8 or packed.dim() != 2 or 2 * packed.shape[1] % nvfp4.BLOCK:
        raise InputError(
            f"{name} must be uint8 [N, K/2] with K a multiple of 16, "
            f"not {packed.dtype} {list(packed.shape)}"
        )
    return packed.shape[0], 2 * packed.shape[1]


def check_vector(name: str, vector: Tensor | None, size: int) -> None:
    if vector is not None and vector.shape != (size,):
        raise InputError(f"{name} must have shape ({size},), not {tuple(vector.shape)}")


def checked_global_scale(name: str, value: Tensor | float) -> Tensor:
    values: Tensor = torch.as_tensor(value, dtype=torch.float32).detach().unique()
    if len(values) != 1:
        raise InputError(
            f"{name} must be one value, not {values[:8].tolist()}. Layers that were fused with "
            "different global scales need one NVFP4Linear each."
        )
    if not 0 < values.item() < torch.inf:
        raise InputError(f"{name} must be positive and finite, not {values.item()}")
    return values


def own_copy(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A copy that is aligned, whatever file or fused tensor it lay in."""
    return tensor.detach().to(device, memory_format=torch.contiguous_format, copy=True)


def _scale_bytes(name: str, scales: Tensor, shape: tuple[int, int]) -> Tensor:
    if scales.shape != shape:
        raise InputError(f"{name} must have shape {shape}, not {tuple(scales.shape)}")
    is_e4m3 = scales.dtype in (torch.uint8, torch.float8_e4m3fn)
    if scales.itemsize > 1:  # Loading a model in bf16 widens its scales, and that can be undone.
        widened, scales = scales.float(), scales.to(torch.float8_e4m3fn)
        is_e4m3 = torch.equal(scales.float(), widened)
    codes = scales.view(torch.uint8)
    if not (is_e4m3 and ((codes < nvfp4.E4M3_NAN) | (codes == _NEGATIVE_ZERO)).all()):
        raise InputError(f"{name} must hold finite E4M3 values that are not negative")
    return codes
