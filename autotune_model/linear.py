"""A linear layer with NVFP4 weights and activations, for inference."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from autotune_model.ops import nvfp4_gemm, nvfp4_quantize, nvfp4_quantize_dynamic
from autotune_model.runners import nvfp4
from autotune_model.runners.operands import check_scales, check_tensor
from autotune_model.tactics.errors import InputError

_FLOAT32_BUFFERS = ("weight_global_scale", "input_global_scale", "alpha")


class NVFP4Linear(nn.Module):
    """Quantises its input, and multiplies it by the weight with ``nvfp4_gemm``.

    Global scales are the large form, 2688 / amax. With no ``input_global_scale``, each call takes
    one from its own input, so a token's result then depends slightly on the rest of its batch.
    """

    weight: Tensor
    weight_scale: Tensor
    weight_global_scale: Tensor
    input_global_scale: Tensor | None
    alpha: Tensor | None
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
    ) -> None:
        """``weight`` is packed, [N, K/2], and ``weight_scale`` is swizzled."""
        super().__init__()
        device = weight.device
        self.out_features, self.in_features = _features("weight", weight)
        check_tensor("weight", weight, (torch.uint8,), device)
        check_scales("weight_scale", weight_scale, 1, self.out_features, self.in_features, device)
        weight_factor = _global_scale("weight_global_scale", weight_global_scale).to(device)
        input_factor = alpha = None
        if input_global_scale is not None:
            input_factor = _global_scale("input_global_scale", input_global_scale).to(device)
            alpha = 1 / weight_factor / input_factor
        self.register_buffer("weight", weight)
        self.register_buffer("weight_scale", weight_scale.view(torch.uint8))
        self.register_buffer("weight_global_scale", weight_factor)
        self.register_buffer("input_global_scale", input_factor)
        self.register_buffer("alpha", alpha)
        for name, vector, size in (
            ("bias", bias, self.out_features),
            ("pre_quant_scale", pre_quant_scale, self.in_features),
        ):
            if vector is not None and vector.shape != (size,):
                raise InputError(f"{name} must have shape ({size},), not {tuple(vector.shape)}")
            self.register_buffer(name, None if vector is None else _own(vector, device))

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, input_amax: Tensor | float | None = None
    ) -> "NVFP4Linear":
        """``input_amax`` is the largest input magnitude that calibration saw, if there was any."""
        weight = linear.weight.detach()
        if linear.in_features % nvfp4.BLOCK:
            raise InputError(f"in_features must be a multiple of 16, not {linear.in_features}")
        if not weight.isfinite().all():
            raise InputError("The layer's weight holds NaN or infinity, which NVFP4 cannot")
        weight_factor, input_factor = nvfp4.global_scale_of(weight), None
        if input_amax is not None:
            input_factor = nvfp4.global_scale_of(_global_scale("input_amax", input_amax))
        packed, scales = nvfp4_quantize(weight, weight_factor)
        return cls(packed, scales, weight_factor, input_factor, linear.bias)

    @classmethod
    def from_checkpoint(
        cls, tensors: Mapping[str, Tensor], layer: str = "", dynamic_input_scale: bool = False
    ) -> "NVFP4Linear":
        """From the tensors of ``layer`` in a ModelOpt or a compressed-tensors checkpoint."""
        prefix = f"{layer}." if layer else ""
        if f"{prefix}weight_scale_2" in tensors:  # ModelOpt stores amax / 2688.
            names, exponent = ("weight", "weight_scale_2", "input_scale"), -1
        elif f"{prefix}weight_global_scale" in tensors:  # compressed-tensors stores 2688 / amax.
            names, exponent = ("weight_packed", "weight_global_scale", "input_global_scale"), 1
        else:
            raise InputError(
                f"The checkpoint has neither {prefix}weight_scale_2 (ModelOpt) nor "
                f"{prefix}weight_global_scale (compressed-tensors): the layer is not NVFP4"
            )
        weight_name, weight_factor, input_factor = (prefix + name for name in names)
        for name in weight_name, f"{prefix}weight_scale":
            if name not in tensors:
                raise InputError(f"The checkpoint has no {name}")
        if input_factor not in tensors and not dynamic_input_scale:
            raise InputError(
                f"The checkpoint has no {input_factor}, so it was made for 16-bit activations. "
                "Pass dynamic_input_scale=True to quantise them all the same."
            )

        def large_form(name: str) -> Tensor:
            return _global_scale(name, tensors[name]) ** exponent

        weight = tensors[weight_name]
        return cls(
            _own(weight, weight.device),
            _swizzled(f"{prefix}weight_scale", tensors, _features(weight_name, weight)),
            large_form(weight_factor),
            None if dynamic_input_scale else large_form(input_factor),
            tensors.get(f"{prefix}bias"),
            tensors.get(f"{prefix}pre_quant_scale"),
        )

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise InputError(f"x must end in {self.in_features} features, not {tuple(x.shape)}")
        tokens = x.detach().reshape(-1, self.in_features)
        if (smoothing := self.pre_quant_scale) is not None:
            tokens = tokens * smoothing.to(x.dtype)
        input_factor, alpha, bias = self.input_global_scale, self.alpha, self.bias
        if input_factor is None:
            act_fp4, act_sf, alpha = nvfp4_quantize_dynamic(tokens, self.weight_global_scale)
        else:
            act_fp4, act_sf = nvfp4_quantize(tokens, input_factor)
        bias = None if bias is None else bias.to(x.dtype)
        out: Tensor = nvfp4_gemm(
            act_fp4, self.weight, act_sf, self.weight_scale, alpha, x.dtype, None, bias
        )
        return out.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, dynamic_input_scale={self.alpha is None}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "NVFP4Linear":
        """``model.half()`` must not round the global scales, nor overflow them."""
        exact = {name: getattr(self, name) for name in _FLOAT32_BUFFERS}
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, before in exact.items():
            if (after := getattr(self, name)) is not None and after.dtype != torch.float32:
                setattr(self, name, before.to(after.device))
        return self


def convert_linears(model: nn.Module, skip: Iterable[str] = ("*lm_head",)) -> list[str]:
    """Replace, in place, each ``nn.Linear`` whose K is a multiple of 16. Returns their names.

    ``skip`` holds wildcard patterns of names to leave alone.
    """
    patterns = [skip] if isinstance(skip, str) else list(skip)
    names = [
        name
        for name, module in model.named_modules()
        # Not subclasses: they may compute something else, or have their weight read directly.
        if type(module) is nn.Linear
        and module is not model
        # At inference this parent never calls its layers, and multiplies by their weights itself.
        and not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.TransformerEncoderLayer)
        and module.in_features % nvfp4.BLOCK == 0
        and not any(fnmatchcase(name, pattern) for pattern in patterns)
    ]
    for name in names:
        linear = model.get_submodule(name)
        assert isinstance(linear, nn.Linear)
        model.set_submodule(name, NVFP4Linear.from_linear(linear))
    return names


def _features(name: str, packed: Tensor) -> tuple[int, int]:
    if packed.dtype != torch.uint8 or packed.dim() != 2 or 2 * packed.shape[1] % nvfp4.BLOCK:
        raise InputError(
            f"{name} must be uint8 [N, K/2] with K a multiple of 16, "
            f"not {packed.dtype} {list(packed.shape)}"
        )
    return packed.shape[0], 2 * packed.shape[1]


def _swizzled(name: str, tensors: Mapping[str, Tensor], features: tuple[int, int]) -> Tensor:
    scales, shape = tensors[name], (features[0], features[1] // nvfp4.BLOCK)
    if scales.shape != shape:
        raise InputError(f"{name} must have shape {shape}, not {tuple(scales.shape)}")
    # Loading a model in bf16 widens its scales, and that can be undone.
    narrowed = scales.view(torch.uint8) if scales.itemsize == 1 else scales.to(torch.float8_e4m3fn)
    values = narrowed.view(torch.float8_e4m3fn).float()
    is_e4m3 = scales.dtype == torch.uint8 or torch.equal(values, scales.float())
    if not (is_e4m3 and (values >= 0).all()):
        raise InputError(f"{name} must hold finite E4M3 values that are not negative")
    return nvfp4.swizzle_scales(narrowed)


def _global_scale(name: str, value: Tensor | float) -> Tensor:
    values: Tensor = torch.as_tensor(value, dtype=torch.float32).detach().unique()
    if len(values) != 1:
        raise InputError(
            f"{name} must be one value, not {values[:8].tolist()}. Layers that were fused with "
            "different global scales need one NVFP4Linear each."
        )
    if not 0 < values.item() < torch.inf:
        raise InputError(f"{name} must be positive and finite, not {values.item()}")
    return values


def _own(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that is aligned, whatever file or fused tensor it lay in."""
    return tensor.detach().to(device, memory_format=torch.contiguous_format, copy=True)
