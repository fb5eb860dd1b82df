"""A linear layer with NVFP4 weights, for inference."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from autotune_model.models.decoded_weight import DecodedWeight
from autotune_model.models.layer_tensors import (
    LayerTensors,
    check_vector,
    checked_global_scale,
    features_of,
    own_copy,
    quantize_layer,
    read_layer,
)
from autotune_model.models.originals import (
    hand_over,
    has_own_forward,
    live_weight_and_bias,
    with_own_hooks,
)
from autotune_model.models.quantized_module import (
    SIXTEEN_BITS,
    Activations,
    QuantizedModule,
    autocast_input,
    check_activations,
)
from autotune_model.ops import (
    nvfp4_gemm,
    nvfp4_quantize,
    nvfp4_quantize_dynamic,
    supports_w4a8,
    w4a8_gemm,
    w4a16_gemm,
)
from autotune_model.ops.runtime import tuning_max_tokens
from autotune_model.runners import nvfp4
from autotune_model.runners.operands import check_scales, check_tensor
from autotune_model.tactics.device import Device
from autotune_model.tactics.errors import InputError

if TYPE_CHECKING:
    from autotune_model.models.shared_input import SharedInput

# With fewer, rounding the weight to FP8 costs more than the faster tensor cores save.
MIN_FP8_TOKENS = 512
_FP8_FEATURE_MULTIPLE = 16


def takes_fp8(activations: Activations, out_features: int) -> bool:
    """From ``MIN_FP8_TOKENS`` on."""
    return activations == "fp8" and out_features % _FP8_FEATURE_MULTIPLE == 0


def takes_fp4(activations: Activations, is_calibrated: bool, gpu: torch.device | Device) -> bool:
    """By default, only where it is faster and a token's result depends on that token alone."""
    if activations != "auto" or not is_calibrated:
        return activations == "nvfp4"
    if isinstance(gpu, Device):
        return gpu.fp4_flops is not None
    return gpu.type == "cuda" and torch.cuda.get_device_capability(gpu) >= (10, 0)


class NVFP4Linear(QuantizedModule):
    """``nn.Linear`` with a packed weight. Global scales are the large form, 2688 / amax.

    With ``activations="nvfp4"`` and no ``input_global_scale``, each call takes a scale from its
    whole input, so a token's result then depends on the rest of its batch.
    """

    float32_buffers = ("weight_global_scale", "input_global_scale", "alpha", "weight_alpha")

    weight_packed: Tensor
    weight_scale: Tensor
    weight_global_scale: Tensor
    input_global_scale: Tensor | None
    alpha: Tensor | None  # Undoes both global scales.
    weight_alpha: Tensor  # Undoes the weight's.
    bias: Tensor | None
    pre_quant_scale: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        weight_global_scale: Tensor | float,
        input_global_scale: Tensor | float | None = None,
        bias: Tensor | None = None,
        pre_quant_scale: Tensor | None = None,
        *,
        activations: Activations = "auto",
        dtype: torch.dtype | None = None,
    ) -> None:
        """``weight`` is packed, [N, K/2], and ``weight_scale`` is swizzled."""
        super().__init__(dtype or (torch.get_default_dtype() if bias is None else bias.dtype))
        check_activations(activations)
        self.activations = activations
        self.shared_input: tuple[SharedInput, int] | None = None  # And its place in that.
        device = weight.device
        if activations == "fp8" and not supports_w4a8(device):
            raise InputError(f"{device} has no FP8 tensor cores")
        self.out_features, self.in_features = features_of("weight", weight)
        self.takes_fp8 = takes_fp8(activations, self.out_features)
        check_tensor("weight", weight, (torch.uint8,), device)
        check_scales("weight_scale", weight_scale, 1, self.out_features, self.in_features, device)
        weight_factor = checked_global_scale("weight_global_scale", weight_global_scale).to(device)
        input_factor = alpha = None
        if input_global_scale is not None:
            input_factor = checked_global_scale("input_global_scale", input_global_scale).to(device)
            alpha = 1 / weight_factor / input_factor
        self.register_buffer("weight_packed", weight)
        self.register_buffer("weight_scale", weight_scale.view(torch.uint8))
        self.register_buffer("weight_global_scale", weight_factor)
        self.register_buffer("input_global_scale", input_factor)
        self.register_buffer("alpha", alpha)
        for name, vector, size in (
            ("bias", bias, self.out_features),
            ("pre_quant_scale", pre_quant_scale, self.in_features),
        ):
            check_vector(name, vector, size)
            self.register_buffer(name, None if vector is None else own_copy(vector, device))
        self.refresh()

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        input_amax: Tensor | float | None = None,
        *,
        activations: Activations = "auto",
    ) -> "NVFP4Linear":
        """``input_amax`` is the largest input magnitude that calibration saw, if there was any."""
        if type(linear).forward is not nn.Linear.forward or has_own_forward(linear):
            raise InputError(
                f"This {type(linear).__name__} has a forward of its own, which would be lost"
            )
        weight, bias = live_weight_and_bias(linear)
        tensors = quantize_layer(weight, bias)
        if input_amax is not None:
            amax = checked_global_scale("input_amax", input_amax)
            tensors = replace(tensors, input_global_scale=nvfp4.global_scale_of(amax))
        layer = cls.from_tensors(tensors, weight.device, weight.dtype, activations)
        hand_over(with_own_hooks(linear), layer)
        return layer

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Tensor],
        layer: str = "",
        dynamic_input_scale: bool = False,
        *,
        activations: Activations = "auto",
    ) -> "NVFP4Linear":
        """From the tensors of ``layer`` in a ModelOpt or a compressed-tensors checkpoint.

        ``dynamic_input_scale`` asks for NVFP4 activations, without the checkpoint's input scale.
        """
        prefix = f"{layer}." if layer else ""
        own = {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}
        found = read_layer(own, layer)
        if dynamic_input_scale:
            if activations not in ("auto", "nvfp4"):
                raise InputError(f"dynamic_input_scale is for nvfp4 activations, not {activations}")
            found, activations = replace(found, input_global_scale=None), "nvfp4"
        return cls.from_tensors(found, found.packed.device, None, activations)

    @classmethod
    def from_tensors(
        cls,
        tensors: LayerTensors,
        device: torch.device,
        dtype: torch.dtype | None,
        activations: Activations,
    ) -> "NVFP4Linear":
        bias, smoothing = (
            None if vector is None else vector.to(dtype=dtype)
            for vector in (tensors.bias, tensors.pre_quant_scale)
        )
        return cls(
            own_copy(tensors.packed, device),
            nvfp4.swizzle_scales(tensors.scales.to(device)),
            tensors.global_scale,
            tensors.input_global_scale,
            bias,
            smoothing,
            activations=activations,
            dtype=dtype,
        )

    def to_tensors(self) -> LayerTensors:
        return LayerTensors(
            self.weight_packed,
            nvfp4.unswizzle_scales(self.weight_scale, self.out_features, self.in_features),
            self.weight_global_scale,
            self.input_global_scale,
            self.bias,
            self.pre_quant_scale,
        )

    @property
    def weight(self) -> Tensor:
        """The [N, K] matrix that the layer multiplies by. In place, it can only be scaled."""
        if is_compiling():  # Where only its dtype is read, the compiler drops the decoding.
            return self.decode()
        return DecodedWeight.of(self)

    def forward(self, input: Tensor) -> Tensor:
        if self.shared_input is not None:
            shared, index = self.shared_input
            out = shared.output_of(self, index, input)
            if out is not None:
                return out
        return self.multiply(input)

    def multiply(self, x: Tensor) -> Tensor:
        """The layer's own GEMM, without its hooks."""
        x = autocast_input(x)
        buffers: dict[str, Any] = self._buffers  # As attributes, each would take 0.4 us.
        if (smoothing := buffers["pre_quant_scale"]) is not None:
            x = x * smoothing.to(x.dtype)
        if self.takes_fp4:
            return self._multiply_fp4(x)
        if self.takes_fp8 and x.numel() >= MIN_FP8_TOKENS * self.in_features:
            if not is_compiling() and tuning_max_tokens() is not None:
                self.multiply(x.flatten(0, -2)[: MIN_FP8_TOKENS - 1])  # Tunes for fewer tokens.
            return self._multiply_in_bf16(w4a8_gemm, x)
        dtype, bias = x.dtype, buffers["bias"]
        if dtype not in SIXTEEN_BITS:
            return self._multiply_wide(x)
        if bias is not None and bias.dtype != dtype:
            bias = bias.to(dtype)
        out: Tensor = w4a16_gemm(
            x, buffers["weight_packed"], buffers["weight_scale"], buffers["weight_alpha"], bias
        )
        return out

    def decode(self) -> Tensor:
        weight = nvfp4.dequantize(self.weight_packed, self.weight_scale) * self.weight_alpha
        if self.pre_quant_scale is not None:
            weight = weight * self.pre_quant_scale
        return weight.to(self.dtype)

    def scale_weight(self, factor: float) -> None:
        with torch.inference_mode():
            self.weight_global_scale.div_(factor)
            if self.alpha is not None:
                self.alpha.mul_(factor)
        self.refresh()

    def refresh(self) -> None:
        self.set_derived("weight_alpha", 1 / self.weight_global_scale)
        is_calibrated = self.input_global_scale is not None
        self.takes_fp4 = takes_fp4(self.activations, is_calibrated, self.weight_packed.device)
        if self.shared_input is not None:
            shared, index = self.shared_input
            shared.follow(self, index)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, activations={self.activations}"
        )

    def _multiply_wide(self, x: Tensor) -> Tensor:
        """GPUs multiply fp32 in bf16, which has its range. The CPU keeps every bit."""
        self._check_input(x)
        if x.is_cuda:
            return self._multiply_in_bf16(w4a16_gemm, x)
        weight, scales, alpha = self.weight_packed, self.weight_scale, self.weight_alpha
        return nvfp4.reference_gemm(x.detach(), weight, None, scales, alpha, x.dtype, self.bias)

    def _multiply_in_bf16(self, op: Callable[..., Tensor], x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.bfloat16()
        out = op(x.bfloat16(), self.weight_packed, self.weight_scale, self.weight_alpha, bias)
        return out.to(x.dtype)

    def _multiply_fp4(self, x: Tensor) -> Tensor:
        self._check_input(x)
        tokens, alpha = x.detach().reshape(-1, self.in_features), self.alpha
        if self.input_global_scale is None:
            act_fp4, act_sf, alpha = nvfp4_quantize_dynamic(tokens, self.weight_global_scale)
        else:
            act_fp4, act_sf = nvfp4_quantize(tokens, self.input_global_scale)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        out: Tensor = nvfp4_gemm(
            act_fp4, self.weight_packed, act_sf, self.weight_scale, alpha, x.dtype, None, bias
        )
        return out.view(*x.shape[:-1], self.out_features)

    def _check_input(self, x: Tensor) -> None:
        if x.shape[-1:] != (self.in_features,) or not x.is_floating_point():
            raise InputError(
                f"The input must be floats that end in {self.in_features} features, "
                f"not {x.dtype} {tuple(x.shape)}"
            )

    def _load_from_state_dict(self, *arguments: Any) -> None:
        state_dict, prefix = arguments[:2]
        # Version 0.1 saved the packed weight as "weight".
        if (old := state_dict.get(f"{prefix}weight")) is not None and old.dtype == torch.uint8:
            state_dict[f"{prefix}weight_packed"] = state_dict.pop(f"{prefix}weight")
        super()._load_from_state_dict(*arguments)
